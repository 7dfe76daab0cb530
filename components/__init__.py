"""The parts that pipeline stages are given. Internal: the public surface is the `h3run` module."""
