"""Which ranks train which models, from measured costs."""
