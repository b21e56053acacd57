"""The only importer of mpi4py: placement, collectives, devices and the abort guard."""
