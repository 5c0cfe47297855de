"""The process group that a running program already has, as a back end that leaves it as it was."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankproof.backends.catalog import open_backend
from rankproof.backends.mlx.transport import launched_transport
from rankproof.backends.protocol import Backend
from rankproof.errors import UsageError
from rankproof.jobs.joining import JoinError, host_name


def framework_of(group: Any) -> str:
    """ "torch", "mpi4py" or "mlx". Only what the program has imported is looked at."""
    if group is not None:
        name = next((each for kind in type(group).__mro__ if (each := _package_of(kind))), None)
        if name is None:
            raise UsageError(f"a {type(group).__name__} is no mpi4py communicator, MLX group or torch process group")
        return name
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return "torch"
    has_mlx = "mlx.core" in sys.modules
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        return "mlx" if has_mlx and mpi.COMM_WORLD.Get_size() == 1 else "mpi4py"
    if has_mlx:
        return "mlx"
    raise UsageError(
        "this program has no process group yet: call preflight after torch.distributed.init_process_group, "
        "after importing mpi4py.MPI, or after mx.distributed.init"
    )


@contextmanager
def adopt_group(group: Any, timeout: float, device: str | None, arrival: float) -> Iterator[tuple[str, Backend]]:
    """The back end and its name. Nothing is freed after an exception, when the ranks may be out of step."""
    framework = framework_of(group)
    if framework == "torch":
        from rankproof.backends.torch.device import adopt_device

        dist = sys.modules["torch.distributed"]
        if group is not None and group is not dist.group.WORLD:
            raise UsageError("with torch, preflight checks the default process group: leave the group out")
        name, _ = adopt_device(device)
        backend = open_backend(name, timeout, device, arrival=arrival)
        yield name, backend
        backend.close()
    elif framework == "mpi4py":
        from rankproof.backends.mpi.backend import MpiBackend

        # On a duplicate, our messages cannot match a receive that the program has posted.
        duplicate = _duplicate(sys.modules["mpi4py.MPI"].COMM_WORLD if group is None else group, arrival)
        yield "mpi", (backend := MpiBackend(duplicate))
        backend.close()
        duplicate.Free()
    else:
        from rankproof.backends.mlx.backend import MlxBackend

        mx = sys.modules["mlx.core"]
        name = launched_transport(os.environ) if "MLX_RANK" in os.environ else "mlx-mpi"
        yield name, MlxBackend(name, mx.distributed.init() if group is None else group)


def _duplicate(comm: Any, seconds: float) -> Any:
    """Duplicate the communicator. Raises `JoinError` if a rank does not arrive in time."""
    duplicate, request = comm.Idup()
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            missing = [1 - comm.rank] if comm.size == 2 else []
            raise JoinError({comm.rank: host_name()}, missing, comm.size, seconds)
        time.sleep(0.001)
    return duplicate


def _package_of(kind: type) -> str | None:
    package = kind.__module__.partition(".")[0]
    return package if package in ("torch", "mpi4py", "mlx") else None
