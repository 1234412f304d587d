"""From a stream of frames, sound or readings to timed events."""
