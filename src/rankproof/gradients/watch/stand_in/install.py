"""Decides whether the CPU stands in for the GPUs, and patches torch if it does.

The patches change only calls that would fail, or be turned off, without a GPU. The first such call engages the
stand-in and writes the note. So a script that is for the CPU, or falls back to it, runs as it would without them.
"""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rankproof.gradients.watch.stand_in.devices import CPU, patch_devices
from rankproof.gradients.watch.stand_in.distributed import patch_distributed
from rankproof.gradients.watch.stand_in.limits import explain_limit
from rankproof.gradients.watch.stand_in.patching import replace
from rankproof.gradients.watch.stand_in.precision import patch_precision
from rankproof.gradients.watch.stand_in.runtime import patch_runtime
from rankproof.gradients.watch.stand_in.trainers import patch_trainers
from rankproof.gradients.watch.stand_in.usage import Usage


class StandIn:
    """gloo and the CPU in place of NCCL and CUDA, for the rest of this process's life."""

    def __init__(self, forced: bool, notify: Callable[[str], None]) -> None:
        self._usage = Usage(forced, notify)
        if forced:
            _hide_gpus()
        for patch in (patch_devices, patch_runtime, patch_precision, patch_distributed, patch_trainers):
            patch(self._usage)

    def limit_behind(self, error: BaseException) -> str:
        """Why the script needs a real GPU, with its line and a next step, if this exception means that. Else ""."""
        return explain_limit(error, self._usage.engaged)


def install_stand_in(forced: bool, notify: Callable[[str], None]) -> StandIn | None:
    """Install the stand-in if it is `forced` or there is no GPU. `notify` gets a note if it is ever used."""
    # `is_available` would start the driver, after which the script could no longer set CUDA_VISIBLE_DEVICES.
    return StandIn(forced, notify) if forced or not torch.cuda.device_count() else None


def _hide_gpus() -> None:
    """Keep everything in this process off the GPUs, even if the script sets CUDA_VISIBLE_DEVICES again."""

    def refuse(original: Any) -> NoReturn:
        raise RuntimeError("the GPUs are hidden by --cpu")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    replace(torch.cuda, "_lazy_init", refuse)
    replace(torch._C, "_get_accelerator", lambda original, *args, **kwargs: CPU)
