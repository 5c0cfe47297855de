"""A report as read back from JSON: typed where the views need it, beside the document with every field it had."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from rankproof.model.report import Counts, Finding, Report, Verdict
from rankproof.model.sweep import Cell, Library, Link, Picture
from rankproof.units import Spans

Document = dict[str, Any]
"""A JSON object, kept as it is so that fields which this release does not know are never lost."""

MAX_RANKS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class SweepEvidence:
    """The part of a sweep's finding that is drawn or merged."""

    op: str | None = None
    dtype: str | None = None
    count: int | None = None
    ranks: tuple[int, ...] = ()
    replay: str | None = None
    cases: int = 0
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    missing: tuple[int, ...] = ()
    pictures: tuple[Picture, ...] = ()
    script: str | None = None

    def __post_init__(self) -> None:
        for picture in self.pictures:
            _check_sizes(picture.length)
            for piece in picture.pieces:
                _check_sizes(piece.start, piece.stop, piece.source_start or 0)


@dataclass(frozen=True, kw_only=True)
class SweepRun:
    """The part of a sweep's report that is drawn or merged."""

    backend: str = ""
    ranks: int = 0
    profile: str = ""
    seed: int = 0
    simulated: bool = False
    only_rank: int | None = None
    libraries: tuple[Library, ...] = ()
    roster: dict[str, dict[str, Spans]] = field(default_factory=dict)
    calls: int = 0
    bytes_checked: int = 0
    seconds: float = 0.0
    grid: tuple[Cell, ...] = ()
    links: tuple[Link, ...] = ()

    def __post_init__(self) -> None:
        spans = (span for values in self.roster.values() for held in values.values() for span in held)
        ranks = (self.ranks, self.only_rank or 0, *(end for span in spans for end in span))
        if not all(0 <= rank <= MAX_RANKS for rank in ranks):
            raise ValueError(f"a rank or a number of ranks lies outside 0 to {MAX_RANKS:,}")
        _check_sizes(self.bytes_checked, *(cell.size for cell in self.grid))


@dataclass(frozen=True, kw_only=True)
class WeightRow:
    step: int
    ranks: tuple[int, ...]
    microbatch: int
    tokens: float | None
    share: float | None
    weight: float | None


@dataclass(frozen=True, kw_only=True)
class ParameterRow:
    name: str
    check: str
    step: int
    scale: float | None
    residual: float | None


@dataclass(frozen=True, kw_only=True)
class GradRun:
    """The part of `grad`'s report that is drawn. A number that was not finite is stored as null."""

    weights: tuple[WeightRow, ...] = ()
    parameters: tuple[ParameterRow, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredFinding(Finding):
    document: Document
    sweep: SweepEvidence | None


@dataclass(frozen=True, kw_only=True)
class StoredReport(Report):
    findings: tuple[StoredFinding, ...] = ()
    warnings: tuple[StoredFinding, ...] = ()
    document: Document
    files: tuple[str, ...]
    """The files that it was read or merged from."""
    sweep: SweepRun | None
    grad: GradRun | None

    @property
    def name(self) -> str:
        return self.files[0] + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")

    @property
    def only_rank(self) -> int | None:
        return self.sweep.only_rank if self.sweep else None


def parse_report(document: Document, files: tuple[str, ...]) -> StoredReport:
    """Raises `msgspec.ValidationError`, which names the field, if one has the wrong type."""
    common = msgspec.convert({"command": "", "summary": "", "version": ""} | document, Report)
    if min(common.counts.passed, common.counts.failed, common.counts.unsupported) < 0:
        raise msgspec.ValidationError("a count is negative")
    # Other commands may give these names other meanings. A report that names no command may be a sweep's.
    is_sweep = common.command in ("sweep", "replay", "") or ("profile" in document and "grid" in document)
    return StoredReport(
        command=common.command,
        verdict=common.verdict,
        summary=common.summary or count_line(common.counts),
        counts=common.counts,
        findings=_parse_findings(document, "findings", is_sweep),
        warnings=_parse_findings(document, "warnings", is_sweep),
        notes=common.notes,
        title=common.title,
        tables=common.tables,
        version=common.version,
        document=document,
        files=files,
        sweep=msgspec.convert(document, SweepRun) if is_sweep else None,
        grad=_parse_grad(document) if common.command == "grad" else None,
    )


def _parse_grad(document: Document) -> GradRun | None:
    """None if its rows have any other fields, so that they are drawn as plain fields and nothing is lost."""
    try:
        grad = msgspec.convert(document, GradRun)
    except msgspec.ValidationError:
        return None
    same_fields = (
        stored.keys() == vars(row).keys()
        for name, rows in vars(grad).items()
        for stored, row in zip(document.get(name, ()), rows, strict=True)
    )
    return grad if all(same_fields) else None


def _parse_findings(report: Document, name: str, is_sweep: bool) -> tuple[StoredFinding, ...]:
    return tuple(_parse_finding(each, is_sweep, f"{name}[{index}]") for index, each in enumerate(report.get(name, ())))


def _parse_finding(document: Document, is_sweep: bool, place: str) -> StoredFinding:
    finding = msgspec.convert(document, Finding)
    try:
        sweep = msgspec.convert(document, SweepEvidence) if is_sweep else None
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(str(error).replace("`$", f"`$.{place}")) from error
    title, details = finding.title, finding.details
    if sweep and sweep.op and not title:
        title = sweep.op + (f"  {sweep.dtype} x {sweep.count}" if sweep.dtype and sweep.count is not None else "")
    if sweep and sweep.replay and not any(sweep.replay in line for line in details):
        details += (f"replay: rankproof replay {sweep.replay}",)
    return StoredFinding(
        kind=finding.kind, summary=finding.summary, title=title, details=details, document=document, sweep=sweep
    )


def _check_sizes(*sizes: int) -> None:
    if any(size.bit_length() > 64 for size in sizes):
        raise ValueError("a size in bytes takes more than 64 bits")


def count_line(counts: Counts) -> str:
    return f"{counts.passed:,} passed, {counts.failed:,} failed, {counts.unsupported:,} unsupported"


def severity(verdict: Verdict) -> int:
    """A failure outranks a doubt, and a doubt a pass."""
    return ("pass", "inconclusive", "fail").index(verdict)
