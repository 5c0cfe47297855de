"""Tells an exception in rankproof's code from one in the script's, although the two call each other in one process.

Our watchers run under a `Guard`, which keeps their exceptions from the script. Whatever we call on the script's behalf,
such as the function that a watcher replaced, is called through `delegate`. So an exception that ends the script is the
script's if it came out of `delegate`, and ours if it came out of any other line of ours.
"""

import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from rankproof.gradients.records import Watcher
from rankproof.interception.sites import OUR_FOLDER

Guard = Callable[[Watcher], AbstractContextManager[None]]
"""Records an exception in its block as that watcher's fault, and does not pass it on."""

_COMPILER_FOLDER = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")
_ON_BEHALF = ("delegate", "run_script")


def is_ours(error: BaseException) -> bool:
    """Whether an exception was raised by rankproof's own code, judged by the innermost of our frames."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        # torch.compile inlines `delegate`, and runs the script's graph straight from the frame of our wrapper.
        if frame.f_code.co_filename.startswith(_COMPILER_FOLDER):
            return False
        if frame.f_code.co_filename.startswith(OUR_FOLDER):
            return frame.f_code.co_name not in _ON_BEHALF
    return False
