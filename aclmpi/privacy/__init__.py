"""Differential privacy: the ledger, and the one gate through which training examples speak."""
