"""JAX's collectives, with one process per rank."""
