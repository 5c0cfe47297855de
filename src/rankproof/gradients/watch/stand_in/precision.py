"""Makes CUDA's autocast cast, and its gradient scaler scale, on the CPU. Without a GPU torch turns both off."""

import os
from typing import Any

import torch

from rankproof.gradients.watch.stand_in.patching import edit_arguments, replace
from rankproof.gradients.watch.stand_in.usage import Usage, asking_frame
from rankproof.interception.script import delegate
from rankproof.interception.sites import origin

_OLD_SPELLINGS = os.path.dirname(torch.cuda.amp.__file__)


def patch_precision(usage: Usage) -> None:
    def move_to_cpu(arguments: dict[str, Any], parameter: str) -> bool:
        """Translate the device, but for code that has fallen back to the CPU and counts on these being off."""
        if not str(arguments.get(parameter)).startswith("cuda"):
            return False
        if not usage.engaged and (usage.fell_back or origin(asking_frame(_OLD_SPELLINGS)) != "user"):
            return False
        if arguments.get("enabled"):
            usage.engage()
        arguments[parameter] = "cpu"
        return True

    def autocast(arguments: dict[str, Any]) -> None:
        if move_to_cpu(arguments, "device_type") and arguments["dtype"] is None:
            arguments["dtype"] = torch.get_autocast_dtype("cuda")  # The CPU's default is another.

    def scaler(arguments: dict[str, Any]) -> None:
        move_to_cpu(arguments, "device")

    def custom_function(arguments: dict[str, Any]) -> None:
        move_to_cpu(arguments, "device_type")

    def autocast_state(original: Any, *args: Any, **kwargs: Any) -> Any:
        # torch saves and restores each device's state, and must see the real ones.
        if usage.engaged and not kwargs and args in ((), ("cuda",)) and origin(asking_frame()) != "inner":
            return delegate(original, "cpu") if torch.is_autocast_enabled("cpu") else delegate(original, *args)
        return delegate(original, *args, **kwargs)

    def optimizer_group(arguments: dict[str, Any]) -> None:
        # Fused optimizers run on the CPU as they are, but those for CUDA graphs refuse to.
        group = arguments["param_group"]
        if usage.engaged and isinstance(group, dict) and {**arguments["self"].defaults, **group}.get("capturable"):
            group["capturable"] = False

    edit_arguments(torch.autocast, "__init__", autocast)
    edit_arguments(torch.amp.GradScaler, "__init__", scaler)
    edit_arguments(torch.amp, "custom_fwd", custom_function)
    edit_arguments(torch.amp, "custom_bwd", custom_function)
    edit_arguments(torch.optim.Optimizer, "add_param_group", optimizer_group)
    replace(torch, "is_autocast_enabled", autocast_state)
    replace(torch, "get_autocast_dtype", autocast_state)
