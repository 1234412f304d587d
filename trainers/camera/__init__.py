"""Fixed cameras: the background of a node's frames, and the part of a frame that is classified."""
