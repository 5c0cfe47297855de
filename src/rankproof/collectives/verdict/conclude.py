"""The verdict, and what it does not cover."""

from collections.abc import Iterator
from dataclasses import replace

from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.hazards import BURST_BYTES
from rankproof.collectives.scripts.attach import attach_scripts
from rankproof.collectives.verdict.coverage import count_cases, coverage_grid, coverage_table
from rankproof.collectives.verdict.findings import SweepContext, describe_cause, describe_halts
from rankproof.collectives.verdict.known import mark_known
from rankproof.collectives.verdict.perf import as_perf_report
from rankproof.collectives.verdict.speed import describe_slowness, timing_notes
from rankproof.model.cases import DTYPES, PACES, Case
from rankproof.model.meaning import round_bytes
from rankproof.model.report import Counts, Finding, Verdict
from rankproof.model.sweep import SweepReport
from rankproof.units import members, plural, rough_size

UNDECIDED = ("inconclusive", "interrupt")
"""The kinds of halt that show no fault."""

_REASONS_SHOWN = 8
_OPEN_RESULTS = {
    "nan": "a NaN in {} is kept or dropped by position",
    "overflow": "a signed {} that overflows does not wrap",
}


def lone_rank(options: Options) -> SweepReport:
    """Make the report of a job of one rank, which can check nothing."""
    summary = f"one rank exchanges nothing, so nothing was checked: run at least 2 ({options.ranks_flag} 2)"
    report = SweepReport(
        command="replay" if options.replay else "sweep",
        verdict="inconclusive",
        summary=summary,
        counts=Counts(),
        backend=options.backend,
        ranks=1,
        profile=options.profile,
        seed=options.seed,
    )
    return as_perf_report(report, Ledger(), options, summary) if options.perf else report


def conclude(ledger: Ledger, options: Options, ranks: int, *, only_rank: int | None = None) -> SweepReport:
    """Make a report from what the ledger holds so far. `only_rank` marks it as that rank's own."""
    libraries = ledger.roster.libraries if ledger.roster else ()
    context = SweepContext(options, ranks, ledger, is_alone=only_rank is not None)
    causes = find_causes(ledger.failures.values()) if ledger.causes is None else ledger.causes
    halts = [halt for halt in ledger.halts if halt.kind not in UNDECIDED]
    slow_findings, slow_warnings = describe_slowness(ledger, options)
    findings = (*(describe_cause(cause, context) for cause in causes), *describe_halts(halts, context), *slow_findings)
    counts = count_cases(list(ledger.ops.values()))
    # perf plans rows, each of which is up to two cases.
    done = ledger.position if options.perf else counts.passed + counts.failed + counts.unsupported
    skipped = max(0, ledger.planned - done)
    undecided = [halt for halt in ledger.halts if halt.kind in UNDECIDED]
    # A replay asks only whether its own calls still go wrong, and an empty call may be the one that crashed.
    has_checked = counts.passed > 0 and (ledger.checked > 0 or bool(options.replay))
    verdict: Verdict = "pass" if ledger.complete and has_checked and not undecided else "inconclusive"
    facts = ledger.roster.facts if ledger.roster else {}
    report = SweepReport(
        command="replay" if options.replay else "sweep",
        verdict="fail" if findings else verdict,
        summary="",
        counts=counts,
        findings=findings,
        warnings=(*slow_warnings, *_warnings(ledger)),
        notes=(*_notes(ledger, options, skipped, bool(findings)), *timing_notes(ledger, ranks)),
        tables=(coverage_table(ledger),) if ledger.ops else (),
        backend=options.backend,
        ranks=ranks,
        profile=options.profile,
        seed=options.seed,
        simulated=options.simulated,
        functions={call.op: call.target for call in options.calls},
        only_rank=only_rank,
        never_joined=tuple(rank for halt in undecided for rank in members(halt.missing)),
        libraries=libraries,
        roster={fact: values for fact, values in facts.items() if not fact.startswith("plan:--")},
        skipped=skipped,
        calls=ledger.calls,
        calls_by_pace=dict(ledger.calls_by_pace),
        bytes_checked=ledger.checked,
        seconds=round(ledger.seconds, 3),
        links=tuple(ledger.links),
        untimed_links={gap.value: count for gap, count in ledger.untimed_links.items()},
        grid=coverage_grid(ledger, libraries[0].name if libraries else "", ranks),
    )
    report = mark_known(attach_scripts(report), options, verdict, ledger)
    trouble = undecided[0].text if undecided else None
    if options.perf:
        return as_perf_report(report, ledger, options, trouble)
    return replace(report, title=report.describe_run(), summary=summarize(report, trouble, ledger.complete))


def summarize(report: SweepReport, trouble: str | None = None, complete: bool = True) -> str:
    """Write a report's last line. `trouble` is what ended the sweep early, if it showed no fault."""
    counts = report.counts
    cases = f"{plural(counts.passed, 'case')} passed, {counts.failed:,} failed, {counts.unsupported:,} unsupported"
    work = f"{rough_size(report.bytes_checked)} checked in {plural(report.calls, 'call')}, {report.seconds:.1f} s"
    if report.findings:
        return "; ".join(filter(None, (report.culprit, plural(len(report.findings), "finding"), cases)))
    if report.verdict == "pass":
        slow = [warning.title for warning in report.warnings if warning.kind == "slow"]
        return f"{cases}; {work}" + (f"; but {slow[0]}" if slow else "")
    if trouble and not report.calls:
        return trouble
    if trouble or not complete:
        return f"{trouble or 'the run was interrupted'}; until then {cases}; {work}"
    if counts.passed:
        return f"no byte was checked, since every call was empty: give --sizes above 0; {cases}"
    if counts.unsupported:
        return f"nothing was checked: the {'function declined' if report.functions else 'back end lacks'} every case"
    return "nothing was checked: no case fits the options"


def _warnings(ledger: Ledger) -> Iterator[Finding]:
    if roster := ledger.roster:
        for fact in roster.differing("software:") + roster.differing("variable:"):
            yield Finding(kind="disagreement", title="the ranks are set up differently", summary=roster.describe(fact))


def _paces_left_out(ledger: Ledger, options: Options) -> Iterator[str]:
    run = {name for pace in ledger.calls_by_pace for name in PACES[pace]}
    if missing := [name for name in options.chosen_paces if name not in run]:
        yield f"no call was made at the {' or '.join(missing)} pace, so faults that need it could not show"
    if options.paces is None and "burst" in options.chosen_paces and options.sizes and options.profile != "quick":
        ranks = ledger.roster.size if ledger.roster else 2
        bursts = (Case(op, "uint8", max(options.sizes), pace="burst") for op in ledger.ops)
        if any(round_bytes(burst, ranks) > BURST_BYTES for burst in bursts):
            yield f"bursts of more than {rough_size(BURST_BYTES)} were left out, to save memory: --pace burst runs them"


def _notes(ledger: Ledger, options: Options, skipped: int, failed: bool) -> Iterator[str]:
    if options.simulated:
        yield "this is the simulator: no real library, device or network was tested"
    if ledger.reasons:
        shown = ledger.reasons.most_common(_REASONS_SHOWN)
        more = f"; and {len(ledger.reasons) - len(shown)} more reasons" if len(ledger.reasons) > len(shown) else ""
        yield f"unsupported: {'; '.join(f'{reason} ({count:,})' for reason, count in shown)}{more}"
    for size in options.sizes or ():
        if left_out := [name for name in options.dtypes or DTYPES if size % DTYPES[name].size]:
            yield f"{size} B is no whole number of {', '.join(left_out)}, which did not run at that size"
    if ledger.complete and ledger.calls and not options.replay and not options.perf:
        yield from _paces_left_out(ledger, options)
        accounts = [ledger.ops[call.op] for call in options.calls if call.op in ledger.ops]
        if options.reductions is None and any(account.reductions == {"sum"} for account in accounts):
            yield "only sums were checked: a function is asked for other reductions if it has a parameter named reduce"
    if too_large := len(ledger.too_large):
        yield (
            f"{plural(too_large, 'case')} past 2 GiB did not run: such a case may take half of the "
            f"{rough_size(ledger.memory)} that a rank has free"
        )
    if skipped > too_large:
        yield f"{plural(skipped - too_large, 'planned row' if options.perf else 'planned case')} did not run"
    for (values, reduction), failure in ledger.open_results.items():
        seen = failure.observations[0].examples[0]
        yield (
            f"{_OPEN_RESULTS[values].format(reduction)}, which the library's documents leave open "
            f"({failure.case.op} of {failure.case.dtype}: {seen.actual}, not {seen.expected})"
        )
    for halt in ledger.halts:
        if halt.kind in UNDECIDED:
            if failed:  # Otherwise the summary says it.
                yield halt.text
            yield from halt.details
    if options.duration and not failed and ledger.checked:
        # The rule of three: no event in n trials puts its rate below 3 / n.
        yield (
            f"no fault in {plural(ledger.calls, 'call')} and {rough_size(ledger.checked)}: at 95% confidence, faults "
            f"that strike at random are rarer than 1 in {plural(ledger.calls // 3, 'call')}, "
            f"or 1 in {rough_size(ledger.checked / 3)}"
        )
