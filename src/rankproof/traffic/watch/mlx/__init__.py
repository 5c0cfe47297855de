"""Sees the calls of `mlx.core.distributed`."""
