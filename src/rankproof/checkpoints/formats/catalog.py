"""Which format a path holds."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import dcp, dcp_safetensors, huggingface, orbax, zero
from rankproof.checkpoints.results import BeyondLimit
from rankproof.errors import UsageError
from rankproof.progress import Progress
from rankproof.text import some

_DEPTH, _MOST_FOLDERS = 3, 500


class _Format(Protocol):
    LOOKS_FOR: str

    def recognise(self, folder: Folder) -> bool: ...

    def read(self, checkpoint: Checkpoint) -> None: ...


# The loosest test comes last: any folder may have a safetensors file in it.
_FORMATS: tuple[_Format, ...] = (dcp, orbax, zero, dcp_safetensors, huggingface)


def describe(path: Path, progress: Progress) -> Checkpoint:
    """The format is left empty if a folder holds none."""
    if not os.path.lexists(path):
        raise UsageError(f"there is no {path}")
    is_folder = os.path.isdir(path)
    checkpoint = Checkpoint(Folder(path if is_folder else path.parent, progress))
    try:
        if is_folder:
            _read_folder(checkpoint)
        else:
            _read_file(checkpoint, path)
    except BeyondLimit as limit:
        checkpoint.stop_at(limit)
    return checkpoint


def _read_file(checkpoint: Checkpoint, path: Path) -> None:
    if not huggingface.is_weights_file(path.name) or dcp_safetensors.is_shard(path.name):
        hint = f"; its folder holds one, so give {path.parent}" if _recognise(checkpoint.folder) else ""
        raise UsageError(f"{path} is not a checkpoint: give a folder, a safetensors file or an index{hint}")
    huggingface.read_file(checkpoint, path.name)


def _read_folder(checkpoint: Checkpoint) -> None:
    if (found := _recognise(checkpoint.folder)) is not None:
        found.read(checkpoint)
    if found in (dcp, orbax, zero) and huggingface.has_model(checkpoint.folder):
        _read_export(checkpoint)


def no_checkpoint(folder: Folder) -> UsageError:
    below = [str(inner.path) for inner in islice(_folders_below(folder), _MOST_FOLDERS) if _recognise_quietly(inner)]
    below = [path for path in below if not any(path.startswith(other + os.sep) for other in below)]
    where = f". There is one further down, in {some(below)}" if below else ""
    return UsageError(
        f"{folder.path} holds no checkpoint: looked for {'; '.join(f.LOOKS_FOR for f in _FORMATS)}{where}"
    )


def _recognise(folder: Folder) -> _Format | None:
    found = next((candidate for candidate in _FORMATS if candidate.recognise(folder)), None)
    # People delete the bulky ZeRO states from a Trainer's folder, and leave `latest` behind.
    if found is zero and not zero.has_steps(folder) and huggingface.recognise(folder):
        return huggingface
    return found


def _recognise_quietly(folder: Folder) -> bool:
    try:
        return _recognise(folder) is not None
    except UsageError:
        return False


def _folders_below(folder: Folder) -> Iterator[Folder]:
    level = [folder]
    for _ in range(_DEPTH):
        parents, level = level, []
        for parent in parents:
            for name in parent.names() if os.access(parent.path, os.R_OK | os.X_OK) else ():
                if parent.is_folder(name) and name != ".git":
                    level.append(Folder(parent.path / name, folder.progress))
                    yield level[-1]


def _read_export(checkpoint: Checkpoint) -> None:
    """Weights for from_pretrained beside the training state, as a Trainer leaves them."""
    export = Checkpoint(checkpoint.folder)
    huggingface.read(export)
    checkpoint.beside += export.tensors
    checkpoint.shadowed += export.shadowed
    checkpoint.records += export.records
    checkpoint.members |= export.members
    checkpoint.findings += export.findings
    checkpoint.warnings += export.warnings
    checkpoint.blind_spots.append("changed values in the Hugging Face weights")
    checkpoint.notes.append("the Hugging Face weights in this folder were audited too; `merge` takes the shards")
