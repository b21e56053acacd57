"""Partial pooling: what `auto` trains on tables. docs/auto.md describes the statistics.

Several members (`member`, `registry`) are trained on folds by the one loop (`pooling`). Their
errors on the rows that they did not see decide their shares (`shares`) in each client's model
(`blend`), which is stored (`blending`) and served (`stored`).
"""
