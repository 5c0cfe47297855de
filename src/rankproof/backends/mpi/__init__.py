"""MPI through mpi4py, over whichever MPI library is installed."""
