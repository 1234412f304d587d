"""The adaptation role, which detects drift in a node's own data and adapts the served model."""
