"""Finds the framework of a process group that the user's program already has."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from rankproof.backends.catalog import CATALOG
from rankproof.backends.protocol import Backend
from rankproof.errors import UsageError

# Those whose back end's module has `adopt` and `all_gather_over`.
_PACKAGES = ("torch", "mpi4py", "mlx")


def module_for(group: Any) -> ModuleType | None:
    """The back end's module for this group's framework, which the program has therefore imported already."""
    packages = (kind.__module__.partition(".")[0] for kind in type(group).__mro__)
    return next((_module_of(package) for package in packages if package in _PACKAGES), None)


@contextmanager
def adopt_group(group: Any, timeout: float, device: str | None, arrival: float) -> Iterator[tuple[str, Backend]]:
    """The name of a back end, and the back end, that make calls on this group, or on all ranks for None.

    It leaves the group as it was. Nothing is freed after an exception, when the ranks may be out of step.
    """
    module = _module_of(_started_package()) if group is None else module_for(group)
    if module is None:
        raise UsageError(f"a {type(group).__name__} is no mpi4py communicator, MLX group or torch process group")
    name, backend = module.adopt(group, timeout, device, arrival)
    yield name, backend
    backend.close()


def _module_of(package: str) -> ModuleType:
    return import_module(next(traits.module for traits in CATALOG.values() if traits.package == package))


def _started_package() -> str:
    """The framework whose default group is running. Only what the program has imported is looked at."""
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
