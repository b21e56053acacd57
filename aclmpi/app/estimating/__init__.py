"""`aclmpi plan` and `aclmpi scale`: what a run would take, on any number of ranks."""
