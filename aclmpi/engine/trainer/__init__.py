"""The one training step, in `trainer.py`, and the parts that kinds of work hand to it."""
