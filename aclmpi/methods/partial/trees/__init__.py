"""The two members of the blend that boost trees. docs/auto.md describes the statistics.

Both add up a `forest` and shrunken `effects`: curves over a `basis`, for everyone and for each
client (`smoothing`, in `batches`), and a mean for each value of a column with many categories or
of a `crossing`. `boosting` fits them by turns to a quadratic loss (`newton`) on one fold's `rows`.
LightGBM finds each tree's splits (`growing`, by a `recipe`), among the inputs and the clients'
`profiles`. `member`, `kind` and `work` make that a job for the loop, and `part` is what the blend
stores and, as `linked` nodes, exports.
"""
