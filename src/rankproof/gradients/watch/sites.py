"""Where in the user's own code something happens, and what that code calls it."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_TRAINERS = ("transformers", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric")
_MACHINERY = {
    "nn/parallel/": "DDP",
    "distributed/algorithms/": "DDP",
    "distributed/fsdp/": "FSDP",
    "distributed/_composable/fsdp/": "FSDP",  # Before torch 2.6.
    "distributed/tensor/": "DTensor",
    "distributed/_tensor/": "DTensor",  # Before torch 2.5.
    "distributed/optim/": "the optimizer",
}
_LONGEST_CONTAINER = 256


@cache
def _origin(path: str, package: str) -> str:
    if path.startswith((_TORCH, OUR_FOLDER, "<")):
        return "inner"
    if package != "__main__" and (package in _TRAINERS or any(part in path for part in _LIBRARIES)):
        return "library"
    return "inner" if path.startswith(_STANDARD) and package != "__main__" else "user"


def origin(frame: FrameType) -> str:
    """Whose code a frame runs: "user", "library", or "inner" for torch, rankproof and the standard library."""
    return _origin(frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0])


def frames() -> Iterator[FrameType]:
    """The running frames, from the innermost out to the script's top level."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code.co_name == "run_script" and origin(frame) == "inner"):
        yield frame
        frame = frame.f_back


@cache
def _short(path: str) -> str:
    near = os.path.relpath(path)
    return os.path.join(*path.split(os.sep)[-2:]) if near.startswith("..") else near


def _line(frame: FrameType) -> str:
    return encodable(f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}")


def encodable(text: str) -> str:
    """Text with any lone surrogates spelled out, which MessagePack could not encode."""
    return text.encode(errors="backslashreplace").decode()


def site() -> str:
    """The user's innermost line, and the library's line below it if there is one."""
    library = ""
    for frame in frames():
        if origin(frame) == "user":
            return _line(frame) + (f" (in {library})" if library else "")
        if origin(frame) == "library" and not library:
            library = _line(frame)
    return library or "an unknown line"


def format_traceback(error: BaseException) -> str:
    """An exception's traceback, without our own frames."""
    story = traceback.TracebackException.from_exception(error)
    story.stack[:] = [entry for entry in story.stack if not entry.filename.startswith(OUR_FOLDER)]
    return encodable("".join(story.format()).rstrip())


def caller() -> tuple[FrameType | None, str]:
    """The nearest frame outside torch, and the part of torch that acts for it."""
    via = ""
    for frame in frames():
        path = frame.f_code.co_filename
        if origin(frame) != "inner":
            if not via and _is_in_function(frame):
                via = "autograd"
            return frame, via
        if path.startswith(_TORCH):
            inside = path[len(_TORCH) :]
            via = next((name for prefix, name in _MACHINERY.items() if inside.startswith(prefix)), via)
            if frame.f_code.co_name == "_engine_run_backward":
                return None, via or "DDP"
            if _applies_function(frame):
                via = via or "autograd"
    return None, via


def _applies_function(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("apply") and frame.f_code.co_filename == _TORCH + "autograd/function.py"


def _is_in_function(frame: FrameType) -> bool:
    """Whether an autograd Function of the script's calls it, directly or through a few functions."""
    return any(_applies_function(outer) for outer, _ in islice(traceback.walk_stack(frame), 5))


def variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """What a frame can name, the items of its lists and dicts first: a loop's variable says less."""
    scope = [
        (name, value)
        for name, value in list({**frame.f_globals, **frame.f_locals}.items())
        if not name.startswith("__")
    ]
    for name, value in scope:
        if type(value) in (list, tuple) and len(value) <= _LONGEST_CONTAINER:
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        elif issubclass(type(value), dict) and len(value) <= _LONGEST_CONTAINER:
            yield from ((f"{name}[{key!r}]", item) for key, item in dict.items(value) if type(key) in (str, int))
    yield from scope
