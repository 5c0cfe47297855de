"""An all_gather of bytes over a group that the caller already has. A framework is imported only if the group is its."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankproof.backends.protocol import Backend, Request, View
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, Array, Case


@dataclass(frozen=True)
class Gatherer:
    rank: int
    size: int
    all_gather: Callable[[Array], Array]
    """Takes a uint8 array of one length on every rank, and returns them all, joined in rank order."""


def open_gatherer(group: Any) -> Gatherer:
    if hasattr(group, "bind") and hasattr(group, "works_in_place"):
        return _over_backend(group)
    homes = {kind.__module__.partition(".")[0] for kind in type(group).__mro__}
    if "mpi4py" in homes and hasattr(group, "Allgather"):
        return _over_mpi(group)
    if "torch" in homes and hasattr(group, "allgather"):
        return _over_torch(group)
    if "mlx" in homes and hasattr(group, "rank"):
        return _over_mlx(group)
    hint = " (torch.distributed.group.WORLD is None until init_process_group)" if group is None else ""
    raise UsageError(
        "group must be an mpi4py communicator, a torch.distributed group that this rank belongs to, an MLX group or "
        f"a rankproof back end, not {group!r}{hint}"
    )


def _over_mpi(comm: Any) -> Gatherer:
    if not comm or comm.Is_inter():
        raise UsageError(
            "group must be a communicator that this rank belongs to, not COMM_NULL or an intercommunicator"
        )

    def all_gather(sent: Array) -> Array:
        received = np.zeros(comm.size * sent.size, np.uint8)
        comm.Allgather(sent, received)
        return received

    return Gatherer(comm.rank, comm.size, all_gather)


def _over_torch(group: Any) -> Gatherer:
    import torch
    import torch.distributed as dist

    from rankproof.backends.torch.device import libraries_by_device, programs_gpu

    device = "cpu" if "cpu" in libraries_by_device(group) else programs_gpu()

    def all_gather(sent: Array) -> Array:
        received = torch.zeros((group.size(), sent.size), dtype=torch.uint8, device=device)
        dist.all_gather(list(received), torch.from_numpy(sent).to(device), group=group)
        return np.asarray(received.cpu()).ravel()

    return Gatherer(group.rank(), group.size(), all_gather)


def _over_mlx(group: Any) -> Gatherer:
    import mlx.core as mx

    def all_gather(sent: Array) -> Array:
        return np.array(mx.distributed.all_gather(mx.array(sent), group=group, stream=mx.cpu))

    return Gatherer(group.rank(), group.size(), all_gather)


def _over_backend(backend: Backend) -> Gatherer:
    def all_gather(sent: Array) -> Array:
        arenas: list[Any] = [sent, np.zeros(backend.size * sent.size, np.uint8)]
        if backend.device != "host":
            import torch

            arenas = [torch.from_numpy(arena).to(backend.device) for arena in arenas]
        source, target = (View(arena, 0, DTYPES["uint8"], (len(arena),), (1,)) for arena in arenas)
        request = Request(Case("all_gather", "uint8", sent.size), source, target, (), [sent.size] * backend.size)
        with backend.bind([request]) as call:
            call()
        return np.asarray(arenas[1] if backend.device == "host" else arenas[1].cpu())

    return Gatherer(backend.rank, backend.size, all_gather)
