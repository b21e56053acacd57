"""Who should train with whom: client statistics, divergences, α* and groups."""
