"""The pickle in which PyTorch DCP declares its tensors, their chunks, and where each chunk was stored."""

from dataclasses import dataclass
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import pickles, values
from rankproof.checkpoints.containers.pickles import PickledCall
from rankproof.checkpoints.containers.torch_files import torch_dtype
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.results import DamageError
from rankproof.errors import UsageError

Key = tuple[str, Shape | None]
"""A name and a chunk's offsets; None for state that is not a tensor."""

_WORDS = (
    "torch.distributed.checkpoint.metadata torch.distributed.checkpoint.filesystem torch.serialization torch pathlib "
    "torch.distributed.checkpoint.planner PosixPath StorageMeta TensorProperties MetadataIndex _StorageInfo "
    "_get_layout _MEM_FORMAT_ENCODING SavePlan WriteItem WriteItemType TensorWriteData"
).split()
"""The modules and classes that such a pickle names, by which a changed letter in one is noticed."""
_GROWTH = 24
"""Bytes of memory at the peak for each byte of the pickle, as measured on one of 200,000 chunks."""


@dataclass(frozen=True, slots=True)
class DeclaredTensor:
    """A tensor as the metadata declares it, with the offsets and sizes of each chunk."""

    dtype: DType
    shape: Shape
    chunks: tuple[tuple[Shape, Shape], ...]


@dataclass(frozen=True, slots=True)
class ChunkLocation:
    """The bytes of a data file that hold one chunk."""

    file: str
    start: int
    length: int
    zstd: bool


@dataclass(frozen=True)
class Metadata:
    """The content of one metadata file. `others` names the state that is not a tensor."""

    file: str
    tensors: dict[str, DeclaredTensor]
    others: tuple[str, ...]
    places: tuple[tuple[Key, ChunkLocation], ...]


def read_metadata(folder: Folder, file: str) -> Metadata:
    pickle = pickles.load(folder.read(file, limits.DCP_METADATA_BYTES, growth=_GROWTH), folder.progress)
    top = _fields(pickle.value, "Metadata")
    values.check_spelling(sorted({word for name in pickle.names for word in (name.module, name.name)}), _WORDS)
    values.check_spelling(top, ("planner_data", "storage_meta"))
    tensors, others = {}, []
    for name, entry in values.named(top.get("state_dict_metadata"), "state_dict_metadata").items():
        if isinstance(entry, PickledCall) and entry.name == "BytesStorageMetadata":
            others.append(name)
            continue
        try:
            tensors[name] = _declared(_fields(entry, "TensorStorageMetadata"))
        except DamageError as damage:
            raise DamageError(f"{damage.what} for {name}") from None
    _check_paths(top.get("planner_data"), {*tensors, *others})
    files: dict[str, str] = {}
    places = tuple((_key(index), _place(info, files)) for index, info in values.take(top, "storage_data", dict).items())
    return Metadata(file, tensors, tuple(others), places)


def _fields(value: object, name: str = "") -> dict[str, Any]:
    """The fields of a pickled object. Without a `name` any class will do, since storage writers bring their own."""
    if not isinstance(value, PickledCall) or not isinstance(value.state, dict) or name not in ("", value.name):
        raise DamageError(f"has no valid {name or 'storage entry'}")
    return value.state


def _declared(entry: dict[str, Any]) -> DeclaredTensor:
    properties = values.take(entry, "properties", PickledCall).state
    dtype = properties.get("dtype") if isinstance(properties, dict) else None
    if isinstance(properties, tuple) and properties:
        dtype = properties[0]
        layouts = [part.args[0] for part in properties[1:2] if isinstance(part, PickledCall) and part.args]
        values.check_spelling(layouts, ("torch.strided",))
    shape = values.shape(entry.get("size"))
    chunks = []
    for chunk in values.take(entry, "chunks", list):
        fields = _fields(chunk, "ChunkStorageMetadata")
        offsets, sizes = values.point(fields.get("offsets"), "chunk offset"), values.shape(fields.get("sizes"))
        if 0 not in sizes and not len(offsets) == len(sizes) == len(shape):
            raise DamageError("has a chunk with another number of dimensions than its tensor")
        chunks.append((offsets, sizes))
    return DeclaredTensor(torch_dtype(dtype), shape, tuple(chunks))


def _check_paths(paths: object, names: set[str]) -> None:
    """Check that each name is its path joined with dots, since the converter nests the state by these paths."""
    for name, path in paths.items() if isinstance(paths, dict) else ():
        if name in names and type(path) is tuple and all(type(part) is str for part in path) and ".".join(path) != name:
            raise DamageError(f"files {name} under another name, {'.'.join(path)[:200]}")


def _key(index: object) -> Key:
    fields = _fields(index, "MetadataIndex")
    offset = fields.get("offset")
    return values.take(fields, "fqn", str), None if offset is None else values.point(offset, "chunk offset")


def _place(info: object, checked: dict[str, str]) -> ChunkLocation:
    """Read a storage entry. `checked` caches the file names, which repeat for every chunk."""
    fields = _fields(info)
    path = values.take(fields, "relative_path", str)
    if path not in checked:
        checked[path] = check_name(path)
    transforms = values.sequence(fields.get("transform_descriptors") or (), "transform_descriptors")
    names = [values.expect(transform, str, "transform_descriptors") for transform in transforms]
    if names and (len(names) > 1 or not names[0].startswith("stream.zstd/1")):
        raise UsageError(f"{path} was written through {', '.join(names)[:200]}; rankproof can undo only stream.zstd/1")
    start, length = values.whole(fields.get("offset"), "offset"), values.whole(fields.get("length"), "length")
    return ChunkLocation(checked[path], start, length, bool(names))
