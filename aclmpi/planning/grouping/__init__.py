"""From divergences to the weights α* and to groups: pure functions over arrays."""
