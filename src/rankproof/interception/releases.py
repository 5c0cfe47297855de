"""The releases of torch that `grad` and `guard` work on."""

import re
from importlib import import_module

from rankproof.errors import UsageError

OLDEST = (2, 4)
LIBUV_TAKES_A_SOCKET = (2, 8)
"""Before this, only the store's older server can be given a socket that listens already."""


def torch_release() -> tuple[int, ...]:
    """Major and minor. A vendor's build such as 2.4.0a0+f70bd71 counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", import_module("torch").__version__)[:2]))


def require_torch(command: str = "grad") -> None:
    torch = import_module("torch")
    if torch_release() < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise UsageError(
            f"{command} needs torch {oldest} or later, and this Python has {torch.__version__}: upgrade torch"
        )
    if not torch.distributed.is_available():
        raise UsageError(
            f"{command} needs torch.distributed, which this build of torch {torch.__version__} was made without"
        )
