"""The running node, and the command line that drives it."""
