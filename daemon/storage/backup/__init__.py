"""Backups: one archive of a node's directory and its data, and its restoration."""
