"""The wiring of a running node, its lifetime across reloads, and its status."""
