"""Training on many ranks. Start with `training.py`, which takes a run through these parts.

jobs, kind    what is to be trained, and the seam by which each kind of work plugs in
scheduling/   which ranks train which models, from measured costs
loop          takes a rank through its assignments
stepwise/     the kinds of work that take one weighted step at a time
rounds/       the kind in which clients train and a server combines
trainer/      the training step, which all of those put together from parts
recording/    progress, checkpoints, and how the ranks stop together
"""
