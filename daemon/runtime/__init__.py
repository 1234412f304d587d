"""Process-level support for the daemon: concurrency, logging, signals and memory."""
