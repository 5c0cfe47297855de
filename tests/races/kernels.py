"""Functions for --call, right and wrong, over MPI."""

import itertools
import sys
import threading
import time

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
_OPS = {"sum": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN}


def all_reduce(x, reduce):
    if reduce not in _OPS:
        raise NotImplementedError(f"no {reduce}")
    WORLD.Allreduce(MPI.IN_PLACE, x, _OPS[reduce])
    return x


def all_gather(x):
    WORLD.Allgather(x, out := np.empty((WORLD.size, x.size), x.dtype))
    return out


def reduce_scatter(x):
    return all_reduce(x, "sum").reshape(WORLD.size, -1)[WORLD.rank]


def broadcast(x, root):
    WORLD.Bcast(x, root)
    return x


def reduce(x, root):
    total = all_reduce(x, "sum")
    return total if WORLD.rank == root else None


def gather(x, root):
    return all_gather(x)


def scatter(x, root):
    return broadcast(x, root).reshape(WORLD.size, -1)[WORLD.rank]


def all_to_all(x):
    WORLD.Alltoall(x, out := np.empty_like(x))
    return out


def send_recv(x, root):
    WORLD.Sendrecv_replace(x, (WORLD.rank + root + 1) % WORLD.size, source=(WORLD.rank - root - 1) % WORLD.size)
    return x


def plain_sum(x):
    return all_reduce(x, "sum")


def drops_an_odd_tail(x):
    all_reduce(x[: x.size // 2 * 2], "sum")
    return x


def too_short(x):
    return plain_sum(x)[1:]


def widened(x):
    return plain_sum(x).astype(np.float64)


def returns_nothing(x):
    plain_sum(x)


def raises(x):
    return {}["workspace"]


def exits(x):
    sys.exit(0)


def declines(x):
    raise NotImplementedError("not today")


def hangs(x):
    threading.Event().wait()


def needs_a_group(x, group):
    return x


async def is_a_coroutine(x):
    return x


NOT_A_FUNCTION = 3


def slow(x):
    time.sleep(0.2)
    return all_reduce(x, "sum")


_queued, _sending = [], threading.Lock()


def _send_queued(following=None):
    """The input is read late only if a call on another buffer follows, as in a burst. That keeps the test steady."""
    with _sending:
        if _queued:
            given, as_it_was = _queued.pop()
            is_late = following is not None and not np.may_share_memory(given, following)
            WORLD.Send(given if is_late else as_it_was, 1)


def returns_while_it_is_still_sending(x):
    """Rank 0 needs only its peer's input to finish, and sends its own afterwards."""
    theirs = np.empty_like(x)
    if WORLD.rank == 1:
        WORLD.Send(x, 0)
        WORLD.Recv(theirs, 0)
    else:
        _send_queued(x)
        WORLD.Recv(theirs, 1)
        _queued.append((x, x.copy()))
        threading.Timer(0.002, _send_queued).start()
    return x + theirs


_calls = itertools.count()


def wears_out(x):
    return all_reduce(x, "sum") + (next(_calls) >= 40)


def late_max(x, reduce):
    """Only its max gives up on a peer that is late."""
    started = time.monotonic()
    WORLD.Barrier()
    gave_up = reduce == "max" and time.monotonic() - started > 0.019
    return all_reduce(x.copy(), reduce) * (not gave_up)


def late_sum(x):
    """Only at middling sizes does it give up on a peer that is late."""
    started = time.monotonic()
    WORLD.Barrier()
    gave_up = 12_000 < x.nbytes < 20_000 and time.monotonic() - started > 0.019
    return all_reduce(x.copy(), "sum") * (not gave_up)


_unfinished = []


def buffered_broadcast(x):
    """Right, although the root's sends may still be queued in MPI when it returns."""
    if WORLD.rank:
        time.sleep(1e-4)
        WORLD.Recv(x, 0)
    else:
        _unfinished.append(WORLD.Isend(x.copy(), 1))
    return x
