"""The worker processes that run all numerical work, and the daemon's client for them."""
