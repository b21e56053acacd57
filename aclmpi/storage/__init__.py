"""The run folder: claiming it, writing it, and reading it back in the current format."""
