"""Tasks that follow the board's resources, the node's data files and its own measurements."""
