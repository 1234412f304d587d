"""Federated rounds: client selection, and aggregation within an edge's group."""
