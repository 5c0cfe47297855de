"""Files that `torch.save` wrote, under any name: alone, as Lightning's `.ckpt`, or one for each rank."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rankproof.checkpoints import naming
from rankproof.checkpoints.containers.nesting import find_tensors
from rankproof.checkpoints.containers.signatures import identify
from rankproof.checkpoints.containers.torch_files import open_saved
from rankproof.checkpoints.description import Checkpoint, Format, Tensor
from rankproof.checkpoints.folder import Folder, missing_numbers
from rankproof.checkpoints.formats import torch_shards
from rankproof.checkpoints.formats.torch_shards import LocalPart
from rankproof.checkpoints.naming import FileSeries
from rankproof.checkpoints.results import BeyondLimit, DamageError, Unsupported, finding, stale_files
from rankproof.text import some

_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
_MOST_LOOKED_AT = 200
"""How many of a folder's files are opened to see whether any is torch's. A data set may have millions."""


@dataclass
class SavedState:
    """What one file holds."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[str, list[LocalPart]] = field(default_factory=dict)
    """This rank's parts of tensors that are sharded."""
    exotic: list[str] = field(default_factory=list)
    """The names of tensors that are not plain arrays."""
    step: int | None = None
    is_lightning: bool = False


def read_state(checkpoint: Checkpoint, file: str) -> SavedState:
    """Read one file, and list its entries so that their CRCs will be checked."""
    saved = open_saved(checkpoint, file)
    top, state, without_values = saved.load(), SavedState(), []
    _check_own_name(file, saved.written_as)
    for name, call in find_tensors(top):
        while name in state.tensors or name in state.parts:  # As for the keys "a.b", and "b" within "a".
            name += "'"
        if call.name == "_rebuild_meta_tensor_no_storage":
            without_values.append(name)
        elif view := saved.view(call):
            state.tensors[name] = view.whole(name)
        elif (parts := torch_shards.read_parts(saved, call)) is not None:
            state.parts[name] = parts
        else:
            state.exotic.append(name)
    if without_values:
        summary = f"{file} has no values for {some(without_values)}, which were on the meta device"
        advice = "save again, once the weights have been loaded or gathered"
        checkpoint.findings.append(finding("empty", summary, file=file, tensor=without_values[0], advice=advice))
    if any(record.crc is None for record in saved.records.values()):
        checkpoint.blind_spots.append("changed values (a torch file has no CRCs)")
    if isinstance(top, dict):
        state.step = next((top[key] for key in _STEP_KEYS if type(top.get(key)) is int and top[key] < 1 << 63), None)
        state.is_lightning = "pytorch-lightning_version" in top
    return state


def stored_step(folder: Folder, name: str) -> int | None:
    """The step that a torch file has stored, and None for any other entry. Damage raises its error."""
    with suppress(BeyondLimit, Unsupported):
        if folder.is_file(name) and (naming.promises_torch(name) or _is_torch(folder, name)):
            return read_state(Checkpoint(folder.at("")), name).step
    return None


def _check_own_name(file: str, written_as: str) -> None:
    """Torch keeps in a file the name under which it was written, which shows one rank's file in another's place."""
    written = f"{written_as}.{file.rpartition('.')[2]}"
    if written != file and naming.has_rank(file) and len(naming.find_series([file, written])) == 1:
        raise DamageError(f"was written as {written}, and has been copied or renamed", "misplaced")


def note_exotic(checkpoint: Checkpoint, names: list[str], *, are_merged: bool) -> None:
    if names:
        reason = f"{some(names)}: not plain arrays, or cut in a way that rankproof cannot join"
        checkpoint.unsupported += len(names)
        checkpoint.notes.append(f"{reason}, so only their CRCs were checked")
        if are_merged:
            checkpoint.unmergeable = reason


def read_series(checkpoint: Checkpoint, series: FileSeries, *, is_main: bool) -> None:
    """Read one file, or each rank's. The main series gives the checkpoint's own tensors; any other lies beside them."""
    checkpoint.members.update(series.names)
    before, states = len(checkpoint.findings), {}
    _check_complete(checkpoint, series)
    for done, file in enumerate(series.names):
        checkpoint.folder.progress.update("reading the torch files", done, len(series.files))
        with checkpoint.reading(file):
            states[file] = read_state(checkpoint, file)
    if series.is_by_rank and len(series.files) > 1:
        checkpoint.rank_sets.append(series.names)
        steps = {file: state.step for file, state in states.items() if state.step is not None}
        may_differ = naming.is_loader_state(series.names[0].rpartition("/")[2])
        (checkpoint.warnings if may_differ else checkpoint.findings).extend(stale_files(steps, "step"))
    joined, exotic = _join_parts(checkpoint, states, has_holes=len(checkpoint.findings) > before)
    if len(states) == 1 and naming.has_rank(checkpoint.folder.store.resolve().name):
        joined, exotic = [], [*exotic, *(tensor.name for tensor in joined)]  # The other ranks have other folders.
    note_exotic(checkpoint, exotic, are_merged=is_main)
    first = series.names[0]
    own = [*joined, *(states[first].tensors.values() if first in states else ())]
    others = [_under(file, tensor) for file in states if file != first for tensor in states[file].tensors.values()]
    if not is_main:
        checkpoint.beside += [*(_under(first, tensor) for tensor in own), *others]
        return
    is_lightning = any(state.is_lightning for state in states.values())
    checkpoint.format_name = (
        "Lightning" if is_lightning else "torch.save" + (", by rank" if joined or checkpoint.rank_sets else "")
    )
    if joined or not others:
        checkpoint.tensors += own
        checkpoint.beside += others
        if others:
            checkpoint.notes.append(f"tensors that are not sharded may differ by rank, and are taken from {first}")
    else:
        checkpoint.tensors += [*(_under(first, tensor) for tensor in own), *others]
        checkpoint.unmergeable = f"nothing says how the tensors of {some(series.names, 2)} join; give one file"
        checkpoint.notes.append("each file was audited by itself, since none says how their tensors join")
        if series.declared_count is None:
            checkpoint.blind_spots.append("the loss of the last ranks' files")


def _under(file: str, tensor: Tensor) -> Tensor:
    return replace(tensor, name=f"{file}/{tensor.name}")


def _check_complete(checkpoint: Checkpoint, series: FileSeries) -> None:
    """Report the files that a series lacks. Ranks count from 0, and `1-of-4` from 1."""
    count, numbers = series.declared_count, series.files
    if count:
        first = 1 if 0 not in numbers and (count in numbers or not series.is_by_rank) else 0
        expected = range(first, first + count)
    else:
        expected = range(max(numbers) + 1 if series.is_by_rank else 0)
    lost = [series.name_of(number) for number in missing_numbers(numbers, expected)]
    # Where most are absent, the number may mean something else, or the files may lie on other hosts.
    is_second_host = list(numbers) == list(range(len(numbers), 2 * len(numbers)))
    if count or (len(numbers) > 1 and 2 * len(numbers) >= len(expected) and not is_second_host):
        damage = DamageError(f"is missing from a series of {len(expected):,} files", "missing")
        checkpoint.findings += map(damage.found_in, lost)
    elif lost:
        summary = f"{some(series.names)}: named for ranks, and there is no {some(lost, 2)}"
        checkpoint.warnings.append(finding("missing", summary, file=lost[0]))


def _join_parts(
    checkpoint: Checkpoint, states: dict[str, SavedState], *, has_holes: bool
) -> tuple[list[Tensor], list[str]]:
    """The sharded tensors, and the names of all tensors that cannot be described."""
    by_name: dict[str, list[LocalPart]] = defaultdict(list)
    for state in states.values():
        for name, parts in state.parts.items():
            by_name[name] += parts
    tensors, exotic = [], dict.fromkeys(name for state in states.values() for name in state.exotic)
    for name, parts in by_name.items():
        if name in exotic or not parts or not torch_shards.can_join(parts):
            exotic[name] = None
            continue
        with checkpoint.reading(parts[0].view.record.file, tensor=name):
            tensors.append(torch_shards.join(name, parts, has_holes=has_holes))
    return tensors, list(exotic)


def _is_torch(folder: Folder, name: str) -> bool:
    return not name.startswith(".") and not folder.is_folder(name) and identify(folder, name) == "torch"


def recognise(folder: Folder) -> bool:
    likely_first = sorted(folder.names(), key=lambda name: not naming.promises_torch(name))
    return any(_is_torch(folder, name) for name in likely_first[:_MOST_LOOKED_AT])


def read(checkpoint: Checkpoint) -> None:
    """Read the files that hold the weights. Those that are named as other state are read with the rest."""
    folder = checkpoint.folder
    files = [name for name in folder.names() if _is_torch(folder, name)]
    weights = [name for name in files if not naming.is_only_state(name)]
    every_series = naming.find_series(weights or files)
    if len(every_series) == 1:
        read_series(checkpoint, every_series[0], is_main=True)
    else:
        checkpoint.format_name = "torch.save"
        for series in every_series:
            with suppress(Unsupported):  # It is left to the folder's other files, and listed as not read.
                aside = Checkpoint(folder)
                read_series(aside, series, is_main=False)
                checkpoint.absorb(aside)
                checkpoint.members |= aside.members
        checkpoint.tensors, checkpoint.beside = checkpoint.beside, []
        firsts = [series.names[0] for series in every_series]
        checkpoint.unmergeable = f"it holds several sets of tensors ({some(firsts)}); give the file of one"
    checkpoint.blind_spots.append("a file from another step")


def read_file(checkpoint: Checkpoint, name: str) -> None:
    """Read one file. If it holds parts of sharded tensors, read the other ranks' files too."""
    folder, series = checkpoint.folder, FileSeries.of_one(name)
    (own,) = (other for other in naming.find_series({name, *folder.names()}) if name in other.names)
    with suppress(DamageError):  # It is reported when the file is read in earnest.
        if len(own.files) > 1 and read_state(Checkpoint(folder), name).parts:
            series = own
            checkpoint.notes.append(f"it holds parts of sharded tensors, so {some(own.names)} were read together")
    read_series(checkpoint, series, is_main=True)
    checkpoint.blind_spots.append("a file from another step")


FORMAT = Format(
    looks_for="files that torch.save wrote",
    recognise=recognise,
    read=read,
    is_part=lambda name: "/" not in name and naming.promises_torch(name),
)
