"""A board's temperature, memory and power sensors, and the guard that limits work by them."""
