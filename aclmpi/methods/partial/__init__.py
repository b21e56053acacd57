"""Partial pooling: what `auto` trains on tables. docs/auto.md describes it."""
