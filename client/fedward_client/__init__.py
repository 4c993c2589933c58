"""One site: its policy, its data and its answers."""
