"""Work that takes one weighted step at a time."""
