"""Functions for `--call` that are slow, late or wrong on purpose."""

import os
import time

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
calls = 0


def all_reduce(array):
    """Right, after LATE_MS on the rank LATE_RANK, or on all ranks."""
    global calls
    calls += 1
    if int(os.environ.get("LATE_RANK", WORLD.rank)) == WORLD.rank:
        time.sleep(float(os.environ.get("LATE_MS", 0)) / 1000)
    if calls == int(os.environ.get("RAISE_AT", 0)):
        raise RuntimeError("the kernel timed out")
    total = np.empty_like(array)
    WORLD.Allreduce(array, total)
    if WORLD.rank == 0 and "COUNT_IN" in os.environ:
        with open(os.environ["COUNT_IN"], "w") as file:
            file.write(str(calls))
    return total
