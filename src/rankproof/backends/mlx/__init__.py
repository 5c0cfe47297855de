"""mlx.distributed, over its TCP ring, MPI, or JACCL's mesh or ring."""
