"""This package finds, reads, adapts and converts checkpoints."""
