"""Watching a server or a site: what its running process publishes, and the page and metrics made from that."""
