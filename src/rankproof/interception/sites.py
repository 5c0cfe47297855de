"""Where in the user's own code something happens, and what that code calls it."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import FrameType

# Found without importing it, since a script may have no use for torch, or may set its variables first.
_TORCH = os.path.dirname(spec.origin if (spec := find_spec("torch")) and spec.origin else "<no torch>/") + os.sep
_PIPELINING = os.path.join(_TORCH, "distributed", "pipelining")
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
_BUSIEST_PACKAGES = frozenset(
    ("torch.distributed", "rankproof.interception", "rankproof.traffic.job", "rankproof.traffic.watch.torch")
)
_LONGEST_CONTAINER = 256
UNKNOWN_SITE = "an unknown line"


def _is_installed(path: str, package: str) -> bool:
    """Whether a file is in a folder that an installer fills, under any name: `pip install --target` makes those."""
    folder, inside, _ = path.partition(f"{os.sep}{package}{os.sep}")
    return any(part in path for part in _LIBRARIES) or (bool(inside) and _has_distributions(folder))


@cache
def _has_distributions(folder: str) -> bool:
    return any(Path(folder).glob("*.dist-info"))


@cache
def _origin(path: str, package: str) -> str:
    if (
        path.startswith((_TORCH, OUR_FOLDER, "<")) or package == "typing_extensions"
    ):  # It wraps torch's deprecated calls.
        return "inner"
    if package != "__main__" and (package in _TRAINERS or _is_installed(path, package)):
        return "library"
    return "inner" if path.startswith(_STANDARD) and package != "__main__" else "user"


def origin(frame: FrameType) -> str:
    """Whose code a frame runs: "user", "library", or "inner" for torch, rankproof and the standard library."""
    return _origin(frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0])


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """The running frames, from the innermost out to the script's top level. By default, this thread's."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None and not (frame.f_code.co_name == "run_script" and origin(frame) == "inner"):
        yield frame
        frame = frame.f_back


@cache
def _short(path: str) -> str:
    near = os.path.relpath(path)
    return encodable(os.path.join(*path.split(os.sep)[-2:]) if near.startswith("..") else near)


def _line(frame: FrameType) -> str:
    return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


def encodable(text: str) -> str:
    """Text with any lone surrogates spelled out, which MessagePack could not encode."""
    return text.encode(errors="backslashreplace").decode()


def site(innermost: FrameType | None = None) -> str:
    """The user's innermost line, and the library's line below it if there is one."""
    frame: FrameType | None = innermost or sys._getframe(1)
    # The quick way past torch and ourselves, since `guard` asks for every call.
    while frame is not None and frame.f_globals.get("__package__") in _BUSIEST_PACKAGES:
        frame = frame.f_back
    library = ""
    for outer in frames(frame) if frame else ():
        if (owner := origin(outer)) == "user":
            return _line(outer) + (f" (in {library})" if library else "")
        if owner == "library" and not library:
            library = _line(outer)
    return library or UNKNOWN_SITE


def site_of(error: BaseException) -> str:
    """The user's innermost line in an exception's traceback, if it has one."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if origin(frame) == "user"]
    return f"{_short(lines[-1][0].f_code.co_filename)}:{lines[-1][1]}" if lines else ""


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
    outers = (outer for outer, _ in traceback.walk_stack(frame) if origin(outer) != "inner" or _applies_function(outer))
    return any(map(_applies_function, islice(outers, 5)))


def is_rehearsal() -> bool:
    """Whether a pipeline's stage is running on made-up inputs, to learn the shapes that it will send."""
    codes = (frame.f_code for frame in frames())
    return any(code.co_filename.startswith(_PIPELINING) and "inference" in code.co_name for code in codes)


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
