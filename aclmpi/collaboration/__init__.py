"""Who should train with whom: the mathematics, as functions from arrays to arrays."""
