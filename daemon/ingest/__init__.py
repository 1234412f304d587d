"""The role that reads live sources, in a process of its own, and publishes their events."""
