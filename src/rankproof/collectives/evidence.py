"""What the ranks are asked to run, what they saw, and how one rank's account merges with another's."""

from dataclasses import dataclass, field, replace
from typing import Literal

from rankproof.model.cases import Case
from rankproof.model.sweep import Example, Particulars, Piece
from rankproof.units import Spans, merge_spans

CERTAIN = 1000.0
"""The score of what was observed and not inferred, such as an exception or a write outside the output."""

_OBSERVATIONS_KEPT = 12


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

    def failure_in(self, index: int) -> Failure | None:
        """A trial's failure, whichever kind of call went wrong."""
        return self.failures.get(index) or self.partner_failures.get(index)

    def merge(self, other: "BatchResult") -> "BatchResult":
        errors = dict(self.errors)
        for index, ranks in other.errors.items():
            errors[index] = merge_spans(errors.get(index, ()) + ranks)
        return BatchResult(
            min(self.done, other.done),
            _across_ranks(self.failures, other.failures),
            other.refusals | self.refusals,
            errors,
            self.checked + other.checked,
            max(self.seconds, other.seconds),
            max(self.explain_seconds, other.explain_seconds),
            self.stop or other.stop,
            _across_ranks(self.partner_failures, other.partner_failures),
        )


def _across_ranks(mine: dict[int, Failure], theirs: dict[int, Failure]) -> dict[int, Failure]:
    return mine | theirs | {index: mine[index].across_ranks(theirs[index]) for index in mine.keys() & theirs.keys()}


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
