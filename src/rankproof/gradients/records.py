"""What a rank writes down as the script runs. Each record is written at once, so a hang or a crash loses none."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rankproof.comm.framing import FrameReader, frame
from rankproof.errors import InternalError, describe_internal_error

Vector = NDArray[np.float64]
Phase = Literal["forward", "backward", "step", "other"]
Ending = Literal["finished", "stopped", "cut", "crashed", "broken"]
"""How a rank's run ended.

In order: the script returned; made its steps; was ended while it waited; failed; or was ended by a fault of ours.
"""
StopReason = Literal["", "stuck", "timeout", "interrupted"]
"""Why a job was ended before every rank had finished. Empty if it was not."""


class Watcher(StrEnum):
    """A part of the recorder. Each value says what that part watches, in the words of a report.

    `SCRIPT` stands for whatever belongs to no other part.
    """

    SCRIPT = "the script"
    COLLECTIVES = "the collectives"
    STEPS = "the optimizer's steps"
    PASSES = "the forward and backward passes"
    GRADIENT_EDITS = "changes to gradients"
    LOSS = "the loss"
    LOADERS = "the data loaders"
    FSDP = "FSDP's reductions"
    REPLAY_INPUTS = "the replay's inputs"
    HAZARDS = "recomputations and inputs"
    PROBE = "the derivative"


ESSENTIAL: tuple[Watcher, ...] = (Watcher.SCRIPT, Watcher.COLLECTIVES, Watcher.STEPS)
"""The watchers that every check needs. The collectives also show which ranks are copies, and line up their steps."""
FLOAT32_EPS = 2.0**-23


class TraceRecord(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """The base of all that a rank writes to its trace. Each is tagged with its class."""


class Name(msgspec.Struct, frozen=True, order=True):
    """A parameter's name, which is the same on every rank."""

    owner: str
    """The script's variable for the model."""
    path: str

    def __str__(self) -> str:
        return ".".join(part for part in (self.owner, self.path) if part)


class Sketch(msgspec.Struct, frozen=True):
    """A linear sketch of this rank's part of a tensor. The sketches of distinct parts add up to the whole's."""

    part: str
    """Empty for the whole tensor, and equal on ranks that hold the same part."""
    data: bytes

    @property
    def vector(self) -> Vector:
        return np.frombuffer(self.data, np.float32).astype(np.float64)


class Term(msgspec.Struct, frozen=True, kw_only=True):
    """One summand of a loss."""

    op: str
    form: Literal["mean", "sum", "weighted", "opaque"]
    standard: bool = False
    """One of torch's own losses."""
    tokens: float = 1.0
    rows: tuple[float, ...] = ()
    """Coarser counts that a sum may rightly be divided by, such as the batch size."""
    mass: float = 0.0
    """The sum of its tokens' weights in this backward pass."""
    is_square: bool = False
    """Whether it is a squared error."""
    target: int | None = None
    """A checksum of its labels, if it is one of torch's own losses."""


class Slope(msgspec.Struct, frozen=True):
    """One piece of a gradient against the direction in which the derivative check moves that piece of the weights."""

    product: float
    """The gradient's inner product with the direction."""
    gradient: float
    direction: float
    weights: float
    """This and the two above are sums of squares, so that those of shards add up."""
    elements: int


class Hazard(msgspec.Struct, frozen=True):
    """A sign that a backward pass did not see what its forward pass saw."""

    kind: Literal["redrawn", "overwritten"]
    """A module was recomputed with other random numbers, or its input changed."""
    subject: str
    """That module or input, in the words of a finding."""


class Backward(TraceRecord, frozen=True, kw_only=True):
    """One backward pass, with the forward pass that led to it."""

    index: int
    site: str
    loss: float | None
    """None if the pass began at something other than one number, as a pipeline's inner stages do."""
    objective: float | None
    """The loss times the gradient that the pass began with. If `is_summand`, this rank's part of that."""
    is_summand: bool
    accumulates: bool
    """False for `torch.autograd.grad`, which leaves nothing in `.grad`."""
    terms: tuple[Term, ...]
    inputs: int
    """A checksum of what the model was given."""
    is_fed_data: bool
    """Whether the model was given data, and not another stage's activations."""
    volume: float | None
    """The sum of the first input's magnitudes, which adds up when batches are joined."""
    forward_site: str
    eps: float
    """The coarsest precision in the graph."""
    loss_eps: float
    batches: int
    """How many batches the script's loaders have given so far."""
    ddp: Literal["", "synced", "no_sync", "bypassed", "late"]
    unrepeatable: str
    """Why a joined batch would not compute the same thing."""
    hazard: Hazard | None
    is_compiled: bool
    """Whether the loss itself came out of torch.compile, which hides its terms."""


class Gradient(msgspec.Struct, frozen=True, kw_only=True):
    """One parameter and its gradient, as an optimizer's step found them. `value` is the parameter itself."""

    name: Name
    shape: tuple[int, ...]
    eps: float
    managed: Literal["", "ddp", "ignored", "fsdp", "dtensor"]
    mesh: tuple[int, ...]
    """The ranks that DDP or a device mesh declares it to be spread over."""
    listings: int
    """How many times the optimizer lists it."""
    is_random: bool
    """Whether its first values were varied, so that equal ones elsewhere are no accident."""
    first_use: int
    """The autograd sequence number of the first node that used it, or -1."""
    settings: dict[str, tuple[float, ...]]
    """Its optimizer's numeric settings, such as the learning rate."""
    value: Sketch
    after: Sketch | None = None
    """Its value when the step returned."""
    slopes: tuple[Slope, ...] = ()
    final: Sketch | None
    """What the optimizer received."""
    reads: tuple[Sketch, ...]
    """The gradient each time that the script measured it, as clipping does."""
    local: dict[int, Sketch]
    """What each backward pass gave, before any hook, sum or reduction."""
    since: int
    """The round of its last update."""
    scaled_at: str
    clipped_at: str

    @property
    def is_trained(self) -> bool:
        """False for one that gets gradients here but is in no optimizer, as when ZeRO updates a copy of it."""
        return self.listings > 0


class Update(TraceRecord, frozen=True, kw_only=True):
    """One optimizer's step. Steps with no backward pass between them share a round."""

    round: int
    mark: int
    """How many collectives of the whole job came before it."""
    passes: int
    """How many backward passes came before it."""
    distributed: bool
    site: str
    gradients: tuple[Gradient, ...]
    join: Literal["", "initial", "active"]
    """Under DDP's join, the number of ranks that it divides by."""


class Stepped(TraceRecord, frozen=True, kw_only=True):
    """The values that the last update's step left, in the order of its gradients."""

    values: tuple[Sketch, ...]


class CollectiveCall(TraceRecord, frozen=True, kw_only=True):
    """One collective or point-to-point call, recorded before it runs."""

    op: str
    group: str
    members: tuple[int, ...]
    site: str
    via: str
    """DDP, FSDP, DTensor and so on; empty for the script's own call."""
    phase: Phase
    passes: int
    """How many backward passes had begun."""
    sequence: int
    """The next autograd sequence number, which places the call among the nodes of a forward pass."""
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    layout: str
    reduction: str
    """Empty if there is none, or if it is unknown."""
    root: int | None
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For all_to_all, the elements sent to and expected from each member."""
    slots: tuple[Name, ...] = ()
    """The parameters whose gradients it carries."""
    variables: tuple[str, ...] = ()
    zeros: bool = False
    in_graph: bool = False
    """Whether what it sends requires a gradient."""
    drops_graph: bool = False
    raising: str = ""
    """The traceback of an exception in flight, for a call in a `finally` block."""


class Wrapped(TraceRecord, frozen=True, kw_only=True):
    """The parameters of a DistributedDataParallel, in its order."""

    members: tuple[int, ...]
    names: tuple[Name, ...]


class Epoch(TraceRecord, frozen=True, kw_only=True):
    """One pass over a loader, with the batches that were still to come."""

    loader: int
    """The same for passes over one dataset."""
    trains: bool
    shuffles: bool
    calls: int
    """How many collectives came before it."""
    site: str
    sampler: str
    dataset: int
    """The length of the dataset."""
    content: int | None
    """A checksum of a few samples."""
    sizes: tuple[int, ...]
    indices: bytes
    used: int
    whole: bool
    batches: int | None


class WatcherFault(TraceRecord, frozen=True, kw_only=True):
    """An exception in rankproof's own code, and the watcher that it has put out of action."""

    watcher: Watcher | None
    """None if it was raised while the records were judged."""
    error: InternalError

    @classmethod
    def of(cls, watcher: Watcher | None, exception: BaseException) -> Self:
        error = describe_internal_error(exception)
        summary, *details = (
            text.encode(errors="backslashreplace").decode() for text in (error.summary, *error.details)
        )
        return cls(watcher=watcher, error=InternalError(summary, tuple(details)))


class Notice(TraceRecord, frozen=True, kw_only=True):
    """Something that the report must say about how the script was run."""

    text: str


class End(TraceRecord, frozen=True, kw_only=True):
    """A rank's last record."""

    how: Ending
    text: str = ""
    site: str = ""
    """The script's innermost line in a crash."""
    time: float = 0.0
    model_bytes: int = 0


_DECODER = msgspec.msgpack.Decoder(
    Backward | Update | Stepped | CollectiveCall | Wrapped | Epoch | WatcherFault | Notice | End
)


def frame_record(record: TraceRecord) -> bytes:
    return frame(msgspec.msgpack.encode(record))


@dataclass
class Trace:
    """One rank's records so far."""

    rank: int
    backwards: dict[int, Backward] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    calls: list[CollectiveCall] = field(default_factory=list)
    wrapped: list[Wrapped] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    evaluations: list[Epoch] = field(default_factory=list)
    faults: list[WatcherFault] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    end: End | None = None
    _reader: FrameReader = field(default_factory=FrameReader)

    def feed(self, data: bytes) -> None:
        """Add the records in some more bytes of the trace. One that is incomplete waits for the next call."""
        for body in self._reader.feed(data):
            self.add(_DECODER.decode(body))

    def add(self, record: TraceRecord) -> None:
        match record:
            case Backward():
                self.backwards[record.index] = record
            case Update():
                self.updates.append(record)
            case Stepped():
                pairs = zip(self.updates[-1].gradients, record.values, strict=True)
                gradients = tuple(replace(gradient, after=value) for gradient, value in pairs)
                self.updates[-1] = replace(self.updates[-1], gradients=gradients)
            case CollectiveCall():
                self.calls.append(record)
            case Wrapped():
                self.wrapped.append(record)
            case Epoch():
                (self.epochs if record.trains else self.evaluations).append(record)
            case WatcherFault() if self.end is None:
                self.faults.append(record)
            case Notice():
                self.notices.append(record.text)
            case End():
                self.end = self.end or record

    @property
    def ending(self) -> Ending:
        return self.end.how if self.end else "cut"

    @property
    def steps(self) -> int:
        return len({update.round for update in self.updates})

    @property
    def training_passes(self) -> dict[int, Backward]:
        """Those that fill `.grad`, if the losses are among them. The rest then serve other ends, such as a log."""
        filling = {index: backward for index, backward in self.backwards.items() if backward.accumulates}
        return filling if any(backward.objective is not None for backward in filling.values()) else self.backwards
