"""Using a finished run: `predict`, `join`, `export` and `load_model`."""
