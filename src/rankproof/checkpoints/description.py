"""What every format's reader yields: tensors, the boxes that make them up, and where their bytes lie."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import BeyondLimit, DamageError, Unsupported
from rankproof.model.audit import ShardFinding

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Wrapping:
    """Where a record's bytes lie if they cannot be read in place: in a zstd stream, or inline in an index."""

    start: int
    length: int
    unwrapped_length: int
    zstd: bool
    held: bytes | None = None
    """The inline bytes, if they came out of the file's index."""


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """A range of a file's bytes, which is read and checksummed once however many shards lie in it.

    With a wrapping, `start` counts within the unwrapped stream.
    """

    file: str
    start: int
    length: int
    crc: int | None = None
    """The CRC32 that the writer stored, if it stored one."""
    label: str = ""
    wrapping: Wrapping | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A box of a tensor, and where its values are stored.

    Without a record the values cannot be read, and the format's reader has reported why.
    """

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
        """The box as text, such as `[8:16, 0:48]`. Empty for a scalar, and where the offsets do not fit the sizes."""
        return str(Box(self.offsets, self.sizes)) if 0 < len(self.sizes) == len(self.offsets) else ""

    @property
    def count(self) -> int:
        return prod(self.sizes)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A whole tensor, as the shards that should cover it exactly once."""

    name: str
    dtype: DType
    shape: Shape
    shards: tuple[Shard, ...]
    flat: int | None = None
    """The length, if the shards are cut from the flattened tensor."""
    replicas: tuple[tuple[Shard, Shard], ...] = ()
    """Further copies, each after the shard that it must equal."""
    has_holes: bool = False
    """Some shards are known to be missing and have been reported, so gaps are not reported again."""
    widen: bool = False
    """Whether `merge` writes it as float32."""

    @property
    def extent(self) -> Shape:
        """The shape that the shards' boxes refer to."""
        return self.shape if self.flat is None else (self.flat,)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A checkpoint format: how to recognise and read it, and every trait that the rest of the audit depends on."""

    looks_for: str
    """The files that it is recognised by, for the message that no checkpoint was found."""
    recognise: Callable[[Folder], bool]
    read: Callable[["Checkpoint"], None]
    is_part: Callable[[str], bool]
    """Whether a file of this name, relative to the folder, would be taken for a part of the checkpoint."""
    is_remnant: Callable[[Folder], bool] = lambda folder: False
    """Whether only a trace of the format is left in a recognised folder, so that any other format goes first."""
    may_hold_export: bool = False
    """It holds training state, beside which a trainer may have saved Hugging Face weights."""
    may_be_nested: bool = False
    """Its folder may be a step or an item of a larger folder of the same format."""
    may_be_sealed_above: bool = False
    """A seal in the folder above covers it too."""
    holds_only_weights: bool = False
    """Its files are there for a model's weights alone, so one without any is damaged."""
    infers_shapes: bool = False
    """No full shapes are stored, so losing the last ranks only makes tensors shorter."""
    loads_every_part: bool = False
    """Its loader reads every file that `is_part` accepts, so adding one changes the model."""


@dataclass(eq=False)
class Checkpoint:
    """The description of a checkpoint, with the findings made so far.

    A format's reader fills it in. It notes all the damage that it meets, and describes whatever is left.
    """

    folder: Folder
    format: Format | None = None
    """None if the folder holds no format that is known."""
    format_name: str = ""
    """The format and its variant, as the report shows them. Nothing is decided by it."""
    home: str = ""
    """The subfolder that holds the shards, ending in a slash."""
    tensors: list[Tensor] = field(default_factory=list)
    beside: list[Tensor] = field(default_factory=list)
    """Tensors that are checked like the others, but not merged."""
    shadowed: list[Tensor] = field(default_factory=list)
    """A second set of weights, which loaders pass over for `tensors`. That is harmless only if the two are equal."""
    records: list[Record] = field(default_factory=list)
    """Byte ranges to check. One that holds no shard is checked only if it is listed here."""
    members: set[str] = field(default_factory=set)
    """Every file that is, or looks like, a part of a checkpoint of this format."""
    companions: set[str] = field(default_factory=set)
    """The folder's other files that were checked."""
    unread: set[str] = field(default_factory=set)
    unsealed: set[str] = field(default_factory=set)
    """Logs, links to folders and a run's steps, which come and go, and so are neither read nor sealed."""
    unlisted: set[str] = field(default_factory=set)
    """The folders that have too many files for these sets to have them all."""
    other_sets: list[str] = field(default_factory=list)
    """The file or index of each set of Hugging Face weights that from_pretrained passes over."""
    parts: dict[str, "Checkpoint"] = field(default_factory=dict)
    """The checkpoints in its subfolders, such as a pipeline's `unet`."""
    model: list[Tensor] | None = None
    """The tensors that the folder's `config.json` speaks of, if it has such a model."""
    header_metadata: dict[str, str] | None = None
    """The free-form entries that all its safetensors headers share, such as `format`, which outputs keep."""
    rank_sets: list[list[str]] = field(default_factory=list)
    """The torch files of which each rank wrote one, set by set."""
    anonymous: bool = False
    """Nothing in a data file says which shards it holds, so a copy of one shows only by its values."""
    findings: list[ShardFinding] = field(default_factory=list)
    warnings: list[ShardFinding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    """What only a seal could show."""
    unmergeable: str = ""
    """Why `merge` must refuse, if it must."""
    unsupported: int = 0
    """Tensors, or groups of them, that could not be checked in full; a note says why."""
    beyond_limit: str = ""
    """Why the reading stopped early, if it did. The findings made until then stand, and nothing is described."""

    def is_part(self, name: str) -> bool:
        """Whether a file belongs to the checkpoint, or would be taken to."""
        return name in self.members or (self.format is not None and self.format.is_part(name))

    @contextmanager
    def reading(self, file: str, *, tensor: str = "", box: str = "") -> Iterator[None]:
        """Turn a `DamageError` in the block into a finding about `file`, and go on after the block.

        `BeyondLimit` and `Unsupported` end the reading, and are only given the file's name here.
        """
        try:
            yield
        except DamageError as damage:
            self.findings.append(damage.found_in(file, tensor=tensor, box=box))
        except (BeyondLimit, Unsupported) as refusal:
            refusal.file = refusal.file or file
            raise

    def absorb(self, other: "Checkpoint") -> None:
        """Take over what was read from further files of the same folder, other than the main tensors."""
        self.beside += other.beside
        self.shadowed += other.shadowed
        self.records += other.records
        self.rank_sets += other.rank_sets
        self.findings += other.findings
        self.warnings += other.warnings
        self.notes += other.notes
        self.blind_spots += other.blind_spots
        self.unsupported += other.unsupported

    def tree(self, prefix: str = "") -> Iterator[tuple[str, "Checkpoint"]]:
        """This checkpoint and all below it, each with what goes before the names of its files."""
        yield prefix, self
        for name, part in self.parts.items():
            yield from part.tree(f"{prefix}{name}/")

    def files(self) -> set[str]:
        """Every file that a seal covers, those in subfolders too."""
        return {prefix + name for prefix, part in self.tree() for name in part.members | part.companions | part.unread}

    def stop_at(self, limit: BeyondLimit) -> None:
        """Give up at a limit. The partial description is dropped, since what was not reached would look like gaps."""
        self.beyond_limit = self.beyond_limit or str(limit)
        self.tensors, self.beside, self.shadowed, self.records = [], [], [], []
        self.model = None
        self.unsupported += 1


def row_major(sizes: Shape) -> Shape:
    """The strides, in elements, of a dense array in C order."""
    return tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
