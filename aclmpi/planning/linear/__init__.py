"""The hierarchical linear model, and the conflicts between clients that it shows.

`fitter` and `design` are mathematics alone. `model` sums that over the ranks.
"""
