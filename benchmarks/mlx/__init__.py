"""The MLX back end: speed beside mlx-vlm, and memory beside the planner."""
