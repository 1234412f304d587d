"""The read-only web page and the Prometheus metrics of a running node."""
