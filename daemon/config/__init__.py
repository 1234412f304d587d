"""A node's directory, settings and credentials."""
