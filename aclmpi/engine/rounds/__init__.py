"""Work that goes in rounds, in which clients train and a server combines."""
