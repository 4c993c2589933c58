"""The `fedward` command and simulations."""
