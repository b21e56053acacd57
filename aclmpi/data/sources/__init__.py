"""Arrays, the public image sets and LEAF, and what all sources share in finding files."""
