"""What the clients tell each other before training, and the divergences that follow."""
