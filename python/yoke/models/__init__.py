"""Where mlx-lm keeps its prompt caches."""
