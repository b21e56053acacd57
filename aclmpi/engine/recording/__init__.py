"""What rank 0 keeps of a run's progress, and how the ranks stop together."""
