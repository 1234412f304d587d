"""opl, Flower and p2pfl on the five-board scenario. benchmarks/README.md has the method."""
