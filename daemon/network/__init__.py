"""Peer discovery, and the connections that carry messages to and from peers."""
