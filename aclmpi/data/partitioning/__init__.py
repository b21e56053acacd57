"""Dividing examples among clients, between training and testing, and into folds."""
