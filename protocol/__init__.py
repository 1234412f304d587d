"""The wire types and state machines of the peer protocol. This package does no I/O."""
