"""From stored examples to a model's inputs."""
