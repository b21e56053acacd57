"""What is predicted. A task owns its targets, loss, defaults, metrics, figures and export."""
