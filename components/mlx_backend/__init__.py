"""The arithmetic on MLX, for Apple Silicon and the CPU."""
