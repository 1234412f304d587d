"""The control API, which programs on the same board use over a Unix socket."""
