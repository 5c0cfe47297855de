"""Which device a rank's buffers lie on."""

import os
from typing import Any

import torch
import torch.distributed as dist

from rankproof.backends.protocol import DeviceError
from rankproof.backends.traits import JOB_FOLDER
from rankproof.errors import UsageError, first_line
from rankproof.jobs.launchers import local_rank, local_size
from rankproof.units import plural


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
    return programs_gpu()


def adopt_device(asked: str | None) -> tuple[str, str]:
    """The back end and the device with which to check the program's default group: NCCL, if it has that."""
    libraries = libraries_by_device()
    if not libraries.keys() & {"cpu", "cuda"}:
        raise UsageError(
            f"this process group is {dist.get_backend_config()}, and rankproof has only CPU and CUDA calls"
        )
    wants_cpu = asked == "cpu" and "cpu" in libraries
    name = "nccl" if libraries.get("cuda") == "nccl" and not wants_cpu else "gloo"
    asked = asked or (None if "cpu" in libraries else "cuda")
    if name == "gloo" and (asked or "cpu") not in libraries:
        raise UsageError(f"this process group is {dist.get_backend_config()}, which carries no {asked} tensors")
    return name, choose_device(name, asked, set_current=False)


def libraries_by_device(group: Any = None) -> dict[str, str]:
    """Such as {"cuda": "nccl"}. `get_backend` would say "undefined" of a group that was started with no name."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: library for device, _, library in pairs}


def programs_gpu() -> str:
    """The GPU that the default group is bound to, or else the current one. A bound group refuses any other."""
    bound = dist.group.WORLD.bound_device_id
    return f"cuda:{torch.cuda.current_device() if bound is None else bound.index}"


def gpu_facts(device: str) -> dict[str, str]:
    """The GPU's UUID, since two ranks' `cuda:0` may be one card or two. torch 2.4 does not give it."""
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return {} if uuid is None or may_share else {"gpu": str(uuid)}


def device_is_full(device: object, error: Exception) -> DeviceError:
    return DeviceError(f"{device} is full: lower --sizes or --max-size ({first_line(error)})")


def _own_gpu(backend: str, gpus: int) -> int:
    """The index of this rank's GPU.

    A launcher that shows a rank one GPU has made the choice. If it showed two ranks the same one, the roster finds out.
    """
    ranks = local_size() or 0
    chosen_for_us = gpus == 1 and JOB_FOLDER not in os.environ
    if backend == "nccl" and ranks > gpus and not chosen_for_us:
        raise UsageError(
            f"nccl needs one GPU per rank, but this host has {plural(gpus, 'GPU')} for {ranks} ranks: "
            "start fewer, or share a card with --backend gloo --device cuda"
        )
    return (local_rank() or 0) % gpus
