"""The hierarchical linear model, and the conflicts between clients that it shows."""
