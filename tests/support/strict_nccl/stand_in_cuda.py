"""GPUs that are not there. A tensor asked for on one lies on the CPU, and its storage remembers which GPU was meant."""

import json
import os
from types import SimpleNamespace

import torch

SETTINGS = json.loads(os.environ.get("STRICT_NCCL", "{}"))
_GPUS = SETTINGS.get("gpus", 8)
_current = 0
synchronisations = 0


def gpu_of(tensor):
    """None for a tensor that was asked for on the CPU."""
    return getattr(tensor.untyped_storage(), "gpu", None)


def uuid_of(gpu):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"GPU-{visible.split(',')[gpu] if visible else gpu}"


def _index(device):
    """The GPU that a device argument names, or None."""
    if not isinstance(device, str | torch.device) or (device := torch.device(device)).type != "cuda":
        return None
    return _current if device.index is None else device.index


def _device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else _GPUS


def _set_device(device):
    global _current
    index = device if isinstance(device, int) else _index(device)
    if index >= _device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    _current = index


def _properties(device):
    return SimpleNamespace(uuid=uuid_of(_index(device))) if SETTINGS.get("uuids", True) else SimpleNamespace()


def _placed(tensor, gpu):
    tensor.untyped_storage().gpu = gpu
    return tensor


def _factory(make):
    def make_anywhere(*args, device=None, **keywords):
        gpu = _index(device)
        return make(*args, device=device, **keywords) if gpu is None else _placed(make(*args, **keywords), gpu)

    return make_anywhere


def _synchronize(device=None):
    global synchronisations
    synchronisations += 1


def install():
    move = torch.Tensor.to

    def move_anywhere(tensor, *args, **keywords):
        gpu = _index(args[0]) if args else None
        if gpu is None:
            return move(tensor, *args, **keywords)
        return _placed(move(tensor, "cpu", *args[1:], **keywords).clone(), gpu)

    torch.Tensor.to = move_anywhere
    new_zeros = torch.Tensor.new_zeros
    torch.Tensor.new_zeros = lambda tensor, size: _placed(new_zeros(tensor, size), gpu_of(tensor))
    for name in ("empty", "zeros", "ones", "tensor"):
        setattr(torch, name, _factory(getattr(torch, name)))
    cuda = torch.cuda
    cuda.is_available, cuda.device_count = lambda: True, _device_count
    cuda.set_device, cuda.current_device = _set_device, lambda: _current
    cuda.get_device_properties, cuda.synchronize = _properties, _synchronize
    cuda.mem_get_info = lambda device=None: (SETTINGS.get("free_bytes", 1 << 30),) * 2
    cuda.nccl.version = lambda: tuple(SETTINGS.get("version", (2, 27, 5)))
    torch._C._get_accelerator = torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.device_count = _device_count
