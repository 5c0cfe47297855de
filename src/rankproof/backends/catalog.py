"""The back ends by name: what each needs, and how to open it."""

from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from rankproof.backends.jax.capabilities import JaxCapabilities
from rankproof.backends.mlx.capabilities import MlxCapabilities
from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.backends.protocol import Backend, Capabilities
from rankproof.backends.torch.capabilities import TorchCapabilities
from rankproof.errors import UsageError


@dataclass(frozen=True)
class Entry:
    module: str
    package: str
    install: str
    counts_arrivals: bool = False
    """Whether `connect` can tell which ranks have come, and so limits its own wait for the rest."""


_MLX = Entry("mlx", "mlx", 'pip install "mlx[cpu]" (on a Mac: pip install mlx)', counts_arrivals=True)
CATALOG = {
    "mpi": Entry("mpi", "mpi4py", "pip install mpi4py mpich (leave out mpich to test the MPI that you have)"),
    "gloo": Entry("torch", "torch", "pip install torch", counts_arrivals=True),
    "nccl": Entry("torch", "torch", "pip install torch (a CUDA build)", counts_arrivals=True),
    "jax": Entry("jax", "jax", "pip install jax"),
    "mlx-ring": _MLX,
    "mlx-mpi": replace(_MLX, counts_arrivals=False),
    "mlx-jaccl": _MLX,
    "mlx-jaccl-ring": _MLX,
}
_FOR_ONE_MACHINE = ("mpi", "gloo", "mlx-ring")


def is_installed(name: str) -> bool:
    return find_spec(CATALOG[name].package) is not None


def require(name: str) -> None:
    if not is_installed(name):
        entry = CATALOG[name]
        raise UsageError(f"the {name} back end needs {entry.package}, which is not installed: {entry.install}")


def installed_backends() -> list[str]:
    """Those that `auto` may launch on one machine, best first."""
    names = [name for name in _FOR_ONE_MACHINE if is_installed(name)]
    if not names:
        lines = "".join(f"\n  {name}: {CATALOG[name].install}" for name in _FOR_ONE_MACHINE)
        raise UsageError(f"no back end is installed. Install one of these:{lines}")
    return names


def capabilities_of(name: str, size: int, device: str | None) -> Capabilities:
    """What current releases of the back end can do on this many ranks. It needs neither the library nor hardware."""
    if CATALOG[name].module == "torch":
        return TorchCapabilities(name, size, on_gpu=name == "nccl" or device == "cuda")
    if CATALOG[name].module == "mlx":
        return MlxCapabilities(name, size)
    return MpiCapabilities(size) if name == "mpi" else JaxCapabilities(size)


def case_seconds(name: str) -> float:
    """About how long one small case takes at 2 ranks."""
    return {"mpi": 0.001, "jax": 0.04}.get(name, 0.002)


def load_backend(name: str) -> ModuleType:
    """Import the library, which does not yet wait for any other rank."""
    require(name)
    try:
        return import_module(f"rankproof.backends.{CATALOG[name].module}.backend")
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the {name} back end does not load ({reason}). Try: {CATALOG[name].install}") from error


def open_backend(name: str, timeout: float, device: str | None = None, *, arrival: float | None = None) -> Backend:
    """Join the job that the environment describes. `timeout` bounds the library's own waits, where it has any.

    A back end that can count the ranks as they come raises `JoinError` if some have not after `arrival` seconds.
    """
    backend: Backend = load_backend(name).connect(name, timeout, device, arrival)
    return backend
