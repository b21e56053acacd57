"""`aclmpi study`: several experiments over seeds, and their tables and figures."""
