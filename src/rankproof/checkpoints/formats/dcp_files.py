"""The data files of PyTorch DCP, each held against what the metadata says is in it."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import prod

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import zips, zstd
from rankproof.checkpoints.containers.safetensors import read_header
from rankproof.checkpoints.containers.torch_files import read_saved
from rankproof.checkpoints.description import Checkpoint, Record, Shape, Shard, Wrapping
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder, ReadAt
from rankproof.checkpoints.formats.dcp_metadata import ChunkLocation
from rankproof.checkpoints.results import DamageError, finding
from rankproof.model.audit import ShardFinding

_SHORTEST_ZIP = 200
"""The framing of a torch zip alone takes more."""
_MOST_PER_FILE = 3
"""The findings reported for one file. Any more mostly follow from the first."""
_MOST_GUESSES = 16
"""For how many damaged files a rightful owner is looked for, and how many are tried for each."""


@dataclass(slots=True, eq=False)
class StoredChunk:
    """One stored chunk. Without a dtype it is not a tensor, or not one that the metadata declares."""

    name: str
    place: ChunkLocation
    offsets: Shape | None = None
    sizes: Shape = ()
    dtype: DType | None = None
    shard: Shard | None = None
    """Set by `read_files`, if the chunk's values are where they should be."""

    def unread(self) -> Shard:
        """This chunk as a shard whose values cannot be read."""
        return Shard(self.offsets or (), self.sizes, self.place.file)

    def blame(self, damage: DamageError, file: str) -> ShardFinding:
        return damage.found_in(file, tensor=self.name, box=self.unread().box)


@dataclass
class Contents:
    """What has been read from one data file, or from all. `exotic` names tensors that are not plain arrays."""

    shards: dict[StoredChunk, Shard] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    findings: list[ShardFinding] = field(default_factory=list)
    exotic: set[str] = field(default_factory=set)
    is_safetensors: bool = False


def read_files(checkpoint: Checkpoint, items: list[StoredChunk]) -> Contents:
    """Read the chunks' headers in every data file, and add the findings and records to the checkpoint."""
    by_file: dict[str, list[StoredChunk]] = defaultdict(list)
    for item in items:
        by_file[item.place.file].append(item)
    for held in by_file.values():
        held.sort(key=lambda item: (item.place.start, item.place.length))
    everything, done, guessed = Contents(), 0, 0
    for file in sorted(by_file):
        contents = Contents()
        with checkpoint.reading(file):
            contents = _read_file(checkpoint.folder, file, by_file[file], (done, len(items)))
            if contents.findings:
                guessed += 1
            if contents.findings and guessed <= _MOST_GUESSES and (owner := _owner(checkpoint.folder, file, by_file)):
                summary = f"{file} does not hold its own chunks: it is laid out as the metadata says {owner} is"
                contents = Contents(findings=[finding("misplaced", summary, file=file)])
        checkpoint.findings += contents.findings
        checkpoint.records += contents.records
        for item, shard in contents.shards.items():
            item.shard = shard
        everything.exotic |= contents.exotic
        everything.is_safetensors |= contents.is_safetensors
        done += len(by_file[file])
    return everything


def _owner(folder: Folder, file: str, by_file: dict[str, list[StoredChunk]]) -> str | None:
    """Another file whose description fits this one's bytes, which shows that the two were mixed up."""
    size, safetensors = folder.size(file), any(not item.place.start for item in by_file[file][1:])
    others = [name for name, items in by_file.items() if name != file and (safetensors or _end(items) == size)]
    return next((name for name in others[:_MOST_GUESSES] if not _read_file(folder, file, by_file[name]).findings), None)


def _end(items: list[StoredChunk]) -> int:
    return max((item.place.start + item.place.length for item in items), default=0)


def _read_file(
    folder: Folder, file: str, items: list[StoredChunk], progress: tuple[int, int] | None = None
) -> Contents:
    """Hold one file against the chunks that should be in it. `progress` is the chunks done, and their total."""
    contents = Contents()
    tensors = [item for item in items if item.offsets is not None]
    with folder.open(file) as (read, size):
        if not size and _end(items):
            raise DamageError("is empty", "truncated")
        # The safetensors payload follows the other state, and the metadata gives all its tensors that one offset.
        others = [item for item in items if item.offsets is None]
        start = _end(others)
        declared = sum(1 for item in tensors if item.place.start == start and _is_bare(item))
        plain = size > start + 10 and not any(item.place.zstd and item.place.start == start for item in tensors)
        if 2 * declared > len(tensors) or (plain and read(start + 8, 2) == b'{"'):
            contents.is_safetensors, items, size = True, others, min(start, size)
            try:
                _read_safetensors(folder, file, start, tensors, contents)
            except DamageError as damage:
                contents.findings.append(damage.found_in(file))
        contents.findings += _check_tiling(file, items, size)
        if contents.findings and _end(items) != size:
            return contents
        for done, item in enumerate(items):
            try:
                _read_item(read, file, item, contents)
            except DamageError as damage:
                contents.findings.append(item.blame(damage, file))
            if len(contents.findings) >= _MOST_PER_FILE:
                break
            if progress:
                folder.progress.update("reading the chunks' headers", progress[0] + done, progress[1])
    return contents


def _is_bare(item: StoredChunk) -> bool:
    """Whether a chunk's stored length is just that of its values, with no zip around them."""
    bare = item.dtype is not None and item.place.length == prod(item.sizes) * item.dtype.size
    return bare and not item.place.zstd


def _check_tiling(file: str, items: list[StoredChunk], size: int) -> list[ShardFinding]:
    """Findings for bytes of a file that no chunk claims, or two do, and for a file that ends too soon."""
    found, reached = [], 0
    for item in items:
        start = item.place.start
        if start + item.place.length > size:
            damage = DamageError(f"has {size:,} bytes, but the metadata needs {_end(items):,}", "truncated")
            return [item.blame(damage, file)]
        if start > reached:
            found.append(
                DamageError(f"has bytes {reached:,}..{start - 1:,}, which no chunk claims", "gap").found_in(file)
            )
        elif start < reached:
            found.append(
                item.blame(DamageError(f"has its bytes from {start:,} claimed by two chunks", "overlap"), file)
            )
        reached = max(reached, start + item.place.length)
    if reached < size:
        damage = DamageError(f"has {size:,} bytes, but the metadata accounts for only {reached:,}", "extra-bytes")
        found.append(damage.found_in(file, "it is from another save or rank, or the metadata has lost entries"))
    return found[:_MOST_PER_FILE]


def _read_item(read: ReadAt, file: str, item: StoredChunk, contents: Contents) -> None:
    """Read a chunk that `torch.save` wrote, and compare its dtype and shape with the metadata's."""
    start, length, wrapping = item.place.start, item.place.length, None
    if item.place.zstd:
        limit = limits.UNPACKED_EXTRA_BYTES + (2 * prod(item.sizes) * item.dtype.size if item.dtype else 0)
        read, length = zstd.open_unpacked(read, start, length, limit)
        start, wrapping = 0, Wrapping(start, item.place.length, length, zstd=True)
    if item.offsets is None and not _looks_like_zip(read, start, length):
        return  # A planner may store bytes of its own.
    saved = read_saved(read, file, start, length, item.name, wrapping)
    contents.records += saved.records.values()
    if item.dtype is None or item.offsets is None:
        return
    view = saved.view(saved.load())
    if view is None:
        contents.exotic.add(item.name)
    elif view.count or prod(item.sizes):
        _compare(item, view.dtype, view.shape)
        contents.shards[item] = Shard(item.offsets, item.sizes, file, view.record, view.first, view.strides)


def _looks_like_zip(read: ReadAt, start: int, length: int) -> bool:
    """Whether some bytes are a torch zip, even one that is damaged at one end."""
    if length < _SHORTEST_ZIP:
        return False
    head = read(start, 64)
    return head.startswith(zips.MAGIC) or not any(head) or read(start + length - 22, 4) == zips.END_MAGIC


def _compare(item: StoredChunk, dtype: DType, sizes: Shape) -> None:
    if item.dtype is not None and (dtype, sizes) != (item.dtype, item.sizes):
        raise DamageError(
            f"holds {dtype.name} {list(sizes)} where the metadata says {item.dtype.name} {list(item.sizes)}"
        )


def _read_safetensors(folder: Folder, file: str, start: int, items: list[StoredChunk], contents: Contents) -> None:
    """Hold the safetensors payload at `start` against the chunks that the metadata places there."""
    header = read_header(folder, file, start)
    contents.findings += header.findings
    if header.findings:
        return
    offsets = header.saved_offsets()
    for name in sorted(header.tensors.keys() - {item.name for item in items}):
        summary = f"{file} holds a chunk of {name} that the metadata does not place there"
        box = header.tensors[name].at(offsets[name]).box
        contents.findings.append(finding("gap", summary, file=file, tensor=name, box=box))
    for item in items:
        try:
            if (stored := header.tensors.get(item.name)) is None:
                raise DamageError("lacks this chunk, which the metadata places there", "missing")
            if offsets[item.name] != item.offsets:
                raise DamageError(f"holds {stored.at(offsets[item.name]).box} in place of this chunk", "misplaced")
            _compare(item, stored.dtype, stored.shape)
            if item.dtype and (item.place.start, item.place.length) != (start, stored.record.length):
                raise DamageError("holds this chunk at another offset or length than the metadata says")
            contents.shards[item] = stored.at(offsets[item.name])
        except DamageError as damage:
            contents.findings.append(item.blame(damage, file))
    del contents.findings[_MOST_PER_FILE:]
