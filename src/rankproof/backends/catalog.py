"""The back ends by name: what each needs, and how to open it."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from rankproof.backends.protocol import Backend
from rankproof.errors import UsageError


@dataclass(frozen=True)
class Entry:
    module: str
    package: str
    install: str


_MLX = Entry("mlx", "mlx", 'pip install "mlx[cpu]" (on a Mac: pip install mlx)')
CATALOG = {
    "mpi": Entry("mpi", "mpi4py", "pip install mpi4py mpich (leave out mpich to test the MPI that you have)"),
    "gloo": Entry("torch", "torch", "pip install torch"),
    "nccl": Entry("torch", "torch", "pip install torch (a CUDA build)"),
    "jax": Entry("jax", "jax", "pip install jax"),
    "mlx-ring": _MLX,
    "mlx-mpi": _MLX,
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


def open_backend(name: str, timeout: float, device: str | None = None) -> Backend:
    """Join the job that the environment describes. `timeout` bounds the library's own waits, where it has any."""
    require(name)
    try:
        module = import_module(f"rankproof.backends.{CATALOG[name].module}")
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"the {name} back end does not load ({reason}). Try: {CATALOG[name].install}") from error
    backend: Backend = module.connect(name, timeout, device)
    return backend
