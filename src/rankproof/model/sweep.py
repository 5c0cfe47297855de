"""A sweep's report, as `rankproof.sweep` returns it and `--json` stores it."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from rankproof.model.cases import Case
from rankproof.model.report import Counts, Finding, Report
from rankproof.units import Spans, plural

SweepKind = Literal[
    "unwritten", "zeroed", "misplaced", "stale", "miscounted", "wrong-op", "precision", "bit-flip", "overrun",
    "input-changed", "overtaken", "value-changed", "unexplained", "hang", "crash", "error", "disagreement", "slow",
]  # fmt: skip


@dataclass(frozen=True)
class Library:
    """The software under test, as the report and the table of known bugs name it."""

    name: str
    version: str


Particulars = dict[str, int | float | str | list[int]]
"""A finding's facts for programs. Which are present depends on its kind."""


@dataclass(frozen=True)
class Piece:
    """Bytes `start` to `stop` of a buffer, and what they hold."""

    start: int
    stop: int
    kind: str
    """A kind of finding, or "right"."""
    text: str = ""
    source_rank: int | None = None
    source_start: int | None = None
    """The byte of the source's input, or of the reduced result, that lies at `start`."""
    calls_ago: int | None = None


@dataclass(frozen=True)
class Example:
    """One wrong element."""

    index: int
    expected: str
    actual: str


@dataclass(frozen=True)
class Link:
    """One direction between two ranks, as tested by itself."""

    sender: int
    receiver: int
    calls: int
    wrong_calls: int
    bytes_per_second: float | None = None
    latency_us: float | None = None
    """The time of a small message."""
    slow: bool | None = None
    """Whether it stayed far behind its like when it was timed again. None if it was not judged."""
    share: float | None = None
    """If it was judged, its speed as a share of a good link's of its kind, at the size that it was judged by."""


@dataclass(frozen=True)
class Blame:
    """Who is at fault for a finding, as far as probing the ranks and links could tell."""

    culprit: str
    """"sender", "receiver", "rank", "late", "host", "link", "library" or "undecided"."""
    ranks: tuple[int, ...]
    """For a link, its sender and then its receiver."""
    lines: tuple[str, ...]
    hosts: tuple[str, ...] = ()
    """The hosts of those ranks, in their order, each once."""
    headline: str = ""
    """The culprit and what it does, in a few words. Empty if undecided."""


@dataclass(frozen=True)
class Picture:
    """One rank's buffer in a finding's call, by where its bytes came from. The pieces cover it, in order."""

    rank: int
    buffer: str
    length: int
    pieces: tuple[Piece, ...]


@dataclass(frozen=True, kw_only=True)
class SweepFinding(Finding):
    """One cause. `op`, `dtype` and `count` are those of the case that shows it best; None if none was running."""

    kind: SweepKind
    op: str | None = None
    dtype: str | None = None
    count: int | None = None
    ranks: tuple[int, ...] = ()
    """The sorted world ranks that saw it, in any case."""
    replay: str | None = None
    case: Case | None = None
    cases: int = 0
    """How many cases it broke."""
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    missing: tuple[int, ...] = ()
    """In a hang, the ranks that never arrived."""
    ranges: Spans = ()
    """The first runs of wrong elements, half-open, on the rank that the summary names."""
    examples: tuple[Example, ...] = ()
    particulars: Particulars = field(default_factory=dict)
    pictures: tuple[Picture, ...] = ()
    blame: Blame | None = None
    known: str | None = None
    """The upstream report of the known bug that it matches."""
    forced: dict[str, str] = field(default_factory=dict)
    """The variables that forced an algorithm when it was seen."""
    script: str | None = None
    """A Python program that shows it with the framework alone."""

    @property
    def replay_line(self) -> str | None:
        """The line that ends its details, if it has a replay token."""
        return f"replay: rankproof replay {self.replay}" if self.replay else None

    def with_details(self, *lines: str) -> Self:
        """Return the finding with these details added, and with its replay line after them all."""
        details = [line for line in (*self.details, *lines) if line != self.replay_line]
        if self.replay_line:
            details.append(self.replay_line)
        return replace(self, details=tuple(details))


@dataclass(frozen=True)
class Cell:
    """The cases of one op whose size is at least `size` and less than twice that."""

    op: str
    size: int
    passed: int
    failed: int
    unsupported: int
    switches: tuple[str, ...] = ()
    """The library's documented switches in this range."""

    @property
    def counts(self) -> Counts:
        return Counts(self.passed, self.failed, self.unsupported)


@dataclass(frozen=True, kw_only=True)
class SweepReport(Report):
    """The report of `sweep`, `replay` or `preflight`. `counts` counts cases."""

    command: str = "sweep"
    findings: tuple[SweepFinding, ...] = ()
    backend: str
    ranks: int
    profile: str
    seed: int
    simulated: bool = False
    functions: dict[str, str] = field(default_factory=dict)
    """By op, the MODULE:FUNCTION that took its place."""
    only_rank: int | None = None
    """Set when this is one rank's own report, because it could not reach the others."""
    never_joined: tuple[int, ...] = ()
    """The ranks that are known not to have reached the first case."""
    libraries: tuple[Library, ...] = ()
    roster: dict[str, dict[str, Spans]] = field(default_factory=dict)
    """Hosts, devices, versions and the variables that steer the transport: for each value, the ranks that have it."""
    skipped: int = 0
    """Planned cases that were never run."""
    calls: int = 0
    calls_by_pace: dict[str, int] = field(default_factory=dict)
    bytes_checked: int = 0
    seconds: float = 0.0
    grid: tuple[Cell, ...] = ()
    links: tuple[Link, ...] = ()
    untimed_links: dict[str, int] = field(default_factory=dict)
    """If the links were timed: for each reason, how many were not."""

    def describe_run(self) -> str:
        """Say what was run, for the title: `quick sweep of mpi (MPICH 5.0.2), 4 ranks, seed 0`."""
        what = "replay" if self.command == "replay" else f"{self.profile} sweep"
        ranks = plural(self.ranks, "rank")
        return f"{what} of {self.describe_subject()}, {ranks}, seed {self.seed}{self._whose_view()}"

    def describe_subject(self) -> str:
        """Say what made the calls: `mpi (MPICH 5.0.2)`."""
        software = f" ({self.libraries[0].name} {self.libraries[0].version})" if self.libraries else ""
        functions = f"{' and '.join(dict.fromkeys(self.functions.values()))} on " if self.functions else ""
        return f"{functions}{self.backend}{software}"

    def _whose_view(self) -> str:
        return "" if self.only_rank is None else f", as rank {self.only_rank} alone saw it"


@dataclass(frozen=True)
class Planned:
    """The cases of one op, dtype and reduction that a sweep would run."""

    op: str
    dtype: str
    reduce: str | None
    cases: int
    calls: int
    bytes: int
    """In all the ranks' outputs, over all those calls."""
    largest: int
    """The largest size, in bytes."""


@dataclass(frozen=True)
class LeftOut:
    """The cases that a sweep would not run for one reason."""

    reason: str
    cases: int


@dataclass(frozen=True, kw_only=True)
class PlanReport(SweepReport):
    """What `--dry-run` gives. It checked nothing, so its verdict is inconclusive; but it did what was asked."""

    dry_run: bool = True
    plan: tuple[Planned, ...]
    left_out: tuple[LeftOut, ...]
    bytes_to_move: int
    memory_per_rank: int

    @property
    def exit_status(self) -> int:
        return 0

    @property
    def heading(self) -> str:
        return "DRY RUN"
