"""Whether a stored report is one that this run can be compared with."""

from collections.abc import Collection, Mapping

from rankproof.collectives.options import Options
from rankproof.collectives.perf.gates import shares_largest_size
from rankproof.collectives.plan.table import plan_rows, row_size, series_of
from rankproof.collectives.roster import Roster
from rankproof.errors import UsageError
from rankproof.model.perf import Baseline, PerfReport, PerfSettings, RowKey, timings_by_key
from rankproof.model.report import Report
from rankproof.units import plural


def as_baseline(report: Report, settings: PerfSettings) -> Baseline:
    """What to keep of a stored report, or `UsageError` if it is none to compare with."""
    flag = f"--baseline {settings.baseline}"
    if not isinstance(report, PerfReport) or not report.rows:
        raise UsageError(f"{flag} holds no timings: give a file that `rankproof perf --json` wrote")
    if report.settings.op != settings.op:
        raise UsageError(f"{flag} has timings of {report.settings.op}, not of {settings.op}")
    if report.verdict == "fail":
        raise UsageError(f"{flag} is of a run that failed, so it may be slow itself: record one that passes")
    hosts, devices = _placement(report.roster)
    return Baseline(report.backend, report.ranks, report.date, report.rows, report.functions, hosts, devices)


def check_comparable(baseline: Baseline, options: Options, settings: PerfSettings, ranks: int) -> None:
    """Refuse a baseline of another back end, number of ranks, function or largest size."""
    flag = f"--baseline {settings.baseline}"
    if (baseline.backend, baseline.ranks) != (options.backend, ranks):
        theirs = f"{baseline.backend} with {plural(baseline.ranks, 'rank')}"
        raise UsageError(f"{flag} is of {theirs}, and this run of {options.backend} with {ranks}: record one like it")
    library = f"the library's {settings.op}"
    theirs, ours = baseline.functions.get(settings.op, library), options.calls[0].target if options.calls else library
    if theirs != ours:
        raise UsageError(f"{flag} timed {theirs}, and this run times {ours}: record one like it")
    planned = [RowKey(series_of(case), row_size(case, ranks), False) for case in plan_rows(options, ranks)]
    if not shares_largest_size(planned, timings_by_key(baseline.rows)):
        raise UsageError(f"{flag} has no row of this run's largest size: give the same -b, -e, -f, -d, -o and -r")


def why_placed_differently(baseline: Baseline, roster: Roster) -> str | None:
    """Why the baseline is not like this run in what shows only once the ranks have met: their hosts and devices."""
    hosts, devices = _placement(roster.facts)
    if baseline.hosts and baseline.hosts != hosts:
        theirs, ours = plural(baseline.hosts, "host"), plural(hosts, "host")
    elif baseline.devices and baseline.devices != devices:
        theirs, ours = " and ".join(baseline.devices), " and ".join(devices)
    else:
        return None
    return f"--baseline is of a run on {theirs}, and this run is on {ours}: record one like it"


def _placement(facts: Mapping[str, Collection[str]]) -> tuple[int, tuple[str, ...]]:
    """The number of a roster's hosts, and its kinds of device. The names may differ, as between two nodes alike."""
    kinds = {device.partition(":")[0] for device in facts.get("device", ())}
    return len(facts.get("host", ())), tuple(sorted(kinds))
