"""Keeps a second run of the script from touching what the first one wrote."""

import builtins
import io
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from rankproof.interception import sites
from rankproof.interception.script import delegate

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
# Each audit event that changes a file, and how many of its first arguments are paths.
_CHANGES = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1, "sqlite3.connect": 1}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec")


def protect_outputs(scratch: Path, give_up: Callable[[str], None]) -> None:
    """Send files that are opened for writing to `scratch`. Any other change to a file calls `give_up` first."""
    scratch.mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    sys.dont_write_bytecode = True
    stand_ins: dict[str, str] = {}
    numbers = itertools.count()
    real_open, real_save = builtins.open, torch.save

    def is_outside(path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike) or path == ":memory:":
            return False
        return not os.path.abspath(os.fsdecode(path)).startswith((str(scratch), os.devnull, "/dev/shm/torch_"))

    def stand_in(path: Any, keep: bool = False) -> Any:
        if not is_outside(path):
            return path
        whole = os.path.abspath(os.fsdecode(path))
        if whole not in stand_ins:
            stand_ins[whole] = str(scratch / f"output-{next(numbers)}")
            if keep and os.path.isfile(whole):
                shutil.copyfile(whole, stand_ins[whole])
        return stand_ins[whole]

    def open_aside(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            file = stand_in(file, keep="r" in mode)
        elif is_outside(file):
            file = stand_ins.get(os.path.abspath(os.fsdecode(file)), file)
        return delegate(real_open, file, mode, *args, **kwargs)

    def save_aside(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        delegate(real_save, obj, stand_in(f), *args, **kwargs)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        paths = args[:1] if event == "open" and args[2] & _WRITING else args[: _CHANGES.get(event, 0)]
        if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
            return  # A step of an rmtree, whose root has been checked.
        for path in map(os.fsdecode, filter(is_outside, paths)):
            # A lock file holds no data. The ranks must share the real one, and one that is left behind blocks others.
            if os.path.basename(path).rpartition(".")[2] != "lock":
                give_up(f"it was stopped before the script could change {path}")
        if event in _PROGRAMS:
            outer = (sites.origin(frame) for frame in sites.frames() if not _is_standard(frame))
            if next(outer, "") == "user":
                give_up(f"it was stopped at {sites.site()}, before the script could start another program")

    builtins.open = io.open = open_aside
    # These two write from native code, which raises no audit event.
    torch.save = torch.serialization.save = save_aside
    _disable_safetensors_writer()
    sys.addaudithook(audit)


def _disable_safetensors_writer() -> None:
    """Make safetensors write nothing, if it is installed. Submodules that load later take its function from it."""
    with suppress(ImportError):
        import_module("safetensors")
    for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
        if (module := sys.modules.get(name)) is not None:
            vars(module)["serialize_file"] = lambda *args, **kwargs: None


def _is_standard(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in (*sys.stdlib_module_names, "rankproof")
