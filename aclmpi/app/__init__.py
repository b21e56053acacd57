"""The command line, and the flow of each command."""
