"""Recognises the launcher that started this process, from the variables that each one sets."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankproof.errors import UsageError
from rankproof.units import plural

# Slurm numbers its batch, extern and interactive steps from here; none of them is a rank of a job.
_SLURM_SPECIAL_STEP = 0xFFFFFFF0
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class Launcher:
    """The launcher that started this process, and this process's place in its job. Some do not tell the size."""

    name: str
    rank: int
    size: int | None
    local_size: int = 1
    variables: tuple[str, ...] = ()
    """Those by which it was recognised, as NAME=value."""

    @property
    def has_pmi(self) -> bool:
        """Whether it serves MPI's process management interface."""
        return any(variable.startswith("PMI") for variable in self.variables)

    @property
    def how_to_leave(self) -> str:
        """Advice for a user who meant -n to launch ranks here, in an environment that looks like a job's."""
        if not self.variables:
            return f"{self.name} has started already"
        unset = "them" if len(self.variables) > 1 else "it"
        return f"{' and '.join(self.variables)} made this process join a job; unset {unset} to launch ranks here"

    def contradiction(self, asked: int | None, size: int | None, flag: str = "-n") -> str | None:
        """What to say if -n asks for another number of ranks than the job's `size`."""
        if asked is None or size is None or asked == size:
            return None
        return f"{flag} is {asked}, but this job has {plural(size, 'rank')}: leave {flag} out ({self.how_to_leave})"


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    """The innermost launcher: torchrun and mpiexec are often started by srun, never the other way round."""

    def launcher(name: str, rank: Sequence[str], size: Sequence[str], local: int = 1) -> Launcher:
        """`rank` and `size` are the variables that may hold them."""
        used = filter(None, (_first_set(environ, names) for names in (rank, size)))
        variables = tuple(f"{variable}={environ[variable]}" for variable in used)
        found = Launcher(name, _number(environ, rank) or 0, _number(environ, size), local, variables)
        if found.size is not None and found.rank >= found.size:
            raise UsageError(f"{' and '.join(variables)} contradict each other: ranks count from 0 to below the size")
        return found

    # JAX speaks only of this process, and aborts it if asked while its job is still starting.
    if environ is os.environ and (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        return Launcher("jax.distributed", jax.process_index(), jax.process_count())
    local = local_size(environ) or 1
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return launcher("torchrun", ["RANK"], ["WORLD_SIZE"], local)
    if "MLX_RANK" in environ:
        return launcher("mlx.launch", ["MLX_RANK"], [])
    if "OMPI_COMM_WORLD_RANK" in environ:
        return launcher("mpiexec", ["OMPI_COMM_WORLD_RANK"], ["OMPI_COMM_WORLD_SIZE"], local)
    step = environ.get("SLURM_STEP_ID", "")
    in_srun = step.isdecimal() and int(step) < _SLURM_SPECIAL_STEP
    if "PMI_RANK" in environ or "PMIX_RANK" in environ:
        name = "srun" if in_srun and "MPI_LOCALNRANKS" not in environ else "mpiexec"
        sizes = ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"] if in_srun else ["PMI_SIZE"]
        return launcher(name, ["PMI_RANK", "PMIX_RANK"], sizes, local)
    if in_srun and "SLURM_PROCID" in environ:
        return launcher("srun", ["SLURM_PROCID"], ["SLURM_STEP_NUM_TASKS"])
    return None


def job_to_join(asked_ranks: int | None) -> Launcher | None:
    """The launcher whose job a command should join. None if it should start its own ranks."""
    launcher = find_launcher()
    # A shell from `srun --pty` is a job of one task, in which -n still means "launch them here".
    if launcher is not None and launcher.size == 1 and (asked_ranks or 1) > 1:
        return None
    return launcher


def local_rank() -> int | None:
    """This rank's place among those of its host, if the launcher says."""
    return _number(os.environ, _LOCAL_RANK)


def local_size(environ: Mapping[str, str] = os.environ) -> int | None:
    """How many ranks this host has, if the launcher says."""
    return _number(environ, _LOCAL_SIZE)


def _first_set(environ: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in environ), None)


def _number(environ: Mapping[str, str], names: Sequence[str]) -> int | None:
    if (name := _first_set(environ, names)) is None:
        return None
    if not environ[name].strip().isdecimal():
        raise UsageError(f"{name} is {environ[name]!r}, but a launcher sets it to a whole number")
    return int(environ[name])
