"""`fedward audit`: attacks on the private step, with made-up patients. A run never imports this."""
