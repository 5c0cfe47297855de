"""What `perf` adds to a sweep's report: its table, its own verdict, and a last line that fits a drain reason."""

from collections.abc import Iterator
from dataclasses import replace

from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.perf.gates import shared_keys, shares_largest_size, top_busbw
from rankproof.collectives.plan.switches import switches
from rankproof.collectives.plan.table import largest_sizes
from rankproof.model.cases import DTYPES, PIECED_OPS, DType
from rankproof.model.perf import PerfReport, PerfSeries, PerfSettings, timings_by_key
from rankproof.model.report import Verdict
from rankproof.model.sweep import SweepReport
from rankproof.units import exact_size, plural, rough_size


def as_perf_report(report: SweepReport, ledger: Ledger, options: Options, trouble: str | None) -> PerfReport:
    """Add the table to the report of its checked calls. `trouble` ended the run early, and showed no fault."""
    settings, rows = options.perf, tuple(ledger.rows)
    assert settings is not None
    whole = PerfReport(
        **vars(replace(report, command="perf", tables=())),
        settings=settings,
        rows=rows,
        dropped_rows=ledger.dropped_rows,
        breaches=tuple(ledger.breaches),
        baseline=ledger.baseline,
    )
    is_whole = ledger.complete and trouble is None and any(row.size for row in rows)
    doubt = _unanswered(whole, ledger, options) if is_whole else None
    timed_only = is_whole and not (settings.check or _has_gate(settings))
    verdict: Verdict = (
        "fail" if report.findings else "pass" if is_whole and not doubt and not timed_only else "inconclusive"
    )
    whole = replace(whole, verdict=verdict, timed_only=timed_only)
    by_dtype = {name: _switches(whole, DTYPES[name]) for name in dict.fromkeys(row.dtype for row in rows)}
    return replace(
        whole,
        title=whole.describe_run(),
        summary=doubt if doubt and not report.findings else _summarize(whole, ledger, trouble),
        notes=(*_notes(whole, ledger), *report.notes),
        switches=by_dtype[rows[0].dtype] if rows else {},
        switches_by_dtype=by_dtype,
    )


def _has_gate(settings: PerfSettings) -> bool:
    return settings.min_busbw is not None or settings.baseline is not None or settings.find_slow


def _unanswered(report: PerfReport, ledger: Ledger, options: Options) -> str | None:
    """Why a question that the flags ask has no answer."""
    if report.baseline and not shares_largest_size(timings_by_key(report.rows), timings_by_key(report.baseline.rows)):
        return "the largest size that ran is not in the baseline"
    if ledger.uneven_sizes:
        where = exact_size(max(ledger.uneven_sizes))
        return f"at {where}, most calls are far behind the baseline and a few are not: look for stalls, or other load"
    if report.settings.min_busbw is not None:
        reached = {row.series: row.size for row in sorted(report.rows, key=lambda row: row.size)}
        for series, size in largest_sizes(options, report.ranks).items():
            if series in reached and reached[series] < size:
                return f"--min-busbw judges {exact_size(size)} ({series.describe()}), which is unsupported: lower -e"
    if not report.settings.find_slow:
        return None
    for gap, count in ledger.unsettled_links.items():
        return f"{plural(count, 'link')} may be slow: {gap.value}"
    for gap, count in ledger.untimed_links.items():
        if not gap.is_structural:
            return f"{plural(count, 'link')} could not be timed: {gap.value}"
    if ledger.lateness_gap and not ledger.lateness_gap.is_structural:
        return f"a rank may be arriving late: {ledger.lateness_gap.value}"
    return None if ledger.links_timed else "no link could be timed"


def _summarize(report: PerfReport, ledger: Ledger, trouble: str | None) -> str:
    """The last line. It may become a drained node's reason, so it is short and starts with the culprit."""
    op, rows = report.settings.op, report.rows
    if report.findings:
        first = report.findings[0]
        more = f"; {plural(len(report.findings), 'finding')}" if len(report.findings) > 1 else ""
        if first.kind == "slow":
            unnamed = f"{op} is too slow" if report.breaches else f"{first.title}, and no one rank or link is named"
            return f"{report.culprit or unnamed}{_brief(report)}{more}"
        what = f"{first.kind} in {first.op or op}" if first.case else first.kind
        if report.culprit:
            return f"{report.culprit}: {what}{more}"
        if len(first.ranks) == 1 < report.ranks:
            return f"{what}, seen only by rank {first.ranks[0]}{more}"
        return f"{what}, and no one rank or link is named{more}"
    if trouble or not ledger.complete:
        so_far = f"; until then {plural(report.dropped_rows + len(rows), 'row')}" if rows else ""
        return (trouble or "the run was interrupted") + so_far
    if not any(row.size for row in rows):
        if rows or not ledger.reasons:
            return "no byte was moved, since every size rounds down to 0: raise -e"
        return f"nothing was timed, since the call is unsupported: {next(iter(ledger.reasons))}"
    series, size, busbw = max(top_busbw(rows), key=lambda top: (top.size, -top.busbw))
    checked = f"right in {plural(len(rows), 'row')}" if report.settings.check else "was not checked (-c 0)"
    parts = [f"{op} {checked}", f"busbw {busbw:.3g} GB/s at {rough_size(size)}{_if_one_of_several(series, report)}"]
    if ledger.allowance:
        parts.append(f"within the baseline's noise, which hides up to {ledger.allowance.factor:.1f} times its time")
    if ledger.links_timed and not ledger.slow:
        parts.append(f"none of {plural(ledger.links_timed, 'link')} lags the others")
    if report.counts.unsupported:
        parts.append(f"{report.counts.unsupported:,} unsupported")
    return "; ".join(parts)


def _brief(report: PerfReport) -> str:
    """The end of a last line: the worst breach at the largest size, of --min-busbw if there is one."""
    if not report.breaches:
        return ""
    breach = max(report.breaches, key=lambda breach: (breach.gate == "min-busbw", breach.size, breach.excess))
    series = _if_one_of_several(breach.series, report)
    if breach.gate == "min-busbw":
        return f"; busbw {breach.measured:.3g} GB/s{series}, below {breach.limit:g}"
    assert breach.before is not None
    return f"; {breach.measured / breach.before:.1f} times the baseline's time{series}"


def _if_one_of_several(series: PerfSeries, report: PerfReport) -> str:
    return f" ({series.describe()})" if any(row.series != series for row in report.rows) else ""


def _notes(report: PerfReport, ledger: Ledger) -> Iterator[str]:
    if any(row.has_one_buffer for row in report.rows):
        yield f"this {report.settings.op} has one buffer in any case, so both halves of a row show the same calls"
    if not report.settings.check and report.rows:
        yield "no byte was checked, because of -c 0"
    if report.dropped_rows:
        yield f"the report and its average have only the last {plural(len(report.rows), 'row')}"
    if report.settings.run_cycles == 0 and ledger.complete and ledger.failures:
        yield "-N 0 ended with the first cycle that failed"
    if ledger.allowance:
        size, factor = ledger.allowance
        yield f"at {exact_size(size)}, the noise of the two runs hides up to {factor:.2f} times the baseline's time"
    if report.baseline:
        now = [key for key in timings_by_key(report.rows) if key.size]
        if unmatched := len(now) - len(shared_keys(now, timings_by_key(report.baseline.rows))):
            yield f"{unmatched:,} of {plural(len(now), 'timing')} have none in the baseline to compare with"


def _switches(report: PerfReport, dtype: DType) -> dict[str, tuple[int, ...]]:
    """The library's documented switches for one dtype, each with its sizes within the table."""
    if not report.libraries or report.functions:
        return {}
    op, ranks = report.settings.op, report.ranks
    pieces, sizes = ranks if op in PIECED_OPS else 1, [row.size for row in report.rows]
    found: dict[str, tuple[int, ...]] = {}
    for switch in switches():
        if switch.belongs_to(report.libraries[0].name, op) and dtype.name in switch.dtypes:
            places = sorted(count * dtype.size * pieces for count in switch.counts(ranks, dtype.size))
            if within := tuple(size for size in places if max(1, min(sizes)) <= size <= max(sizes)):
                found[switch.name] = within
    return found
