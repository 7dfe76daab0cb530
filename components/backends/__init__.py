"""This package says what a back end must offer, and has the two that do: PyTorch and MLX."""
