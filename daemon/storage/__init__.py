"""A node's persistent state: content-addressed blobs, and the SQLite database that indexes them."""
