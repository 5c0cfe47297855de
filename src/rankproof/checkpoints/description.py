"""What every format's reader yields: tensors, the boxes that make them up, and where their bytes lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import BeyondLimit, Damage
from rankproof.model.audit import ShardFinding

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Wrapping:
    """A stream that lies compressed in its file, or that came out of the file's index and is `held` here."""

    start: int
    length: int
    unwrapped_length: int
    zstd: bool
    held: bytes | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """A run of bytes that is read once. With a wrapping, `start` counts within the unwrapped stream."""

    file: str
    start: int
    length: int
    crc: int | None = None
    label: str = ""
    wrapping: Wrapping | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A box of a tensor. Without a record its values cannot be read, for a reason that the reader has given."""

    offsets: Shape
    sizes: Shape
    file: str
    record: Record | None = None
    first: int = 0
    """The element of the record at which the box starts."""
    strides: Shape | None = None
    """In elements; None for row-major order without holes."""

    @property
    def box(self) -> str:
        """Nothing for a scalar, or for an empty chunk whose offsets do not fit it."""
        return str(Box(self.offsets, self.sizes)) if 0 < len(self.sizes) == len(self.offsets) else ""

    @property
    def count(self) -> int:
        return prod(self.sizes)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    shards: tuple[Shard, ...]
    flat: int | None = None
    """The length, if the shards are cut from the flattened tensor."""
    replicas: tuple[tuple[Shard, Shard], ...] = ()
    """Further copies, each after the shard that it must equal."""
    has_holes: bool = False
    """The reader has dealt with the boxes that are absent."""
    widen: bool = False
    """It is merged as float32."""

    @property
    def extent(self) -> Shape:
        """The shape that the shards' boxes refer to."""
        return self.shape if self.flat is None else (self.flat,)


@dataclass(eq=False)
class Checkpoint:
    """Filled in by a reader, which notes all the damage that it meets and describes whatever is left."""

    folder: Folder
    format: str = ""
    home: str = ""
    """The subfolder that holds the shards, ending in a slash."""
    tensors: list[Tensor] = field(default_factory=list)
    beside: list[Tensor] = field(default_factory=list)
    """Checked like the others, but not merged."""
    shadowed: list[Tensor] = field(default_factory=list)
    """A second set of weights, which loaders pass over for `tensors`. That is harmless only if the two are equal."""
    records: list[Record] = field(default_factory=list)
    """Those that hold no shard must be listed, or they are not checked."""
    members: set[str] = field(default_factory=set)
    """The files that a seal covers: all that is, or looks like, a part of a checkpoint of this format."""
    anonymous: bool = False
    """Nothing in a data file says which shards it holds, so a copy of one shows only by its values."""
    findings: list[ShardFinding] = field(default_factory=list)
    warnings: list[ShardFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    """What only a seal could show."""
    unmergeable: str = ""
    unsupported: int = 0
    """Tensors, or groups of them, that could not be checked in full; a note says why."""
    beyond_limit: str = ""
    """Why the reading stopped early, if it did. The findings made until then stand, and nothing is described."""

    @contextmanager
    def reading(self, file: str, *, tensor: str = "", box: str = "") -> Iterator[None]:
        """Damage ends the block and becomes a finding. A limit ends the whole reading, and learns its file here."""
        try:
            yield
        except Damage as damage:
            self.findings.append(damage.found_in(file, tensor=tensor, box=box))
        except BeyondLimit as limit:
            limit.file = limit.file or file
            raise

    def stop_at(self, limit: BeyondLimit) -> None:
        """Drops the partial description, in which whatever was not reached would look like a gap."""
        self.beyond_limit = self.beyond_limit or str(limit)
        self.tensors, self.beside, self.shadowed, self.records = [], [], [], []
        self.unsupported += 1


def row_major(sizes: Shape) -> Shape:
    return tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
