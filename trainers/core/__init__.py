"""Types and algorithms that need only numpy, so that the daemon can import them."""
