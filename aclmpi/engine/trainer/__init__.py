"""Forward pass, backward pass and update, for every kind of work."""
