"""Which device a rank's buffers lie on."""

import os

import torch
import torch.distributed as dist

from rankproof.errors import UsageError
from rankproof.units import plural

_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def choose_device(backend: str, asked: str | None, *, set_current: bool) -> str:
    """The value of `Backend.device` for this rank. Without `set_current`, the program has chosen its GPU already."""
    if backend == "nccl" and asked == "cpu":
        raise UsageError("nccl carries only CUDA tensors: leave out --device cpu, or use --backend gloo")
    if backend != "nccl" and asked != "cuda":
        return asked or "host"
    if not torch.cuda.is_available():
        who = "the nccl back end" if backend == "nccl" else "--device cuda"
        raise UsageError(f"{who} needs a GPU, and torch {torch.__version__} sees none")
    if backend == "nccl" and not dist.is_nccl_available():
        raise UsageError(f"torch {torch.__version__} was built without NCCL")
    if set_current:
        torch.cuda.set_device(_own_gpu(backend, torch.cuda.device_count()))
    return f"cuda:{torch.cuda.current_device()}"


def _own_gpu(backend: str, gpus: int) -> int:
    """A launcher that shows each rank one GPU has made the choice. gloo's ranks may share a card."""
    rank, ranks = _first_of(_LOCAL_RANK), _first_of(_LOCAL_SIZE)
    chosen_for_us = gpus == 1 and "RANKPROOF_TORCH_STORE" not in os.environ
    if backend == "nccl" and max(rank + 1, ranks) > gpus and not chosen_for_us:
        raise UsageError(
            f"nccl needs one GPU a rank, but this host has {plural(gpus, 'GPU')} for {max(rank + 1, ranks)} ranks: "
            "start fewer, or share a card with --backend gloo --device cuda"
        )
    return rank % gpus


def _first_of(names: tuple[str, ...]) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 0)
