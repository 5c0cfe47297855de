"""The pickle in which PyTorch DCP declares its tensors, their chunks, and where each chunk was stored."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import pickles, values
from rankproof.checkpoints.containers.pickles import PickledCall
from rankproof.checkpoints.containers.torch_files import torch_dtype
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.results import DamageError
from rankproof.errors import UsageError

_T = TypeVar("_T")
_WORDS = (
    "torch.distributed.checkpoint.metadata torch.distributed.checkpoint.filesystem torch.serialization torch pathlib "
    "torch.distributed.checkpoint.planner PosixPath StorageMeta TensorProperties MetadataIndex _StorageInfo "
    "_get_layout _MEM_FORMAT_ENCODING SavePlan WriteItem WriteItemType TensorWriteData"
).split()
"""The modules and classes that such a pickle names, by which a changed letter in one is noticed."""
_GROWTH = 6
"""Bytes of memory that the whole audit takes for each byte of the pickle, which has 132 for a chunk."""


class DeclaredChunk(NamedTuple):
    offsets: Shape
    sizes: Shape


@dataclass(frozen=True, slots=True)
class DeclaredTensor:
    """A tensor as the metadata declares it, with the offsets and sizes of each chunk."""

    dtype: DType
    shape: Shape
    chunks: tuple[DeclaredChunk, ...]


@dataclass(frozen=True, slots=True)
class ChunkLocation:
    """The bytes of a data file that hold one chunk."""

    file: str
    start: int
    length: int
    zstd: bool


@dataclass(frozen=True, slots=True, eq=False)
class ChunkKey:
    """A name and a chunk's offsets; None for state that is not a tensor. Equal ones stay apart, to be reported."""

    name: str
    offsets: Shape | None


@dataclass(frozen=True)
class Metadata:
    """The content of one metadata file. `others` names the state that is not a tensor."""

    file: str
    tensors: dict[str, DeclaredTensor]
    others: tuple[str, ...]
    places: dict[ChunkKey, ChunkLocation]


def read_metadata(folder: Folder, file: str) -> Metadata:
    parts = _PartReader()
    with folder.open_metadata(file, limits.DCP_METADATA_BYTES) as (read, size):
        limits.check_memory(_GROWTH * size, file)
        pickle = pickles.read_pickle(read, size, condensers=parts.condensers(), progress=folder.progress)
    top = _fields(pickle.value, "Metadata")
    values.check_spelling(sorted({word for name in pickle.names for word in (name.module, name.name)}), _WORDS)
    values.check_spelling(top, ("planner_data", "storage_meta"))
    entries = values.named(top.get("state_dict_metadata"), "state_dict_metadata")
    _check_paths(top.pop("planner_data", None), entries)
    tensors, others = {}, []
    for name, entry in entries.items():
        if isinstance(entry, PickledCall) and entry.name == "BytesStorageMetadata":
            others.append(name)
            continue
        try:
            tensors[name] = parts.tensor(entry)
        except DamageError as damage:
            raise DamageError(f"{damage.what} for {name}") from None
    entries.clear()
    places = {parts.key(index): parts.place(info) for index, info in values.take(top, "storage_data", dict).items()}
    return Metadata(file, tensors, tuple(others), places)


class _PartReader:
    """Reads the objects that there is one of for each chunk, and keeps one copy of whatever they repeat.

    Each method takes a pickled object, or what it has made of one already.
    """

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._files: dict[str, str] = {}

    def condensers(self) -> pickles.Condensers:
        """Have the objects read as soon as they are unpickled, when each takes a tenth of the memory."""
        readers: dict[str, Callable[[object], object]] = {
            "TensorStorageMetadata": self.tensor,
            "ChunkStorageMetadata": self._chunk,
            "MetadataIndex": self.key,
            "_StorageInfo": self.place,
        }
        return {name: partial(_unless_damaged, read) for name, read in readers.items()}

    def tensor(self, entry: object) -> DeclaredTensor:
        if isinstance(entry, DeclaredTensor):
            return entry
        fields = _fields(entry, "TensorStorageMetadata")
        dtype = _read_dtype(values.take(fields, "properties", PickledCall).state)
        shape = values.shape(fields.get("size"))
        chunks = tuple(map(self._chunk, values.take(fields, "chunks", list)))
        if any(0 not in sizes and not len(offsets) == len(sizes) == len(shape) for offsets, sizes in chunks):
            raise DamageError("has a chunk with another number of dimensions than its tensor")
        return self._once(DeclaredTensor(dtype, shape, chunks))

    def _chunk(self, chunk: object) -> DeclaredChunk:
        if isinstance(chunk, DeclaredChunk):
            return chunk
        fields = _fields(chunk, "ChunkStorageMetadata")
        offsets, sizes = values.point(fields.get("offsets"), "chunk offset"), values.shape(fields.get("sizes"))
        return self._once(DeclaredChunk(self._once(offsets), self._once(sizes)))

    def key(self, index: object) -> ChunkKey:
        if isinstance(index, ChunkKey):
            return index
        fields = _fields(index, "MetadataIndex")
        offset = fields.get("offset")
        offsets = None if offset is None else self._once(values.point(offset, "chunk offset"))
        return ChunkKey(values.take(fields, "fqn", str), offsets)

    def place(self, info: object) -> ChunkLocation:
        if isinstance(info, ChunkLocation):
            return info
        fields = _fields(info)
        path = values.take(fields, "relative_path", str)
        if path not in self._files:
            self._files[path] = check_name(path)
        transforms = values.sequence(fields.get("transform_descriptors") or (), "transform_descriptors")
        names = [values.expect(transform, str, "transform_descriptors") for transform in transforms]
        if names and (len(names) > 1 or not names[0].startswith("stream.zstd/1")):
            how = ", ".join(names)[:200]
            raise UsageError(f"{path} was written through {how}; rankproof can undo only stream.zstd/1")
        start, length = values.whole(fields.get("offset"), "offset"), values.whole(fields.get("length"), "length")
        return ChunkLocation(self._files[path], start, self._once(length), bool(names))

    def _once(self, value: _T) -> _T:
        known: _T = self._known.setdefault(value, value)
        return known


def _unless_damaged(read: Callable[[object], object], call: PickledCall) -> object:
    """What cannot be read stays as it is, and raises again later, when its name is known and the pickle is whole."""
    try:
        return read(call)
    except (DamageError, UsageError):
        return call


def _fields(value: object, name: str = "") -> dict[str, Any]:
    """The fields of a pickled object. Without a `name` any class will do, since storage writers bring their own."""
    if not isinstance(value, PickledCall) or not isinstance(value.state, dict) or name not in ("", value.name):
        raise DamageError(f"has no valid {name or 'storage entry'}")
    return value.state


def _read_dtype(properties: object) -> DType:
    dtype = properties.get("dtype") if isinstance(properties, dict) else None
    if isinstance(properties, tuple) and properties:
        dtype = properties[0]
        layouts = [part.args[0] for part in properties[1:2] if isinstance(part, PickledCall) and part.args]
        values.check_spelling(layouts, ("torch.strided",))
    return torch_dtype(dtype)


def _check_paths(paths: object, names: Container[str]) -> None:
    """Check that each name is its path joined with dots, since the converter nests the state by these paths."""
    for name, path in paths.items() if isinstance(paths, dict) else ():
        if name in names and type(path) is tuple and all(type(part) is str for part in path) and ".".join(path) != name:
            raise DamageError(f"files {name} under another name, {'.'.join(path)[:200]}")
