"""Tracks whether the script has come to rely on the stand-in, which decides what it is told about GPUs."""

import sys
from collections.abc import Callable
from types import FrameType

import torch

from rankproof.interception.sites import OUR_FOLDER

_NOTE = (
    "the script is written for GPUs, and gloo and the CPU stood in for NCCL and CUDA: "
    "its logic is checked, and CUDA's kernels and streams are not"
)
# Where `deprecated` lives, whose wrappers only pass a call on.
_DECORATORS = ("typing_extensions", "warnings", "_py_warnings")
# gloo cannot serve MPS, so a Mac's GPU counts as none.
_REPLACEABLE = ("cpu", "cuda", "mps")


class Usage:
    def __init__(self, forced: bool, notify: Callable[[str], None]) -> None:
        self.forced = forced
        self.engaged = False
        """Whether anything has been stood in for. From then on the user's code is told that there are GPUs."""
        self.fell_back = False
        """Whether the user's code was told that there is no GPU, since it seemed able to do without."""
        self._notify = torch.compiler.disable(notify)

    def engage(self) -> None:
        if not self.engaged:
            self.engaged = True
            self._notify(_NOTE)

    def covers_accelerator(self) -> bool:
        """Whether a bare index and `torch.accelerator` mean CUDA, and not some other device that is really there."""
        accelerator = getattr(torch._C, "_get_accelerator", None)
        return self.forced or accelerator is None or accelerator().type in _REPLACEABLE


def asking_frame(*relays: str) -> FrameType:
    """The frame that called the replaced function that is now running. `relays` are folders of code to look past."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_filename.startswith((OUR_FOLDER, *relays)) or frame.f_globals.get("__name__") in _DECORATORS
    ):
        frame = frame.f_back
    return frame
