"""Finds the files that a command will read, before it reads any, so that no output can take their place."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from rankproof.checkpoints.storage.location import as_location
from rankproof.cli.output import Output
from rankproof.errors import UsageError
from rankproof.files import is_same_file
from rankproof.units import KIB

_SEAL = "rankproof.seal.json"
# A file of such a name becomes a part of any checkpoint in whose folder it lies.
_CHECKPOINT_FILE = re.compile(
    r".*\.(safetensors|bin|distcp|pt|metadata|ocdbt)|.*\.index(\.\w+)?\.json|metadata\.json|latest|zero_to_fp32\.py"
    r"|_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|array_metadatas|checkpoint|rankproof\.seal\.json",
    re.IGNORECASE,
)
# Files of these names belong to some checkpoint, wherever they lie.
_WEIGHTS_FILE = re.compile(r".*\.(safetensors|distcp|pt|ocdbt|metadata|index\.json)", re.IGNORECASE)
# Orbax counts every file in the folders beside one of these.
_ORBAX_TREE_FILES = ("_METADATA", "_sharding", "manifest.ocdbt")
# So that a mistaken PATH, such as /, is not walked to its end.
_MOST_ENTRIES = 200_000


def local_path(given: str | Path) -> Path:
    """The path that an argument names, as a `file://` URL does too. Any other URL gives one that does not exist."""
    return Path(str(as_location(given, "PATH")))


def protect_checkpoint(output: Output, given: str | Path) -> None:
    """Refuse an output that would replace a file of the checkpoint at a path or URL, or become one.

    A report may lie in the checkpoint's folder under a name of its own, and a later one may replace it.
    """
    # A URL names no file on disk, so only the rules about any checkpoint's files apply to it.
    path = local_path(given)
    is_folder = os.path.isdir(path)
    folder = Path(os.path.realpath(path if is_folder else path.parent))
    # A single file of weights shares its folder with anything. An index may name any file there.
    owns_folder = is_folder or path.suffix == ".json"
    output.protect([path], "a file of the checkpoint")
    for destination in output.destinations:
        final = Path(os.path.realpath(destination.path))
        if final.is_char_device() or final.is_fifo():
            continue
        inside = final.is_relative_to(folder) if owns_folder else final.parent == folder
        # DeepSpeed's seal may lie in the folder above.
        if final.name == _SEAL or (inside and _would_be_read(final, folder)):
            verb = "overwrite a file" if final.exists() else "become a part"
            raise UsageError(f"{destination} would {verb} of the checkpoint: choose another name or folder")
        if _WEIGHTS_FILE.fullmatch(final.name) and final.is_file() and _holds_other_data(final):
            raise UsageError(f"{destination} would overwrite a file of some checkpoint: choose another name")
        for file in _names_of(final, folder, deep=owns_folder):
            may_be_read = _holds_other_data if is_folder else _is_binary
            if _would_be_read(file, folder) or (destination.is_file and may_be_read(file)):
                raise UsageError(f"{destination} would overwrite {file}, a file of the checkpoint: choose another name")


def _would_be_read(file: Path, folder: Path) -> bool:
    """Whether an audit of `folder` would take a file at this place in it for the checkpoint's."""
    if _CHECKPOINT_FILE.fullmatch(file.name):
        return True
    trees = (above for above in file.parent.parents if above.is_relative_to(folder))
    return any(os.path.exists(tree / name) for tree in trees for name in _ORBAX_TREE_FILES)


def _holds_other_data(file: Path) -> bool:
    """Whether a file holds anything but an earlier report."""
    try:
        with file.open("rb") as opened:
            start = opened.read(KIB)
    except OSError:
        return os.path.exists(file)
    return bool(start) and not (b'"schema"' in start and b'"verdict"' in start)


def _is_binary(file: Path) -> bool:
    """Whether a file may be another split or rank of the one that was given. Each format of weights has NULs early."""
    with suppress(OSError), file.open("rb") as opened:
        return b"\0" in opened.read(KIB)
    return False


def _names_of(final: Path, folder: Path, *, deep: bool) -> Iterator[Path]:
    """Yield the entries of a folder that are the file `final`, or are links to it."""
    inode = final.stat().st_ino if final.exists() else None
    for entry in islice(_walk(folder, deep=deep), _MOST_ENTRIES):
        may_match = entry.is_symlink() or entry.inode() == inode or entry.name == final.name
        if may_match and is_same_file(Path(entry.path), final):
            yield Path(entry.path)


def _walk(folder: Path, *, deep: bool) -> Iterator[os.DirEntry[str]]:
    """Yield a folder's entries, the nearest first. Links to folders are followed, each once."""
    queue, seen = deque([str(folder)]), {str(folder)}
    while queue:
        entries = []
        with suppress(OSError):
            entries = list(os.scandir(queue.popleft()))
        for entry in entries:
            yield entry
            with suppress(OSError):
                if deep and entry.is_dir() and (real := os.path.realpath(entry.path)) not in seen:
                    seen.add(real)
                    queue.append(entry.path)


def protect_script(output: Output, script: str, arguments: Iterable[str], *, is_module: bool) -> None:
    """Refuse an output onto a user's script, or onto a file that it may read."""
    output.protect(module_files(script) if is_module else [Path(script)], "the script")
    output.protect(files_in_arguments(arguments), "a file in the script's arguments")
    protect_source_files(output)


def protect_source_files(output: Output) -> None:
    """Refuse an output onto any Python file, since the user's code may import it."""
    for destination in output.destinations:
        if os.path.realpath(destination.path).endswith(".py") and os.path.isfile(destination.path):
            raise UsageError(f"{destination} would overwrite Python source: choose another name")


def files_of_function(target: str) -> list[Path]:
    """Return the files that MODULE:FUNCTION names, where the module may be a path."""
    module = target.rpartition(":")[0].strip()
    return [Path(module)] if module.endswith(".py") else module_files(module)


def module_files(name: str) -> list[Path]:
    """Return the files of a module, of its packages and of its `__main__`, without importing any of them."""
    files = []
    places = [os.getcwd(), *sys.path]
    for part in (*name.split("."), "__main__"):
        spec = PathFinder.find_spec(part, places) if part.isidentifier() else None
        if spec is None:
            break
        if spec.origin:
            files.append(Path(spec.origin))
        places = list(spec.submodule_search_locations or ())
    return files


def files_in_arguments(arguments: Iterable[str]) -> Iterator[Path]:
    """Yield each path that a script's arguments may name: alone, after `=` or `@`, or in a list with commas."""
    for argument in arguments:
        value = argument.partition("=")[2]
        for word in {argument, value, argument.removeprefix("@"), *(value or argument).split(",")}:
            if word:
                yield Path(word)
