"""Reports as gauges in Prometheus' text format, for node_exporter's textfile collector."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from statistics import median_low

from rankproof.model.guard import GuardFinding
from rankproof.model.perf import PerfReport, timings_by_key
from rankproof.model.report import EXIT_STATUS, Report
from rankproof.model.sweep import SweepFinding, SweepReport
from rankproof.report.stored import StoredReport
from rankproof.text import printable

_HELP = {
    "verdict": "1 for the verdict that the run has, and 0 for the others.",
    "exit_status": "The run's exit status: 0 if all is well, 1 for a fault, 3 for inconclusive.",
    "run_timestamp_seconds": "When the report was made.",
    "checks": "How many cases, tensors or checks had each outcome.",
    "findings": "How many findings the run has.",
    "warnings": "How many warnings the run has.",
    "blamed": "1 for each host that a finding or a warning blames.",
    "link_bytes_per_second": "The bandwidth of a directed link by itself.",
    "link_wrong_calls": "Calls over a directed link that gave wrong bytes.",
    "perf_time_seconds": "The time of one call.",
    "perf_p99_seconds": "The 99th percentile of single calls' times.",
    "perf_busbw_bytes_per_second": "The bus bandwidth.",
    "perf_wrong_elements": "Wrong elements in the checked call, on all ranks.",
}

Labels = Mapping[str, object]
Sample = tuple[str, Labels, float]


def render_prometheus(runs: Sequence[StoredReport]) -> bytes:
    """The runs come worst first. The collector refuses a file with a series twice, so of two alike the first stands."""
    metrics: dict[str, dict[str, float]] = {name: {} for name in _HELP}
    for run in runs:
        shared: Labels = {"report": run.files[0], "command": run.report.command}
        for name, labels, value in _samples(run.report):
            spelled = ",".join(f'{key}="{_escape(label)}"' for key, label in {**shared, **labels}.items())
            metrics[name].setdefault(spelled, value)
    lines = []
    for name, samples in metrics.items():
        if samples:
            lines += [f"# HELP rankproof_{name} {_HELP[name]}", f"# TYPE rankproof_{name} gauge"]
            lines += [f"rankproof_{name}{{{labels}}} {_number(value)}" for labels, value in samples.items()]
    return "".join(f"{line}\n" for line in lines).encode()


def _escape(label: object) -> str:
    """The format has escapes for these three only, so other control characters are spelled out first."""
    lines = ("" if label is None else str(label)).split("\n")
    return "\\n".join(printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _samples(report: Report) -> Iterator[Sample]:
    yield from (("verdict", {"verdict": verdict}, int(verdict == report.verdict)) for verdict in EXIT_STATUS)
    yield "exit_status", {}, report.exit_status
    with suppress(ValueError, OverflowError):
        yield "run_timestamp_seconds", {}, int(datetime.fromisoformat(report.date).timestamp())
    yield from (("checks", {"outcome": outcome}, count) for outcome, count in vars(report.counts).items())
    yield "findings", {}, len(report.findings)
    yield "warnings", {}, len(report.warnings)
    yield from _blamed(report)
    if isinstance(report, SweepReport):
        yield from _links(report)
    if isinstance(report, PerfReport):
        yield from _timings(report)


def _blamed(report: Report) -> Iterator[Sample]:
    blamed = dict.fromkeys(
        (host, finding.blame.culprit, finding.kind)
        for finding in (*report.findings, *report.warnings)
        if isinstance(finding, SweepFinding | GuardFinding) and finding.blame
        for host in finding.blame.hosts
    )
    yield from (("blamed", {"host": host, "culprit": culprit, "kind": kind}, 1) for host, culprit, kind in blamed)


def _links(report: SweepReport) -> Iterator[Sample]:
    for link in report.links:
        ends: Labels = {"sender": link.sender, "receiver": link.receiver}
        yield "link_wrong_calls", ends, link.wrong_calls
        if link.bytes_per_second is not None:
            yield "link_bytes_per_second", ends, link.bytes_per_second


def _timings(report: PerfReport) -> Iterator[Sample]:
    for key, timings in timings_by_key(report.rows).items():
        labels: dict[str, object] = {"backend": report.backend, "op": report.settings.op, **key.series._asdict()}
        labels |= {"size": key.size, "in_place": str(key.in_place).lower()}
        yield "perf_time_seconds", labels, median_low(timing.time_us for timing in timings) / 1e6
        yield "perf_p99_seconds", labels, max(timing.p99_us for timing in timings) / 1e6
        yield "perf_busbw_bytes_per_second", labels, median_low(timing.busbw for timing in timings) * 1e9
        if report.settings.check:
            yield "perf_wrong_elements", labels, max(timing.wrong or 0 for timing in timings)
