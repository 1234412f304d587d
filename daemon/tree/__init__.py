"""The tree role: one classifier that several boards serve, each running a few small tree nodes."""
