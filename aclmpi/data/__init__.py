"""From files to the clients that each rank holds."""
