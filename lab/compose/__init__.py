"""The Compose lab: nodes in containers, each with its own address, limits and sensors."""
