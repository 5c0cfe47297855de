"""The known formats, and which of them a path holds. A new format is a module with a `Format`, listed here."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rankproof.checkpoints.description import Checkpoint, Format
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import dcp, dcp_safetensors, huggingface, orbax, zero
from rankproof.checkpoints.results import BeyondLimit
from rankproof.errors import UsageError
from rankproof.text import some

FORMATS = (dcp.FORMAT, orbax.FORMAT, zero.FORMAT, dcp_safetensors.FORMAT, huggingface.FORMAT)
"""In the order in which they are tried. The loosest test comes last: any folder may have a safetensors file in it."""

_SEARCH_DEPTH, _MOST_FOLDERS = 3, 500
"""How far to look for a checkpoint to suggest, below a folder that holds none."""


def recognise(folder: Folder) -> Format | None:
    remnant = None
    for candidate in FORMATS:
        if candidate.recognise(folder):
            if not candidate.is_remnant(folder):
                return candidate
            remnant = remnant or candidate
    return remnant


def describe(checkpoint: Checkpoint, path: Path) -> None:
    """Fill in the description of what lies at `path`, which is the checkpoint's folder or one file in it."""
    try:
        if path == checkpoint.folder.path:
            _read_folder(checkpoint)
        else:
            _read_file(checkpoint, path)
    except BeyondLimit as limit:
        checkpoint.stop_at(limit)


def no_checkpoint(folder: Folder) -> UsageError:
    """The error for a folder that holds no checkpoint, which points to any that lie further down."""
    below = [str(inner.path) for inner in islice(_folders_below(folder), _MOST_FOLDERS) if _holds_checkpoint(inner)]
    below = [path for path in below if not any(path.startswith(other + os.sep) for other in below)]
    where = f". There is one further down, in {some(below)}" if below else ""
    looked_for = "; ".join(known.looks_for for known in FORMATS)
    return UsageError(f"{folder.path} holds no checkpoint: looked for {looked_for}{where}")


def _read_file(checkpoint: Checkpoint, path: Path) -> None:
    if not huggingface.is_weights_file(path.name) or dcp_safetensors.is_shard(path.name):
        hint = f"; its folder holds one, so give {path.parent}" if recognise(checkpoint.folder) else ""
        raise UsageError(f"{path} is not a checkpoint: give a folder, a safetensors file or an index{hint}")
    checkpoint.format = huggingface.FORMAT
    huggingface.read_file(checkpoint, path.name)


def _read_folder(checkpoint: Checkpoint) -> None:
    checkpoint.format = recognise(checkpoint.folder)
    if checkpoint.format is None:
        return
    checkpoint.format.read(checkpoint)
    if checkpoint.format.may_hold_export and huggingface.has_model(checkpoint.folder):
        _read_export(checkpoint)


def _read_export(checkpoint: Checkpoint) -> None:
    """Add the weights for from_pretrained that a Trainer leaves beside the training state."""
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


def _holds_checkpoint(folder: Folder) -> bool:
    try:
        return recognise(folder) is not None
    except UsageError:
        return False


def _folders_below(folder: Folder) -> Iterator[Folder]:
    """The readable subfolders, nearest first."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        parents, level = level, []
        for parent in parents:
            if not os.access(parent.path, os.R_OK | os.X_OK):
                continue
            for name in parent.names():
                if parent.is_folder(name) and name != ".git":
                    level.append(Folder(parent.path / name, folder.progress))
                    yield level[-1]
