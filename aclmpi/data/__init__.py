"""From files to the clients that each rank holds. `loading.py` is the way in."""
