"""Puts on the CPU whatever is sent to a GPU.

A device is translated where it is used and not where it is named, so `device.type == "cuda"` picks the GPU's branch.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from rankproof.gradients.watch.stand_in.patching import edit_arguments, replace, replace_constructors
from rankproof.gradients.watch.stand_in.usage import Usage
from rankproof.interception.script import delegate

CPU = torch.device("cpu")
_Device = torch.device
# What takes `device=`, besides the constructors that torch lists and those that are named `*_like` or `new_*`.
_OTHER_FACTORIES = ("normal", "from_file")
_MODULES_WITH_FACTORIES = (torch, torch.fft, torch.nested)


def names_gpu(usage: Usage, device: Any) -> bool:
    """Whether a value, given as a device, means a GPU. A malformed name raises torch's own error."""
    if isinstance(device, str) and device.startswith("cuda"):
        device = delegate(_Device, device)
    if type(device) is int:
        return device >= 0 and usage.covers_accelerator()
    return isinstance(device, _Device) and device.type == "cuda"


def translate(usage: Usage, device: Any) -> Any:
    """The CPU in place of a GPU, as a string if that was one. Any other value is returned as it is."""
    if not names_gpu(usage, device):
        return device
    usage.engage()
    return "cpu" if isinstance(device, str) else CPU


def translate_argument(usage: Usage, owner: Any, function: str, parameter: str) -> None:
    def edit(arguments: dict[str, Any]) -> None:
        if parameter in arguments:
            arguments[parameter] = translate(usage, arguments[parameter])

    edit_arguments(owner, function, edit)


def patch_devices(usage: Usage) -> None:
    _patch_factories(usage)
    _patch_moves(usage)
    translate_argument(usage, DeviceContext, "__init__", "device")
    translate_argument(usage, torch.serialization, "default_restore_location", "location")
    translate_argument(usage, torch.jit, "load", "map_location")
    constructors = dict.fromkeys(("Generator", "Stream", "Event"), partial(_call_with_device_first, usage))
    replace_constructors(torch, {"device": partial(_make_device, usage), **constructors})


def _patch_factories(usage: Usage) -> None:
    constructors = _device_constructors()
    for module in _MODULES_WITH_FACTORIES:
        for name, value in list(vars(module).items()):
            listed = any(value is constructor for constructor in constructors)
            if listed or (name.endswith("_like") and not name.startswith("_")) or name in _OTHER_FACTORIES:
                replace(module, name, partial(_call_on_cpu, usage))
    for name in dir(torch.Tensor):
        if name.partition("_")[0] == "new":
            replace(torch.Tensor, name, partial(_call_on_cpu, usage))


def _patch_moves(usage: Usage) -> None:
    def to(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call_with_device_first(usage, partial(original, tensor), *args, **kwargs)

    def cuda(original: Any, held: Any, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
        usage.engage()
        return delegate(held.to, CPU, **layout) if isinstance(held, torch.Tensor) else held

    def stay(original: Any, held: Any, *args: Any, **kwargs: Any) -> Any:
        if not usage.covers_accelerator():
            return delegate(original, held, *args, **kwargs)
        usage.engage()
        return held

    replace(torch.Tensor, "to", to)
    replace(torch._C._nn, "_parse_to", partial(_call_with_device_first, usage))  # For `Module.to`.
    replace(torch.Tensor, "record_stream", stay)
    for holder in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        replace(holder, "cuda", cuda)
        replace(holder, "pin_memory", stay)


def _call_on_cpu(usage: Usage, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translate(usage, kwargs["device"])
    if kwargs.get("pin_memory") and usage.covers_accelerator():
        usage.engage()
        kwargs["pin_memory"] = False
    return delegate(original, *args, **kwargs)


def _call_with_device_first(usage: Usage, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(usage, args[0]), *args[1:])
    return _call_on_cpu(usage, original, *args, **kwargs)


def _make_device(usage: Usage, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.device`, which can name a GPU that is not there, but not by a bare index."""
    if len(args) == 1 and type(args[0]) is int and names_gpu(usage, args[0]):
        args = ("cuda", *args)
    return delegate(original, *args, **kwargs)
