"""An all_reduce over shared memory, with a race and with its repair. It needs mpi4py, and all ranks on one host.

Each rank pushes its input into a row of every rank's inbox, and sums its own inbox once all have done so.

    rankproof sweep --backend mpi --call all_reduce=inbox:racy_sum
    rankproof sweep --backend mpi --call all_reduce=inbox:safe_sum
"""

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
ROW_BYTES = 1 << 20

_window = MPI.Win.Allocate_shared(WORLD.size * ROW_BYTES, comm=WORLD)
_inboxes = [np.frombuffer(_window.Shared_query(rank)[0], np.uint8).reshape(-1, ROW_BYTES) for rank in range(WORLD.size)]


def racy_sum(x):
    """Right if the ranks pause between calls. Otherwise a fast rank writes into an inbox that is still being summed."""
    if x.dtype not in (np.int32, np.float32) or x.nbytes > ROW_BYTES:
        raise NotImplementedError("only int32 and float32, up to 1 MiB")
    for inbox in _inboxes:
        inbox[WORLD.rank, : x.nbytes] = x.view(np.uint8)
    WORLD.Barrier()
    return _inboxes[WORLD.rank][:, : x.nbytes].view(x.dtype).sum(axis=0, dtype=x.dtype)


def safe_sum(x):
    """The repair is an exit barrier: nobody leaves until every inbox has been read."""
    total = racy_sum(x)
    WORLD.Barrier()
    return total
