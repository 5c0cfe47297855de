"""What `torch.save` wrote: plain values, and tensors as views of the zip's entries."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import legacy_torch, pickles, values, zips
from rankproof.checkpoints.containers.pickles import Global, PickledCall
from rankproof.checkpoints.description import Checkpoint, Record, Shape, Shard, Tensor, Wrapping, row_major
from rankproof.checkpoints.dtypes import BY_NAME, DType, storage_dtype
from rankproof.checkpoints.folder import ReadAt
from rankproof.checkpoints.results import BeyondLimit, DamageError

_SMALL_PICKLE = 1024
_MOST_WRAPPERS = 8
"""Parameters and subclasses wrap a tensor a few levels deep. The bound ends a pickle that wraps itself."""
_EXOTIC = (
    "_rebuild_wrapper_subclass", "_rebuild_sparse_tensor", "_rebuild_qtensor", "_rebuild_nested_tensor",
    "_rebuild_device_tensor_from_numpy", "_rebuild_device_tensor_from_cpu_tensor",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class StorageView:
    """A torch tensor, as a strided view of a storage. `first` and `strides` are those of a `Shard`."""

    dtype: DType
    shape: Shape
    record: Record
    first: int
    strides: Shape | None

    @property
    def count(self) -> int:
        return prod(self.shape)

    def at(self, offsets: Shape) -> Shard:
        """This view as the shard at `offsets` of a tensor."""
        return Shard(offsets, self.shape, self.record.file, self.record, self.first, self.strides)

    def whole(self, name: str) -> Tensor:
        """This view as a tensor of one shard."""
        return Tensor(name, self.dtype, self.shape, (self.at((0,) * len(self.shape)),))

    def stretch(self, first: int, count: int, offset: int) -> Shard:
        """Some elements of a flat view, placed at `offset` of a flat tensor."""
        if self.strides is not None or first + count > self.count:
            raise DamageError(f"has a partition of {self.count:,} elements, where {first + count:,} are needed")
        return Shard((offset,), (count,), self.record.file, self.record, self.first + first)


@dataclass(frozen=True, slots=True)
class TorchFile:
    """One output of `torch.save`: its pickle, and the records of its other entries by name."""

    file: str
    written_as: str
    """The name, without its suffix, under which torch was told to write it."""
    pickle: bytes
    records: dict[str, Record]

    def load(self) -> Any:
        return _load_small(self.pickle) if len(self.pickle) < _SMALL_PICKLE else pickles.load(self.pickle).value

    def view(self, value: object) -> StorageView | None:
        """The view that a pickled tensor stands for. None if it is no plain array, but sparse or quantized."""
        for _ in range(_MOST_WRAPPERS):
            if not isinstance(value, PickledCall) or not value.args:
                break
            if value.name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3") and len(value.args) > 3:
                return self._plain(value)
            if value.name in _EXOTIC:
                return None
            if value.name.startswith("_rebuild_parameter"):
                value = value.args[0]
            elif value.name.startswith("_rebuild_from_type") and len(value.args) > 2:
                value = PickledCall(value.args[0], values.expect(value.args[2], tuple, "tensor"))
        raise DamageError("has something else where a tensor should be")

    def plain_view(self, value: object) -> StorageView:
        return values.expect(self.view(value), StorageView, "plain tensor")

    def _plain(self, call: PickledCall) -> StorageView | None:
        """Read the arguments of `_rebuild_tensor`, and check them against the storage."""
        storage, first, sizes, strides, *rest = call.args
        reference = storage.args[0] if isinstance(storage, PickledCall) and storage.args else None
        if not legacy_torch.is_storage_id(reference):
            raise DamageError("has a tensor without a storage")
        _, kind, key, _, count, *window = reference
        if any(window):
            return None  # A view of a storage, which torch stopped writing with 0.4.
        stored = storage_dtype(values.expect(kind, Global, "storage").name)
        record = self.records.get(f"data/{values.expect(pickles.as_text(key), str, 'storage key')}")
        if stored is None or record is None or record.length != values.whole(count, "storage size") * stored.size:
            raise DamageError("has a tensor whose storage is absent, or not of the size that it declares")
        typed = call.name.endswith("v3") and len(rest) > 2
        dtype = torch_dtype(rest[2]) if typed else stored
        flags = rest[3:] if typed else rest[2:]
        if flags and flags[0]:
            return None  # The values are stored before their negation or conjugation.
        first, sizes, strides = values.whole(first, "offset"), values.shape(sizes), values.point(strides, "stride")
        if len(strides) != len(sizes):
            raise DamageError("has a tensor whose strides do not match its shape")
        if 0 in sizes:
            return StorageView(dtype, sizes, record, 0, None)
        last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if (last + 1) * dtype.size > record.length:
            raise DamageError("has a tensor that reaches beyond its storage")
        if prod(sizes) > record.length + limits.REPEATED_ELEMENTS:
            raise BeyondLimit(
                f"has a tensor that is expanded to {prod(sizes):,} elements, "
                f"above rankproof's limit of {limits.REPEATED_ELEMENTS:,} more than are stored"
            )
        # An axis of one element may have any stride, even one that numpy could not hold in bytes.
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
        dense = all(size == 1 or a == b for size, a, b in zip(sizes, strides, row_major(sizes), strict=True))
        return StorageView(dtype, sizes, record, first, None if dense else strides)


def torch_dtype(value: object) -> DType:
    name = values.expect(value, Global, "dtype").name
    if name not in BY_NAME:
        raise DamageError(f"names the unknown dtype {name[:50]!r}")
    return BY_NAME[name]


def read_saved(
    read: ReadAt, file: str, start: int, length: int, label: str = "", wrapping: Wrapping | None = None
) -> TorchFile:
    """Read the framing and the pickle of a torch zip that lies at a range of `file`."""
    return _from_archive(zips.read_archive(read, start, length), file, label, wrapping)


def _from_archive(archive: zips.Archive, file: str, label: str = "", wrapping: Wrapping | None = None) -> TorchFile:
    records = {name: Record(file, *entry, label or name, wrapping) for name, entry in archive.entries.items()}
    return TorchFile(file, archive.folder, archive.pickle, records)


def open_saved(checkpoint: Checkpoint, file: str) -> TorchFile:
    """Read a whole file in either of torch's layouts, and list its entries so that their CRCs will be checked."""
    with checkpoint.folder.open(file) as (read, size):
        if not size:
            raise DamageError("is empty", "truncated")
        if legacy_torch.has_magic(read(0, min(size, legacy_torch.MAGIC_WITHIN))):
            saved = _from_archive(legacy_torch.read_archive(read, size), file)
        else:
            saved = read_saved(read, file, 0, size)
    checkpoint.records += saved.records.values()
    return saved


@lru_cache(maxsize=1024)
def _load_small(pickle: bytes) -> Any:
    """Load a small pickle through a cache, since all chunks of one shape have the same."""
    return pickles.load(pickle).value
