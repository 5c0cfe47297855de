"""The verdict, and what it does not cover."""

from collections.abc import Iterator
from dataclasses import replace

from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.scripts.attach import attach_scripts
from rankproof.collectives.verdict.coverage import count_cases, coverage_grid, coverage_table
from rankproof.collectives.verdict.findings import Setting, describe_cause, describe_halts
from rankproof.collectives.verdict.known import mark_known
from rankproof.model.cases import DTYPES
from rankproof.model.report import Counts, Finding, Verdict
from rankproof.model.sweep import SweepReport
from rankproof.units import members, plural, rough_size

_UNDECIDED = ("silence", "interrupt")
_OPEN_RESULTS = {
    "nan": "a NaN in {} is kept or dropped by position",
    "overflow": "a signed {} that overflows does not wrap",
}


def lone_rank(options: Options) -> SweepReport:
    return SweepReport(
        command="replay" if options.replay else "sweep",
        verdict="inconclusive",
        summary="one rank exchanges nothing, so nothing was checked: run at least 2 (-n 2)",
        counts=Counts(),
        backend=options.backend,
        ranks=1,
        profile=options.profile,
        seed=options.seed,
    )


def conclude(ledger: Ledger, options: Options, ranks: int, *, only_rank: int | None = None) -> SweepReport:
    libraries = ledger.roster.libraries if ledger.roster else ()
    setting = Setting(options, ranks, libraries[0] if libraries else None, ledger)
    causes = find_causes(ledger.failures.values()) if ledger.causes is None else ledger.causes
    halts = [halt for halt in ledger.halts if halt.kind not in _UNDECIDED]
    findings = (*(describe_cause(cause, setting) for cause in causes), *describe_halts(halts, setting))
    counts = count_cases(list(ledger.ops.values()))
    skipped = max(0, ledger.planned - counts.passed - counts.failed - counts.unsupported)
    undecided = [halt for halt in ledger.halts if halt.kind in _UNDECIDED]
    verdict: Verdict = "pass" if ledger.complete and counts.passed and not undecided else "inconclusive"
    software = f" ({libraries[0].name} {libraries[0].version})" if libraries else ""
    what = "replay" if options.replay else f"{options.profile} sweep"
    own = "" if only_rank is None else f", as rank {only_rank} alone saw it"
    report = SweepReport(
        command="replay" if options.replay else "sweep",
        verdict="fail" if findings else verdict,
        summary="",
        title=f"{what} of {options.backend}{software}, {plural(ranks, 'rank')}, seed {options.seed}{own}",
        counts=counts,
        findings=findings,
        warnings=tuple(_warnings(ledger)),
        notes=tuple(_notes(ledger, options, skipped, bool(findings))),
        tables=(coverage_table(ledger),) if ledger.ops else (),
        backend=options.backend,
        ranks=ranks,
        profile=options.profile,
        seed=options.seed,
        simulated=options.backend == "sim",
        only_rank=only_rank,
        never_joined=tuple(rank for halt in undecided for rank in members(halt.missing)),
        libraries=libraries,
        roster={k: v for k, v in ledger.roster.facts.items() if not k.startswith("plan:--")} if ledger.roster else {},
        skipped=skipped,
        calls=ledger.calls,
        bytes_checked=ledger.checked,
        seconds=round(ledger.seconds, 3),
        links=tuple(ledger.links),
        grid=coverage_grid(ledger, libraries[0].name if libraries else "", ranks),
    )
    report = mark_known(attach_scripts(report), options, verdict, ledger)
    return replace(report, summary=_summary(report, undecided[0].text if undecided else None, ledger.complete))


def _summary(report: SweepReport, trouble: str | None, complete: bool) -> str:
    counts = report.counts
    cases = f"{plural(counts.passed, 'case')} passed, {counts.failed:,} failed, {counts.unsupported:,} unsupported"
    work = f"{rough_size(report.bytes_checked)} checked in {plural(report.calls, 'call')}, {report.seconds:.1f} s"
    if report.findings:
        return f"{plural(len(report.findings), 'finding')}; {cases}"
    if report.verdict == "pass":
        return f"{cases}; {work}"
    if trouble and not report.calls:
        return trouble
    if trouble or not complete:
        return f"{trouble or 'the sweep was interrupted'}; until then {cases}; {work}"
    return (
        f"nothing was checked: {'the back end lacks every case' if counts.unsupported else 'no case fits the options'}"
    )


def _warnings(ledger: Ledger) -> Iterator[Finding]:
    if roster := ledger.roster:
        for fact in roster.differing("software:") + roster.differing("variable:"):
            yield Finding(kind="disagreement", title="the ranks are set up differently", summary=roster.describe(fact))


def _notes(ledger: Ledger, options: Options, skipped: int, failed: bool) -> Iterator[str]:
    if options.backend == "sim":
        yield "this is the simulator: no real library, device or network was tested"
    if ledger.reasons:
        shown = ledger.reasons.most_common(8)
        more = f"; and {len(ledger.reasons) - len(shown)} more reasons" if len(ledger.reasons) > len(shown) else ""
        yield f"unsupported: {'; '.join(f'{reason} ({count:,})' for reason, count in shown)}{more}"
    for size in options.sizes or ():
        if left_out := [name for name in options.dtypes or DTYPES if size % DTYPES[name].size]:
            yield f"{size} B is no whole number of {', '.join(left_out)}, which did not run at that size"
    if skipped:
        yield f"{plural(skipped, 'planned case')} did not run"
    for (values, reduction), failure in ledger.open_results.items():
        seen = failure.observations[0].examples[0]
        yield (
            f"{_OPEN_RESULTS[values].format(reduction)}, which the library's documents leave open "
            f"({failure.case.op} of {failure.case.dtype}: {seen.actual}, not {seen.expected})"
        )
    for halt in ledger.halts:
        if halt.kind in _UNDECIDED:
            yield from ([halt.text] if failed else [])
            yield from halt.details
    if options.duration and not failed and ledger.calls:
        # The rule of three: no event in n trials puts its rate below 3 / n.
        yield (
            f"no fault in {plural(ledger.calls, 'call')} and {rough_size(ledger.checked)}: at 95% confidence, faults "
            f"that strike at random are rarer than 1 in {plural(ledger.calls // 3, 'call')}, "
            f"or 1 in {rough_size(ledger.checked / 3)}"
        )
