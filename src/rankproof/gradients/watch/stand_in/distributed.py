"""Runs on gloo what is written for NCCL: process groups, meshes, DDP, FSDP, and the shapes that only NCCL accepts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from rankproof.gradients.watch.stand_in.devices import CPU, names_gpu, translate_argument
from rankproof.gradients.watch.stand_in.patching import edit_arguments, replace
from rankproof.gradients.watch.stand_in.usage import Usage
from rankproof.interception.script import delegate
from rankproof.interception.tensors import is_dtensor

# The collectives between one part and the buffer of all ranks' parts, under their old and new names.
_GATHERS = ("all_gather_into_tensor", "all_gather_single")
_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single")


def patch_distributed(usage: Usage) -> None:
    edits: dict[str, Callable[..., None]] = {
        **dict.fromkeys(("init_process_group", "new_group"), _edit_group),
        **dict.fromkeys(_GATHERS, partial(_edit_shapes, whole_position=0)),
        **dict.fromkeys(_SCATTERS, partial(_edit_shapes, whole_position=1)),
        "barrier": _edit_barrier,
    }
    for name, edit in edits.items():
        original = getattr(distributed_c10d, name, None)
        edit_arguments(distributed_c10d, name, partial(edit, usage))
        for importer in (dist, device_mesh):
            if original is not None and getattr(importer, name, None) is original:
                setattr(importer, name, getattr(distributed_c10d, name))
    translate_argument(usage, device_mesh.DeviceMesh, "__init__", "device_type")
    replace(torch.nn.functional, "scaled_dot_product_attention", partial(_attend, usage))
    edit_arguments(DistributedDataParallel, "__init__", partial(_edit_ddp, usage))
    edit_arguments(FullyShardedDataParallel, "__init__", partial(_edit_fsdp, usage))
    # FSDP refuses to broadcast from the CPU only because NCCL could not.
    replace(_init_utils, "_check_module_states_for_sync_module_states", lambda original, states: usage.engage())


def _edit_group(usage: Usage, arguments: dict[str, Any]) -> None:
    if names_gpu(usage, arguments.get("device_id")):
        usage.engage()
        arguments["device_id"] = None
    backend = arguments["backend"]
    # Left to choose, a build for CUDA picks NCCL even if its GPUs are hidden.
    is_open = backend is None and not dist.is_initialized() and (usage.engaged or usage.forced)
    if isinstance(backend, str) and "nccl" in backend.lower():
        usage.engage()
        arguments["backend"], arguments["pg_options"] = "gloo", None
    elif is_open:
        arguments["backend"] = "gloo"


def _edit_barrier(usage: Usage, arguments: dict[str, Any]) -> None:
    if usage.engaged:
        arguments["device_ids"] = None


def _edit_shapes(usage: Usage, arguments: dict[str, Any], whole_position: int) -> None:
    """View the buffer as its parts joined along their first dimension, which gloo needs. NCCL only counts elements."""
    names = list(arguments)
    whole_name, part_name = names[whole_position], names[1 - whole_position]
    whole, part = arguments[whole_name], arguments[part_name]
    if not (usage.engaged and isinstance(whole, torch.Tensor) and isinstance(part, torch.Tensor)):
        return
    fits = whole.dim() == part.dim() > 0 and whole.shape[1:] == part.shape[1:]
    if not fits and whole.is_contiguous() and part.numel() and whole.numel() % part.numel() == 0:
        arguments[whole_name] = whole.view(-1, *part.shape[1:])
        arguments[part_name] = torch.atleast_1d(part)


def _attend(usage: Usage, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give DTensors the unfused attention, since they can shard CUDA's fused kernels but not the CPU's."""
    query = args[0] if args else kwargs.get("query")
    if not (usage.engaged and is_dtensor(query)):
        return delegate(original, *args, **kwargs)
    from torch.distributed._tensor.experimental import implicit_replication

    # The causal mask that it makes is a plain tensor.
    with sdpa_kernel(SDPBackend.MATH), implicit_replication():
        return delegate(original, *args, **kwargs)


def _edit_ddp(usage: Usage, arguments: dict[str, Any]) -> None:
    devices = arguments["device_ids"]
    # With several devices, torch refuses on a GPU too.
    if isinstance(devices, list | tuple) and len(devices) == 1 and names_gpu(usage, devices[0]):
        usage.engage()
        arguments["device_ids"] = None
    if arguments["device_ids"] is None and usage.engaged:
        arguments["output_device"] = None


def _edit_fsdp(usage: Usage, arguments: dict[str, Any]) -> None:
    device = arguments["device_id"]
    if device is None and usage.covers_accelerator():
        device = "cuda"  # FSDP's default is the current GPU.
    if names_gpu(usage, device):
        usage.engage()
        arguments["device_id"] = CPU
