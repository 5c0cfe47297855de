"""What a report says of speed: who is slow, which gate has failed, and which links were timed."""

from collections.abc import Iterator
from dataclasses import replace

from rankproof.collectives.evidence import Gap
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.model.culprit import undecided
from rankproof.model.perf import Breach
from rankproof.model.sweep import Blame, SweepFinding
from rankproof.units import exact_size, plural, spell_rate, spell_time

_BREACHES_SHOWN = 3


def describe_slowness(ledger: Ledger, options: Options) -> tuple[list[SweepFinding], list[SweepFinding]]:
    """Write the findings and the warnings. Where speed was the question, all that is slow is a finding."""
    settings = options.perf
    gates = [*_describe_breaches(ledger.breaches)]
    if settings is None or not (gates or settings.find_slow):
        return [], [_finding(blame, []) for blame in ledger.slow]
    blames = [_nobody_stands_out(ledger)] if gates and not ledger.slow else ledger.slow
    return [replace(_finding(blame, gates), op=settings.op, ops=(settings.op,)) for blame in blames], []


def _finding(blame: Blame, gates: list[str]) -> SweepFinding:
    summary, *details = (*gates, *blame.lines)
    title = blame.headline or ("the whole job is too slow" if gates else "some links are slow")
    return SweepFinding(kind="slow", title=title, summary=summary, details=tuple(details), blame=blame)


def _nobody_stands_out(ledger: Ledger) -> Blame:
    if not ledger.links_timed:
        return undecided("no link was timed", *_more_time(ledger))
    rates = [link.bytes_per_second for link in ledger.links if link.bytes_per_second]
    span = f" ({spell_rate(min(rates))} to {spell_rate(max(rates))})" if rates else ""
    timed = f"{plural(ledger.links_timed, 'link')} timed{span}"
    shared = "look at what all ranks share: the transport that the library chose, its settings, a switch, or other load"
    if ledger.lateness_gap:
        advice = _more_time(ledger) or [shared]
        return undecided(f"none of the {timed} stands out", *advice)
    return undecided(f"no rank stands out in a small call, nor any of the {timed}", shared)


def _more_time(ledger: Ledger) -> list[str]:
    if ledger.lateness_gap is not Gap.NO_TIME:
        return []
    return ["a rank that arrives late is not ruled out: run again with a longer --explain-time"]


def _describe_breaches(breaches: list[Breach]) -> Iterator[str]:
    for gate in dict.fromkeys(breach.gate for breach in breaches):
        own = [breach for breach in breaches if breach.gate == gate]
        largest_first = sorted(own, key=lambda breach: (-breach.size, -breach.excess))
        yield from map(_describe_breach, largest_first[:_BREACHES_SHOWN])
        if rest := largest_first[_BREACHES_SHOWN:]:
            smallest = f", down to {exact_size(rest[-1].size)}" if rest[-1].size < largest_first[0].size else ""
            yield f"--{gate} fails {plural(len(rest), 'more timing')}{smallest}"


def _describe_breach(breach: Breach) -> str:
    where = f"{exact_size(breach.size)} ({breach.series.describe()}{', in place' if breach.in_place else ''})"
    if breach.gate == "min-busbw":
        return f"busbw is {breach.measured:.4g} GB/s at {where}, below --min-busbw {breach.limit:g}"
    now, before, limit = (spell_time(time / 1e6) for time in (breach.measured, breach.before or 0, breach.limit))
    return f"a call takes {now} at {where}, and took {before} in the baseline; noise allows up to {limit}"


def timing_notes(ledger: Ledger, ranks: int) -> Iterator[str]:
    """Say how many links were timed, and what the search for a slow part left out."""
    if ledger.lateness_gap:
        yield f"the search for a rank that arrives late did not finish: {ledger.lateness_gap.value}"
    if not ledger.links_timed and not ledger.untimed_links:
        return
    note = f"{ledger.links_timed:,} of {plural(ranks * (ranks - 1), 'link')} were timed"
    if ledger.links_timed:
        note += f", so that one under {ledger.visible_share:.0%} of a good one's bandwidth shows"
    yield note + "".join(f"; {count:,} not timed: {gap.value}" for gap, count in ledger.untimed_links.items())
    for gap, count in ledger.unsettled_links.items():
        yield f"{plural(count, 'link')} lagged once, and could not be judged: {gap.value}"
