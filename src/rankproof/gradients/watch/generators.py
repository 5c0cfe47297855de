"""The state of each device's default random generator."""

import zlib
from typing import Any

import torch

from rankproof.interception.tensors import uncounted

CPU = torch.device("cpu")


def has_generator(device: Any) -> bool:
    return bool(device == CPU or hasattr(getattr(torch, device.type, None), "get_rng_state"))


def generator_state(device: Any) -> Any:
    return torch.get_rng_state() if device == CPU else getattr(torch, device.type).get_rng_state(device)


def set_generator_state(device: Any, state: Any) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        getattr(torch, device.type).set_rng_state(state, device)


def generator_checksum(device: Any) -> int:
    with uncounted(), torch._C._DisableFuncTorch():  # Under `torch.func`, the state would be wrapped.
        return zlib.crc32(generator_state(device).numpy().tobytes())
