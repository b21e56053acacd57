"""`source: images`, and what is done to pixels."""
