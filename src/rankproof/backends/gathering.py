"""Sends our own bytes to every rank by the library's collectives, where there is no side channel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rankproof.backends.adopt import module_for
from rankproof.backends.protocol import Backend, Request, View
from rankproof.comm.exchange import Exchange, InBandExchange, TreeExchange
from rankproof.comm.mailbox import Mailbox
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, Array, Case

# Three ways to gather, of which one fault is unlikely to break all.
_ROUTES = (("all_gather", "uint8", None), ("all_reduce", "int32", "sum"), ("all_reduce", "uint8", "max"))


@dataclass(frozen=True)
class Gatherer:
    """One rank's way to gather bytes over a group."""

    rank: int
    size: int
    all_gather: Callable[[Array], Array]
    """Takes a uint8 array of one length on every rank, and returns them all, joined in rank order."""


def open_gatherer(group: Any) -> Gatherer:
    """An all_gather over a framework's group, or over a back end."""
    if isinstance(group, Backend):
        return Gatherer(group.rank, group.size, partial(_gather, group, *_ROUTES[0]))
    module = module_for(group)
    if module is not None and (found := module.all_gather_over(group)) is not None:
        return Gatherer(*found)
    hint = " (torch.distributed.group.WORLD is None until init_process_group)" if group is None else ""
    raise UsageError(
        "group must be an mpi4py communicator, a torch.distributed group that this rank belongs to, an MLX group or "
        f"a rankproof back end, not {group!r}{hint}"
    )


def open_exchange(backend: Backend, mailbox: Mailbox | None) -> Exchange:
    """Over the side channel if there is one, and otherwise over the collectives themselves."""
    if mailbox is not None:
        return TreeExchange(mailbox, backend.rank, backend.size)

    def by_every_route(message: bytes) -> Iterator[list[bytes]]:
        for op, dtype_name, reduction in _ROUTES:
            joined = _gather(backend, op, dtype_name, reduction, np.frombuffer(message, np.uint8))
            yield [row.tobytes() for row in joined.reshape(backend.size, len(message))]

    return InBandExchange(backend.rank, backend.size, by_every_route)


def _gather(backend: Backend, op: str, dtype_name: str, reduction: str | None, mine: Array) -> Array:
    """Every rank's bytes, joined. A reduction gathers if each rank gives zeros outside its own row."""
    rows = np.zeros((backend.size, mine.size), np.uint8)
    rows[backend.rank] = mine
    dtype, sent = DTYPES[dtype_name], (rows if reduction else mine).flatten()
    case = Case(op, dtype_name, sent.size // dtype.size, reduction)
    source = backend.to_device(sent)
    target = source if backend.works_in_place(case) else backend.to_device(np.zeros(rows.size, np.uint8))
    views = [View(arena, 0, dtype, (len(arena) // dtype.size,), (1,)) for arena in (source, target)]
    pieces = () if reduction else [mine.size] * backend.size
    with backend.bind([Request(case, views[0], views[1], (), pieces)]) as call:
        call()
    return backend.to_host(target)
