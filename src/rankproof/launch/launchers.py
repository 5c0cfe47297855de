"""Recognises the launcher that started this process, from the variables that each one sets."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from rankproof.backends.mlx_transport import launched_transport
from rankproof.errors import UsageError

# Slurm numbers its batch, extern and interactive steps from here; none of them is a rank of a job.
_SLURM_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Launcher:
    name: str
    backend: str
    """What `auto` means under it."""
    rank: int
    size: int | None
    local_size: int = 1


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    """The innermost launcher: torchrun and mpiexec are often started by srun, never the other way round."""

    def number(*names: str) -> int | None:
        name = next((name for name in names if name in environ), None)
        if name is not None and not environ[name].strip().isdecimal():
            raise UsageError(f"{name} is {environ[name]!r}, but a launcher sets it to a whole number")
        return None if name is None else int(environ[name])

    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        return Launcher("jax.distributed", "jax", jax.process_index(), jax.process_count())
    local = number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or 1
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return Launcher("torchrun", "gloo", number("RANK") or 0, number("WORLD_SIZE"), local)
    if (rank := number("MLX_RANK")) is not None:
        return Launcher("mlx.launch", launched_transport(environ), rank, None)
    if (rank := number("OMPI_COMM_WORLD_RANK")) is not None:
        backend = "mlx-mpi" if "MLX_MPI_LIBNAME" in environ else "mpi"
        return Launcher("mpiexec", backend, rank, number("OMPI_COMM_WORLD_SIZE"), local)
    step = environ.get("SLURM_STEP_ID", "")
    in_srun = step.isdecimal() and int(step) < _SLURM_SPECIAL_STEP
    if (rank := number("PMI_RANK", "PMIX_RANK")) is not None:
        name = "srun" if in_srun and "MPI_LOCALNRANKS" not in environ else "mpiexec"
        return Launcher(name, "mpi", rank, number("PMI_SIZE", *(["SLURM_STEP_NUM_TASKS"] * in_srun)), local)
    if in_srun and (rank := number("SLURM_PROCID")) is not None:
        return Launcher("srun", "gloo" if "MASTER_ADDR" in environ else "mpi", rank, number("SLURM_STEP_NUM_TASKS"))
    return None


def share_rank_with_torch(launcher: Launcher) -> None:
    """torch reads only RANK and WORLD_SIZE, which mpiexec and srun do not set."""
    if launcher.size is not None:
        os.environ.setdefault("RANK", str(launcher.rank))
        os.environ.setdefault("WORLD_SIZE", str(launcher.size))
