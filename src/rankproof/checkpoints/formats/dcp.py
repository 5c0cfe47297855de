"""PyTorch's distributed checkpoint, with one metadata file or one per rank, and Megatron's torch_dist on top."""

import re
from itertools import groupby
from operator import attrgetter

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.torch_files import open_saved
from rankproof.checkpoints.description import Checkpoint, Format, Shape, Shard, Tensor
from rankproof.checkpoints.folder import Folder, missing_numbers
from rankproof.checkpoints.formats.dcp_files import StoredChunk, read_files
from rankproof.checkpoints.formats.dcp_metadata import (
    ChunkLocation,
    DeclaredChunk,
    DeclaredTensor,
    Metadata,
    read_metadata,
)
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.text import some

_SIGNATURE_BYTES = 100
"""A metadata pickle names its class within these."""
_LONGEST_EMPTY_HEADER = 128
_GLOBAL = ".metadata"
_LOCAL = re.compile(r"__([0-9]{1,9})\.metadata")
_DATA = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
_COMMON, _BACKEND = "common.pt", "metadata.json"


def recognise(folder: Folder) -> bool:
    names = folder.names()
    if any(name.endswith(".distcp") or _LOCAL.fullmatch(name) for name in names):
        return True
    if _GLOBAL not in names:
        return False
    try:  # Other programs use that name too.
        with folder.open(_GLOBAL) as (read, size):
            return b"torch.distributed" in read(0, min(size, _SIGNATURE_BYTES))
    except DamageError:
        return False


def _is_part(name: str) -> bool:
    return name.endswith(".distcp") or name == _GLOBAL or bool(_LOCAL.fullmatch(name))


def rank_of(file: str) -> int | None:
    """The rank that wrote a data file or a rank-local metadata file, by its name."""
    match = _DATA.fullmatch(file) or _LOCAL.fullmatch(file)
    return int(match[1]) if match else None


def read(checkpoint: Checkpoint) -> None:
    """Read the metadata, and hold every data file against it."""
    names = checkpoint.folder.names()
    local = [name for name in names if _LOCAL.fullmatch(name)]
    is_local = bool(local) and _GLOBAL not in names
    checkpoint.format_name = "PyTorch DCP, rank-local" if is_local else "PyTorch DCP"
    checkpoint.members |= set(filter(_is_part, names))
    _read_megatron(checkpoint, names)
    before = len(checkpoint.findings)
    if is_local:
        _check_ranks(checkpoint, names)
    metadatas = []
    for file in local if is_local else [_GLOBAL]:
        with checkpoint.reading(file):
            metadata = read_metadata(checkpoint.folder, file)
            ranks = {rank_of(place.file) for place in metadata.places.values()} - {None, rank_of(file)}
            if is_local and ranks:
                raise DamageError(f"describes the files of rank {ranks.pop()}, not those of its own", "misplaced")
            metadatas.append(metadata)
    complete = len(checkpoint.findings) == before
    used = {place.file for metadata in metadatas for place in metadata.places.values()}
    checkpoint.members |= used
    _read_tensors(checkpoint, metadatas, complete=complete)
    if complete:
        _report_leftovers(checkpoint, [name for name in names if name not in used], is_local)


def _read_megatron(checkpoint: Checkpoint, names: list[str]) -> None:
    """Check the two files that Megatron adds to a DCP checkpoint, if this is one of Megatron's."""
    backend = None
    if _BACKEND in names:
        try:
            backend = values.read_json(checkpoint.folder, _BACKEND)
        except DamageError as damage:
            if _COMMON in names:
                checkpoint.findings.append(damage.found_in(_BACKEND))
        except BeyondLimit as limit:  # Other programs use that name too.
            if _COMMON in names:
                raise BeyondLimit(limit.what, _BACKEND) from None
    if _COMMON not in names and "sharded_backend" not in (backend or {}):
        return
    checkpoint.format_name = "Megatron torch_dist"
    checkpoint.members |= {_COMMON, _BACKEND} & set(names)
    with checkpoint.reading(_BACKEND):
        if _BACKEND not in names:
            raise DamageError("is missing, and Megatron knows its checkpoints by it", "missing")
        if backend is not None and not values.take(backend, "sharded_backend", str).endswith("torch_dist"):
            raise DamageError("does not name torch_dist as the back end of these files")
    with checkpoint.reading(_COMMON):
        if _COMMON in names or not _holds_common_state(checkpoint):
            open_saved(checkpoint, _COMMON)


def _holds_common_state(checkpoint: Checkpoint) -> bool:
    """Whether the common state was saved among the shards instead of in a file of its own."""
    try:
        return any(name.startswith("common_state") for name in read_metadata(checkpoint.folder, _GLOBAL).others)
    except DamageError:
        return False
    except BeyondLimit as limit:
        raise BeyondLimit(limit.what, _GLOBAL) from None


def _check_ranks(checkpoint: Checkpoint, names: list[str]) -> None:
    """Report each rank of a rank-local save whose metadata file is missing."""
    described = {rank for name in names if _LOCAL.fullmatch(name) and (rank := rank_of(name)) is not None}
    last = max(rank_of(name) or 0 for name in names)
    for rank in missing_numbers(described, range(last + 1)):
        damage = DamageError(f"is missing, so nothing says what rank {rank} saved", "missing")
        checkpoint.findings.append(damage.found_in(f"__{rank}.metadata"))
    checkpoint.notes.append(
        "each rank saved by itself: torch's own converter would return one rank's part alone, and `merge` returns all"
    )
    checkpoint.blind_spots.append("the loss of the last ranks if they held only replicas or tensors of their own")


def _match(checkpoint: Checkpoint, metadata: Metadata) -> dict[str, tuple[StoredChunk, ...]]:
    """The stored chunks by name, each paired with its declaration. The metadata's `places` are used up."""
    keys = sorted(metadata.places, key=attrgetter("name"))
    others, matched = set(metadata.others), {}
    for name, own in groupby(keys, attrgetter("name")):
        places = [(key.offsets, metadata.places.pop(key)) for key in own]
        matched[name] = tuple(_match_name(checkpoint, metadata, name, name in others, places))
    metadata.places.clear()
    for name in (*metadata.others, *metadata.tensors):
        if name not in matched:
            _match_name(checkpoint, metadata, name, name in others, [])
    return matched


def _match_name(
    checkpoint: Checkpoint,
    metadata: Metadata,
    name: str,
    is_other: bool,
    places: list[tuple[Shape | None, ChunkLocation]],
) -> list[StoredChunk]:
    """Pair each declared chunk of one name with its storage entry, and report whatever is left over on either side."""
    file, declared, items = metadata.file, metadata.tensors.get(name), []
    chunks: dict[Shape | None, Shape] = {None: ()} if is_other else {}
    for offsets, sizes in declared.chunks if declared else ():
        if 0 in chunks.get(offsets, (0,)):
            chunks[offsets] = sizes
        elif 0 not in sizes:
            box = Shard(offsets, sizes, file).box
            summary = f"{file} declares two chunks of {name} at {list(offsets)}"
            checkpoint.findings.append(finding("duplicate", summary, file=file, tensor=name, box=box))
    stored = set()
    for at, place in places:
        if at in chunks and at not in stored:
            items.append(StoredChunk(name, place, at, chunks[at], declared.dtype if declared else None))
        else:
            items.append(StoredChunk(name, place, at))
            what = name if at is None else f"a chunk of {name} at {list(at)}"
            problem = "stores twice" if at in stored else "stores but does not declare, so that no loader reads it"
            summary = f"{place.file} holds {what}, which {file} {problem}"
            checkpoint.findings.append(finding("duplicate" if at in stored else "gap", summary, file=file, tensor=name))
        stored.add(at)
    for at, sizes in chunks.items():
        if at not in stored and 0 not in sizes:
            box = Shard(at or (), sizes, file).box
            summary = f"{file} declares {name}{box}, but does not say where it is stored"
            checkpoint.findings.append(finding("missing", summary, file=file, tensor=name, box=box))
    return items


def _read_tensors(checkpoint: Checkpoint, metadatas: list[Metadata], *, complete: bool) -> None:
    """Describe the tensors. Unless the metadata is `complete`, gaps are to be expected, and are not reported again."""
    matched = [_match(checkpoint, metadata) for metadata in metadatas]
    contents = read_files(checkpoint, [item for by_name in matched for items in by_name.values() for item in items])
    for number, metadata in enumerate(metadatas):
        for name in list(metadata.tensors):
            # Each is dropped once it is described, so that the two forms are never both in memory.
            sources = [
                (other.file, other.tensors.pop(name), by_name.pop(name, ()))
                for other, by_name in zip(metadatas[number:], matched[number:], strict=True)
                if name in other.tensors
            ]
            checkpoint.tensors.append(_join(checkpoint, name, sources, complete))
    checkpoint.anonymous = not contents.is_safetensors
    _note_limits(checkpoint, {name for metadata in metadatas for name in metadata.others}, sorted(contents.exotic))


def _join(
    checkpoint: Checkpoint,
    name: str,
    sources: list[tuple[str, DeclaredTensor, tuple[StoredChunk, ...]]],
    complete: bool,
) -> Tensor:
    """One tensor, from each metadata file that declares it. A box that several declare is a shard and its replicas."""
    first_file, agreed, _ = sources[0]
    shards: dict[DeclaredChunk, Shard] = {}
    replicas = []
    for file, declared, items in sources:
        if (declared.dtype, declared.shape) != (agreed.dtype, agreed.shape):
            summary = f"{name} is {_kind(declared)} in {file}, but {_kind(agreed)} in {first_file}"
            checkpoint.findings.append(finding("disagreement", summary, file=file, tensor=name))
            continue
        found = {(item.offsets, item.sizes): item.shard or item.unread() for item in items if item.dtype}
        for box in dict.fromkeys(box for box in declared.chunks if 0 not in box.sizes):
            shard = found.get(box) or Shard(*box, file)
            if shards.setdefault(box, shard) is not shard:
                replicas.append((shards[box], shard))
    own = tuple(shards.values())
    return Tensor(name, agreed.dtype, agreed.shape, own, replicas=tuple(replicas), has_holes=not complete)


def _kind(declared: DeclaredTensor) -> str:
    return f"{declared.dtype.name} {list(declared.shape)}"


def _note_limits(checkpoint: Checkpoint, others: set[str], exotic: list[str]) -> None:
    """Say what was not checked in full, and what this payload cannot show without a seal."""
    if others:
        checkpoint.notes.append(f"not tensors, so checked as bytes and never merged: {some(sorted(others), 3)}")
    if exotic:
        checkpoint.unsupported += len(exotic)
        checkpoint.unmergeable = f"{some(exotic)}: not plain arrays (sparse, quantized or a tensor subclass)"
        checkpoint.notes.append(f"{checkpoint.unmergeable}, so only their cover and CRCs were checked")
    if not checkpoint.anonymous:
        checkpoint.blind_spots += ["changed values (this payload has no checksum)", "a file from another step"]
        return
    if any(record.crc is None for record in checkpoint.records):
        checkpoint.blind_spots.append("changed values (the writer turned CRCs off)")
    checkpoint.blind_spots += ["most files from another step", "exchanged files of the same layout"]


def _report_leftovers(checkpoint: Checkpoint, unused: list[str], is_local: bool) -> None:
    """Warn of files that look like a part of a save, and that the metadata does not use."""
    for name in unused:
        if name.endswith(".metadata.tmp"):
            summary = f"{name} is from a save that did not finish, which may have overwritten data files"
            advice = "unless a seal or the optimizer's steps vouch for the data files, prefer an earlier checkpoint"
            checkpoint.warnings.append(finding("unfinished", summary, file=name, advice=advice))
        elif (name.endswith(".distcp") or (_LOCAL.fullmatch(name) and not is_local)) and _has_bytes(checkpoint, name):
            summary = f"{name} is no part of this save, and no loader reads it"
            checkpoint.warnings.append(finding("leftover", summary, file=name))


def _has_bytes(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a file holds any data. A rank with none leaves an empty file, or a bare safetensors header."""
    try:
        return checkpoint.folder.size(name) > _LONGEST_EMPTY_HEADER
    except DamageError:
        return True


FORMAT = Format(
    looks_for=".metadata or *.distcp (PyTorch DCP, Megatron)",
    recognise=recognise,
    read=read,
    is_part=_is_part,
    may_hold_export=True,
)
