"""What the ranks are asked to run, what they saw, and how one rank's account merges with another's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from math import ceil
from operator import add
from typing import Literal, TypeVar

from rankproof.model.cases import Case
from rankproof.model.sweep import Example, Particulars, Piece
from rankproof.units import Spans, merge_spans

T = TypeVar("T")

CERTAIN = 1000.0
"""The score of what was observed and not inferred, such as an exception or a write outside the output."""

_OBSERVATIONS_KEPT = 12


@dataclass(frozen=True, slots=True)
class TimingPlan:
    """How to time a trial's calls. They are not checked, and all carry the data of its first serial number."""

    warmup: int = 0
    """Untimed calls, beyond the first."""
    last: Spans = ()
    """If set, these ranks enter each call `head_start` seconds after the others, and only they are timed."""
    head_start: float = 0.0
    new_buffers: bool = False
    """Whether to allocate the buffers anew. Where they lie, as in huge pages or not, can change a time severalfold."""


@dataclass(frozen=True, slots=True)
class Trial:
    """Calls of one case. Call k carries the data of `seed` and `serial + k`, and no other call does."""

    case: Case
    calls: int
    """Counts rounds, each of which has `Case.depth` calls."""
    seed: int = 0
    serial: int = 0
    explain: bool | None = None
    """Whether to diagnose a wrong call; None leaves it to the time budget."""
    timing: TimingPlan | None = None
    counts_elements: bool = False
    """Whether to count the wrong elements of each rank's first wrong call, which takes another pass over them."""


@dataclass(frozen=True)
class CallTimes:
    """The seconds that a timed trial's calls took. A rank's own time is its whole stretch, divided by the calls."""

    least: float
    most: float
    slowest_rank: int
    of_rank_0: float
    total: float
    ranks: int
    calls: tuple[float, ...]
    """Single calls, each on the rank where it took longest."""

    @classmethod
    def of_rank(cls, rank: int, seconds: float, calls: tuple[float, ...]) -> "CallTimes":
        return cls(seconds, seconds, rank, 0.0 if rank else seconds, seconds, 1, calls)

    def merge(self, other: "CallTimes") -> "CallTimes":
        return CallTimes(
            min(self.least, other.least),
            *max((self.most, self.slowest_rank), (other.most, other.slowest_rank)),
            self.of_rank_0 + other.of_rank_0,
            self.total + other.total,
            self.ranks + other.ranks,
            tuple(map(max, self.calls, other.calls)),
        )

    def percentile(self, percent: int) -> float:
        """By nearest rank, so that it is always the time of some call."""
        return sorted(self.calls)[max(0, ceil(len(self.calls) * percent / 100) - 1)]

    @property
    def median(self) -> float:
        return self.percentile(50)


class Gap(Enum):
    """Why a link or a rank was not timed, or not judged. The value is the reason in a report's words."""

    NOT_PAIRED = "among so many ranks, each is paired with a few others"
    NO_CALL = "the back end has no call between those two ranks"
    REFUSED = "the library refused the call"
    RAISED = "the call raised an error"
    NO_TIME = "the time ran out (see --explain-time)"
    INTERRUPTED = "the run was interrupted"
    TOO_MANY = "so many links lag that only the worst were timed again"

    @property
    def is_structural(self) -> bool:
        """Whether a healthy job has this gap too. Any other may hide, or be caused by, the part that is slow."""
        return self in (Gap.NOT_PAIRED, Gap.NO_CALL, Gap.REFUSED)


@dataclass(frozen=True)
class Explanation:
    """One explanation that reproduces every wrong byte of a buffer."""

    kind: str
    score: float
    """Bits of wrong data that it predicts, less the bits that it takes to state. Chance alone scores about 0."""
    text: str
    signature: str = ""
    """The same for all observations of one fault, whatever their size and dtype."""
    pieces: tuple[Piece, ...] = ()
    particulars: Particulars = field(default_factory=dict)
    earlier: Trial | None = None
    """For stale data, the call that it came from."""


@dataclass(frozen=True)
class Observation:
    """One wrong call, as one rank saw it. With no explanations, it is unexplained."""

    rank: int
    seed: int
    serial: int
    buffer: str = "output"
    """"output", "input", or "fence" for memory outside both."""
    total: int = 0
    wrong: int = 0
    wrong_bits: int = 0
    """How much evidence there is: the size of the wrong bytes."""
    ranges: Spans = ()
    """The first few runs of wrong elements."""
    examples: tuple[Example, ...] = ()
    explanations: tuple[Explanation, ...] = ()
    """The best first."""


@dataclass(frozen=True)
class Failure:
    """The wrong calls of one case, on all ranks."""

    case: Case
    seed: int
    serial: int
    """The first wrong call's."""
    calls: int
    wrong_calls: int
    """On the rank that saw the most."""
    ranks: Spans
    observations: tuple[Observation, ...] = ()
    struck: int = 0
    """`calls` and `wrong_calls` count rounds. This counts the wrong calls in them, on the rank that saw the most."""

    def across_ranks(self, other: "Failure") -> "Failure":
        """Merge another rank's account of the same calls."""
        first = min(self, other, key=lambda failure: failure.serial)
        return replace(
            first,
            wrong_calls=max(self.wrong_calls, other.wrong_calls),
            struck=max(self.struck, other.struck),
            ranks=merge_spans(self.ranks + other.ranks),
            observations=_keep_varied(self.observations + other.observations),
        )

    def then(self, later: "Failure") -> "Failure":
        """Merge later calls of the same case."""
        merged = self.across_ranks(later)
        wrong_calls, struck = self.wrong_calls + later.wrong_calls, self.struck + later.struck
        return replace(merged, calls=self.calls + later.calls, wrong_calls=wrong_calls, struck=struck)


def _keep_varied(observations: tuple[Observation, ...]) -> tuple[Observation, ...]:
    """The first few observations, among them one of every kind that was seen."""
    ordered = sorted(observations, key=lambda observation: (observation.serial, observation.rank))
    firsts = {seen.explanations[0].kind if seen.explanations else "": seen for seen in reversed(ordered)}
    ordered.sort(key=lambda observation: all(observation is not first for first in firsts.values()))
    return tuple(ordered[:_OBSERVATIONS_KEPT])


@dataclass
class BatchResult:
    """What came of a batch of trials, by their place in it. A passing batch is a few numbers at any scale."""

    done: int
    """How many were run: an error ends the batch early."""
    failures: dict[int, Failure] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)
    errors: dict[int, Spans] = field(default_factory=dict)
    """The ranks on which a call raised."""
    checked: int = 0
    """Bytes of output that were compared."""
    seconds: float = 0.0
    explain_seconds: float = 0.0
    stop: bool = False
    """Whether any rank was interrupted."""
    partner_failures: dict[int, Failure] = field(default_factory=dict)
    """In a mixed burst, those of the other kind of call, as failures of `Case.swapped`."""
    times: dict[int, CallTimes] = field(default_factory=dict)
    wrong_elements: dict[int, int] = field(default_factory=dict)

    def failure_in(self, index: int) -> Failure | None:
        """A trial's failure, whichever kind of call went wrong."""
        return self.failures.get(index) or self.partner_failures.get(index)

    def merge(self, other: "BatchResult") -> "BatchResult":
        errors = dict(self.errors)
        for index, ranks in other.errors.items():
            errors[index] = merge_spans(errors.get(index, ()) + ranks)
        return BatchResult(
            min(self.done, other.done),
            _merge_values(self.failures, other.failures, Failure.across_ranks),
            other.refusals | self.refusals,
            errors,
            self.checked + other.checked,
            max(self.seconds, other.seconds),
            max(self.explain_seconds, other.explain_seconds),
            self.stop or other.stop,
            _merge_values(self.partner_failures, other.partner_failures, Failure.across_ranks),
            _merge_values(self.times, other.times, CallTimes.merge),
            _merge_values(self.wrong_elements, other.wrong_elements, add),
        )


def _merge_values(mine: dict[int, T], theirs: dict[int, T], merge: Callable[[T, T], T]) -> dict[int, T]:
    return mine | theirs | {index: merge(mine[index], theirs[index]) for index in mine.keys() & theirs.keys()}


HaltKind = Literal["hang", "crash", "error", "disagreement", "unexplained", "inconclusive", "interrupt"]
"""The last two show no fault, and make no finding."""


@dataclass(frozen=True)
class Halt:
    """Why a job could not go on."""

    kind: HaltKind
    text: str
    ranks: Spans = ()
    missing: Spans = ()
    """The ranks that never arrived."""
    trial: Trial | None = None
    serial: int = 0
    details: tuple[str, ...] = ()
