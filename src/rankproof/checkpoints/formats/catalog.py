"""The known formats, and which of them a path holds. A new format is a module with a `Format`, listed here."""

import os
from collections.abc import Iterator
from itertools import islice

from rankproof.checkpoints.containers.signatures import identify
from rankproof.checkpoints.description import Checkpoint, Format
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import dcp, dcp_safetensors, gguf, huggingface, orbax, torch_save, zero
from rankproof.checkpoints.results import BeyondLimit, NoCheckpoint
from rankproof.errors import UsageError
from rankproof.text import some

_OF_FOLDERS = (dcp.FORMAT, orbax.FORMAT, zero.FORMAT, dcp_safetensors.FORMAT)
FORMATS = (*_OF_FOLDERS, huggingface.FORMAT, gguf.FORMAT, torch_save.FORMAT)
"""In the order in which they are tried. The loosest tests come last: any folder may have a torch file in it."""

_SEARCH_DEPTH, _MOST_FOLDERS = 3, 500
"""How far to look for a checkpoint to suggest, below a folder that holds none."""


def recognise(folder: Folder) -> Format | None:
    remnant = None
    for candidate in FORMATS:
        if remnant and candidate is torch_save.FORMAT:
            break  # A trainer's small state files do not stand in for the shards that are gone.
        if candidate.recognise(folder):
            if not candidate.is_remnant(folder):
                return candidate
            remnant = remnant or candidate
    return remnant


def describe(checkpoint: Checkpoint, file: str) -> None:
    """Fill in the description of one file of the checkpoint's folder, or without a name, of the folder."""
    try:
        if not file:
            _read_folder(checkpoint)
        else:
            _read_file(checkpoint, file)
    except BeyondLimit as limit:
        checkpoint.stop_at(limit)


def word_absence(folder: Folder) -> str:
    """The message for a folder that holds no checkpoint."""
    looked_for = "; ".join(known.looks_for for known in FORMATS)
    return f"{folder.location} holds no checkpoint{word_further_down(folder) or f': looked for {looked_for}'}"


def word_further_down(folder: Folder) -> str:
    """The end of a message that points to the checkpoints below a folder. Empty if there are none."""
    below = [str(inner.location) for inner in folders_below(folder) if holds_checkpoint(inner)]
    below = [path for path in below if not any(path.startswith(other + os.sep) for other in below)]
    return f" of its own. Give one that lies further down, in {some(below)}" if below else ""


def folders_below(folder: Folder) -> Iterator[Folder]:
    """The nearest readable subfolders, a few levels deep."""
    return islice(_walk_down(folder), _MOST_FOLDERS)


def _read_file(checkpoint: Checkpoint, file: str) -> None:
    folder = checkpoint.folder
    path, owner = folder.location / file, next((known for known in _OF_FOLDERS if known.recognise(folder)), None)
    # One rank's file of these means nothing without the others.
    is_piece = owner is not None and (dcp_safetensors.is_shard(file) if owner.loads_every_part else owner.is_part(file))
    container = None if is_piece else identify(folder, file)
    if container == "safetensors" or (huggingface.is_weights_file(file) and not is_piece):
        checkpoint.format = huggingface.FORMAT
        huggingface.read_file(checkpoint, file)
    elif container == "gguf":
        checkpoint.format = gguf.FORMAT
        gguf.read_file(checkpoint, file)
    elif container == "torch":
        checkpoint.format = torch_save.FORMAT
        torch_save.read_file(checkpoint, file)
    else:
        hint = f"; its folder holds one, so give {path.parent}" if recognise(folder) else ""
        forms = "a folder, an index, or a file of safetensors, torch.save or GGUF"
        raise NoCheckpoint(f"{path} is not a checkpoint: give {forms}{hint}")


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
    export.beside, export.blind_spots = export.tensors, ["changed values in the Hugging Face weights"]
    checkpoint.absorb(export)
    checkpoint.members |= export.members
    checkpoint.other_sets, checkpoint.model = export.other_sets, export.model
    checkpoint.notes.append("the Hugging Face weights in this folder were audited too; `merge` takes the shards")


def holds_checkpoint(folder: Folder) -> bool:
    try:
        return recognise(folder) is not None
    except UsageError:
        return False


def holds_tensors(folder: Folder, name: str) -> bool:
    """Whether an entry is a file of tensors, or a folder with a checkpoint in it or just below."""
    if not folder.is_folder(name):
        return identify(folder, name) in ("torch", "safetensors", "gguf")
    inner = folder.at(name)
    if holds_checkpoint(inner):
        return True
    return any(holds_checkpoint(inner.at(part)) for part in inner.names() if inner.is_folder(part))


def _walk_down(folder: Folder) -> Iterator[Folder]:
    """The readable subfolders, nearest first."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH):
        parents, level = level, []
        for parent in parents:
            try:
                names = parent.names()
            except UsageError:
                continue
            for name in names:
                if parent.is_folder(name) and name != ".git":
                    level.append(parent.at(name))
                    yield level[-1]
