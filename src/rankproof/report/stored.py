"""A report as read back from JSON: in the types that wrote it, beside the document with every field that it had."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.model.contract import ContractFinding, ContractReport, RecordReport
from rankproof.model.diff import DiffFinding, DiffReport
from rankproof.model.export import ExportReport
from rankproof.model.grad import GradFinding, GradReport
from rankproof.model.guard import GuardFinding, GuardReport
from rankproof.model.perf import PerfReport
from rankproof.model.report import Finding, Report
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.report.saving import render_json
from rankproof.text import some

R = TypeVar("R", bound=Report)

Document = dict[str, Any]
"""A JSON object, kept as it is so that fields which this release does not know are never lost."""

# The views loop over the ranks and divide by the sizes, so a damaged number must not reach them.
MAX_RANKS = 1 << 20
_SIZE_BITS = 64
_SHORTEST_US = 1e-6

_MODELS: dict[str, tuple[type[Report], type[Finding]]] = {
    "audit": (AuditReport, ShardFinding),
    "merge": (AuditReport, ShardFinding),
    "seal": (AuditReport, ShardFinding),
    "diff": (DiffReport, DiffFinding),
    "export": (ExportReport, ShardFinding),
    "contract": (ContractReport, ContractFinding),
    "grad": (GradReport, GradFinding),
    "guard": (GuardReport, GuardFinding),
}

# What stands for a field that a file lacks, where the model demands it or would take it from this process.
_ABSENT: Document = {
    **dict.fromkeys(("command", "summary", "version", "date", "command_line", "backend", "profile", "script"), ""),
    **dict.fromkeys(("ranks", "seed", "steps"), 0),
    **dict.fromkeys(("launcher", "job_id")),
}

# A newer release may have more kinds than the model lists. So a finding is converted with one of these, and is given
# its own kind afterwards.
_ANY_KIND = {
    model: (*get_args(get_type_hints(model)["kind"]), "")[0]
    for model in (Finding, SweepFinding, *(finding for _, finding in _MODELS.values()))
}


@dataclass(frozen=True)
class StoredReport:
    report: Report
    document: Document
    files: tuple[str, ...]
    """The files that it was read or merged from."""

    @property
    def name(self) -> str:
        return some(self.files, shown=1)


def as_stored(report: Report, name: str) -> StoredReport:
    """Return a report as if it had been stored in a file of this name."""
    return parse_report(msgspec.json.decode(render_json(report)), (name,))


def parse_report(document: Document, files: tuple[str, ...]) -> StoredReport:
    """Give a document its command's types. Raises `msgspec.ValidationError`, which names the field, if it is damaged.

    A sweep's own fields must fit, since merging rests on them. Where another command's do not, or the command is
    unknown, the report is a plain `Report`, and the views draw its other fields from the document.
    """
    report = _convert(document, Report, Finding)
    if min(report.counts.passed, report.counts.failed, report.counts.unsupported) < 0:
        raise msgspec.ValidationError("a count is negative")
    # A report that names no command may be a sweep's. A stored plan is one too: it is no longer a dry run's success.
    if report.command == "perf" and "settings" in document:
        report = _convert(document, PerfReport, SweepFinding)
        _check_ranges(report)
        _check_rows(report)
    elif report.command in ("sweep", "replay", "") or ("profile" in document and "grid" in document):
        report = _convert(document, SweepReport, SweepFinding)
        _check_ranges(report)
    elif report.command in _MODELS:
        model, finding_model = (RecordReport, Finding) if "record" in document else _MODELS[report.command]
        with suppress(msgspec.ValidationError):
            report = _convert(_restore_nans(document) if model is GradReport else document, model, finding_model)
    return StoredReport(replace(report, summary=report.summary or report.counts.describe()), document, files)


def _convert(document: Document, model: type[R], finding_model: type[Finding]) -> R:
    fields = _ABSENT | document
    lists: dict[str, Any] = {}
    for name in ("findings", "warnings"):
        try:
            stored = msgspec.convert(fields.pop(name, ()), list[Document])
        except msgspec.ValidationError as error:
            raise _within(name, error) from error
        lists[name] = tuple(_convert_finding(item, finding_model, f"{name}[{at}]") for at, item in enumerate(stored))
    return replace(msgspec.convert(fields, model), **lists)


def _convert_finding(document: Document, model: type[Finding], place: str) -> Finding:
    try:
        kind = msgspec.convert(document, Finding).kind
        finding = replace(msgspec.convert(document | {"kind": _ANY_KIND[model]}, model), kind=kind)
    except msgspec.ValidationError as error:
        raise _within(place, error) from error
    return _fill_in_text(finding) if isinstance(finding, SweepFinding) else finding


def _within(place: str, error: msgspec.ValidationError) -> msgspec.ValidationError:
    """Make an error's path start at the report, and not at the part of it that was being converted."""
    reason, _, path = str(error).partition(" - at `$")
    return msgspec.ValidationError(f"{reason} - at `$.{place}{path or '`'}")


def _fill_in_text(finding: SweepFinding) -> SweepFinding:
    """Give a finding that was stored with its typed fields alone a title and a replay line."""
    if finding.op and not finding.title:
        size = f"  {finding.dtype} x {finding.count}" if finding.dtype and finding.count is not None else ""
        finding = replace(finding, title=finding.op + size)
    if finding.replay_line and finding.replay_line not in finding.details:
        finding = finding.with_details()
    return finding


def _restore_nans(document: Document) -> Document:
    """Turn back into NaN the numbers of `grad` that JSON holds as null, because they were not finite."""
    restored = dict(document)
    for table, columns in (("weights", ("share",)), ("parameters", ("scale", "residual"))):
        rows = msgspec.convert(document.get(table, ()), list[Document])
        restored[table] = [row | {name: math.nan for name in columns if row.get(name) is None} for row in rows]
    return restored


def _check_rows(report: PerfReport) -> None:
    if not 0 <= (report.settings.min_busbw or 0) < 1 << _SIZE_BITS:
        raise msgspec.ValidationError("min_busbw is no bandwidth")
    for row in (*report.rows, *(report.baseline.rows if report.baseline else ())):
        figures = [figure or 0 for timing in row.timings.values() for figure in vars(timing).values()]
        times = [time for timing in row.timings.values() for time in (timing.time_us, timing.median_us)]
        if not all(0 <= figure < 1 << _SIZE_BITS for figure in (row.size, *figures)) or min(times) < _SHORTEST_US:
            raise msgspec.ValidationError("a row has a size, a time or a bandwidth that cannot have been measured")


def _check_ranges(report: SweepReport) -> None:
    ranks = [report.ranks, report.only_rank or 0]
    ranks += [end for values in report.roster.values() for spans in values.values() for span in spans for end in span]
    if not all(0 <= rank <= MAX_RANKS for rank in ranks):
        raise msgspec.ValidationError(f"a rank or a number of ranks lies outside 0 to {MAX_RANKS:,}")
    sizes = [report.bytes_checked, *(cell.size for cell in report.grid)]
    for finding in (*report.findings, *report.warnings):
        for picture in finding.pictures if isinstance(finding, SweepFinding) else ():
            sizes.append(picture.length)
            sizes += [size for piece in picture.pieces for size in (piece.start, piece.stop, piece.source_start or 0)]
    if any(size.bit_length() > _SIZE_BITS for size in sizes):
        raise msgspec.ValidationError(f"a size in bytes takes more than {_SIZE_BITS} bits")
