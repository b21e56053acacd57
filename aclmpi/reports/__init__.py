"""Pages, figures and logs for people to read."""
