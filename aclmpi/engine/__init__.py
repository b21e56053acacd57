"""The one training loop, the schedule of teams, evaluation and checkpoints."""
