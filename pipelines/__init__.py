"""What happens in which order. Internal: the public surface is the `h3run` module."""
