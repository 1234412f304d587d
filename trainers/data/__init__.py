"""Indexing a node's data files, and decoding them into labelled arrays."""
