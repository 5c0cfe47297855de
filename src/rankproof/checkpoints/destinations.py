"""Where `merge`, `seal` and `export` may write: never over a file of the model that they read, under any of its names.

The model is more than the files that are audited. It has a configuration, a tokenizer and perhaps a seal, and a single
shard has siblings. No list of such names could be complete, so the rule runs the other way: of the files in the
model's folder, only one that could be an earlier output of `merge` may be replaced.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rankproof.checkpoints import sealing
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import catalog, huggingface
from rankproof.errors import UsageError
from rankproof.files import Draft, cannot_write, check_writable, is_same_file
from rankproof.progress import Progress
from rankproof.text import some


def check_merge_output(path: Path, out: Path) -> None:
    """Refuse, before anything is audited, an output that cannot be written or would replace a file of the model."""
    if os.path.exists(out) and not os.path.isfile(out) and not os.path.isdir(out):
        raise UsageError(f"cannot write {out}: it is not a plain file")
    _check_writable(out)
    if os.path.exists(out):
        _refuse_if_among(out, files_of_model(path))
        _refuse_if_in_another(out)


def check_seal_output(folder: Path, manifest: Path) -> None:
    """Refuse, before anything is audited, a seal that cannot be written or is another name for a file of the model."""
    if os.path.exists(manifest):
        _refuse_if_among(manifest, (file for file in files_of_model(folder) if file.name != manifest.name))
    if not os.path.islink(manifest):  # A link is replaced, and never written through.
        _check_writable(manifest)


def check_not_a_member(checkpoint: Checkpoint, out: Path) -> None:
    """Refuse an output that the metadata names, which may be under any name and in a linked folder."""
    if os.path.exists(out):
        _refuse_if_among(out, (checkpoint.folder.path / name for name in checkpoint.members))


def check_not_added(checkpoint: Checkpoint, out: Path, *, is_sealed: bool) -> None:
    """Refuse a merged file that would become a part of the checkpoint, where that would harm it."""
    final = Path(os.path.realpath(out))
    if not is_same_file(final.parent, checkpoint.folder.path):
        return
    if final.name == sealing.NAME:
        raise UsageError(f"cannot write {out}: that is the name of the checkpoint's seal")
    is_one_shard = len(checkpoint.members) == 1 and all(map(huggingface.is_numbered, checkpoint.members))
    if is_one_shard and huggingface.is_default_name(final.name):
        raise UsageError(f"cannot write {out}: loaders would take it for the whole model; choose another folder")
    is_part = checkpoint.is_part(final.name)
    if is_part and checkpoint.format is not None and checkpoint.format.loads_every_part:
        raise UsageError(f"cannot write {out}: the loader would read it as one more shard; choose another folder")
    if is_sealed and (is_part or huggingface.is_default_name(final.name)):
        raise UsageError(f"cannot write {out}: added weights would break the folder's seal; choose another folder")


def check_export_output(out: Path) -> None:
    """Refuse, before anything is audited, a folder that holds anything, or that cannot be put in place by a rename.

    Loaders mix the files of an earlier save with the new ones, and deleting them is not ours to decide.
    """
    final = Path(os.path.realpath(out))
    try:
        entries = os.listdir(final)
    except FileNotFoundError:
        entries = []
    except NotADirectoryError:
        raise UsageError(f"cannot write {out}: a file is in the way, and export writes a folder") from None
    except OSError as error:
        raise cannot_write(out, error) from error
    if entries:
        raise UsageError(f"cannot write {out}: it holds {some(sorted(entries), 2)}; give a new or an empty folder")
    if os.path.ismount(final) or is_same_file(final, Path(os.curdir)):
        reason = "a mount point or the current folder cannot be replaced at once"
        raise UsageError(f"cannot write {out}: {reason}; give a new folder inside it")
    if not os.path.isdir(final.parent):
        raise UsageError(f"cannot write {out}: there is no folder {out.parent}")
    Draft(out).close()


def check_folder_not_added(checkpoint: Checkpoint, out: Path, *, is_sealed: bool) -> None:
    """Refuse an exported folder inside the checkpoint, where that would harm it."""
    location, final = checkpoint.folder.store.resolve(), Path(os.path.realpath(out))
    if not isinstance(location, Path) or not final.is_relative_to(location):
        return
    name = str(final.relative_to(location))
    if is_sealed:
        raise UsageError(f"cannot write {out}: added files would break the seal of {location}; choose another place")
    if checkpoint.is_part(name) or checkpoint.is_part(f"{name}/model.safetensors"):
        raise UsageError(f"cannot write {out}: it would be taken for a part of the checkpoint; choose another place")


def files_of_model(path: Path) -> Iterator[Path]:
    """The files that belong to the model at `path`, found without reading any of its tensors."""
    if not os.path.isdir(path):
        yield path
        # A link to one shard has siblings at both of its ends.
        for parent in (path.parent, Path(os.path.realpath(path)).parent):
            yield from _files_in(Folder(parent, Progress()))
        return
    folder = Folder(path, Progress())
    if (known := catalog.recognise(folder)) is None:
        return
    yield from (path / name for name in folder.names() if known.is_part(name))
    roots = [folder]
    above = Folder(Path(os.path.realpath(path)).parent, Progress())
    with suppress(UsageError):  # The folder above need not be readable.
        if known.may_be_nested and known.recognise(above):
            roots.append(above)
    for root in roots:
        yield from _files_in(root)
        yield from _files_below(root)


def _files_in(folder: Folder) -> Iterator[Path]:
    """The model's files among those directly in a folder, and those that its indexes name."""
    if not os.access(folder.path, os.R_OK):
        return
    yield from (folder.path / name for name in huggingface.indexed_files(folder))
    for name in folder.names():
        if huggingface.is_default_name(name) or not _may_be_earlier_output(folder.path / name):
            yield folder.path / name


def _files_below(folder: Folder) -> Iterator[Path]:
    """The model's files in a folder's subfolders."""
    for subfolder in filter(folder.is_folder, folder.names()):
        for parent, _, names in os.walk(folder.path / subfolder):
            yield from (file for name in names if not _may_be_earlier_output(file := Path(parent, name)))


def _may_be_earlier_output(file: Path) -> bool:
    """Whether a file is one safetensors file that stands alone, or an empty one such as `mktemp` makes."""
    if huggingface.is_numbered(file.name) or not os.path.isfile(file):
        return False
    if file.suffix == ".safetensors":
        return True
    if file.suffix == ".distcp":
        return False  # These may be safetensors inside, or empty.
    try:
        with file.open("rb") as stream:
            start = stream.read(10)
    except OSError:
        return False
    # The header's length takes eight bytes, of which the upper four are zero.
    return not start or start[4:] == b'\0\0\0\0{"'


def _refuse_if_in_another(out: Path) -> None:
    """Refuse to replace a shard or the metadata of whatever checkpoint the output's own folder holds."""
    final = Path(os.path.realpath(out))
    if _may_be_earlier_output(final) or not os.access(final.parent, os.R_OK):
        return
    known = catalog.recognise(Folder(final.parent, Progress()))
    if huggingface.is_numbered(final.name) or (known is not None and known.is_part(final.name)):
        raise UsageError(f"cannot write {out}: it is a file of the checkpoint in {final.parent}")


def _refuse_if_among(out: Path, files: Iterable[Path]) -> None:
    for file in files:
        if is_same_file(out, file):
            alias = "" if os.path.abspath(file) == os.path.abspath(out) else f" ({file})"
            raise UsageError(f"cannot write {out}: it is a file of the checkpoint itself, or of its folder{alias}")


def _check_writable(out: Path) -> None:
    try:
        check_writable(out)
    except OSError as error:  # Such as a name that is too long, or a folder that may not be entered.
        raise UsageError(f"cannot write {out}: {error.strerror}") from error
