"""Work that goes in rounds, in which clients train and a server combines.

A method sees only `method.py`, `objective.py`, `client.py` and `round.py`. The other files are
the engine's side: they place the clients on ranks, move their state, average, and checkpoint.
"""
