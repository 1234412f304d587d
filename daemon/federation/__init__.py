"""The federation role: a node as a client of a Flower server, directly or through an edge."""
