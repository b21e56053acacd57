"""The only importer of mpi4py: collectives, teams, devices and the abort guard."""
