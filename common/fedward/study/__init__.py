"""The study file: what every site approves."""
