"""Matches findings with the known bugs in `known.toml`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

import msgspec

from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.model.cases import Case
from rankproof.model.report import Verdict
from rankproof.model.sweep import Library, SweepFinding, SweepReport
from rankproof.units import plural

_HALTS = ("hang", "crash", "error")


@dataclass(frozen=True)
class KnownBug:
    name: str
    library: str
    """A pattern for `Library.name`."""
    versions: tuple[str, str]
    """The first and the last release in which it has been seen."""
    summary: str
    workaround: str
    trigger: dict[str, list[str | bool]]
    """For fields of `Case`, the values that bring it about. `layout` is either of the two layouts."""
    upstream: str | None = None
    halts: tuple[str, ...] = ()
    """The kinds of finding that it gives, if not wrong bytes."""
    above: int = -1
    """It needs more bytes than this."""
    forced: dict[str, str] = field(default_factory=dict)

    def is_in(self, library: Library) -> bool:
        first, last = map(release_of, self.versions)
        return fnmatchcase(library.name, self.library) and first <= release_of(library.version) <= last

    def strikes(self, case: Case) -> bool:
        return case.size > self.above and all(
            not case.layouts.isdisjoint(values) if name == "layout" else getattr(case, name) in values
            for name, values in self.trigger.items()
        )

    def explains(self, finding: SweepFinding) -> bool:
        fits = finding.kind in self.halts if self.halts else finding.kind not in _HALTS
        return fits and finding.case is not None and self.strikes(finding.case)


@cache
def known_bugs() -> tuple[KnownBug, ...]:
    text = files(__package__).joinpath("known.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, tuple[KnownBug, ...]])["bug"]


def mark_known(report: SweepReport, options: Options, otherwise: Verdict, ledger: Ledger | None = None) -> SweepReport:
    """Says which findings match a known bug. `otherwise` is the verdict if `--allow-known` excuses them all."""
    if not report.findings or not report.libraries or report.simulated:
        return report
    bugs = [
        (bug, library)
        for bug in known_bugs()
        for library in report.libraries
        if fnmatchcase(library.name, bug.library) and _is_forced(bug, report)
    ]
    findings = tuple(_mark(finding, bugs) for finding in report.findings)
    if not options.allow_known:
        notes = ("--allow-known lets known bugs pass, and lists them",) * any(each.known for each in findings)
        return replace(report, findings=findings, notes=report.notes + notes)
    # One finding stands for many cases, and a new fault must not hide among those of a known one.
    present = [bug for bug, library in bugs if bug.is_in(library)]
    strangers = {case.op for case in _failed(ledger) if not any(bug.strikes(case) for bug in present)}
    strangers -= {op for each in findings if not each.known for op in each.ops}
    excused = tuple(each for each in findings if each.known and strangers.isdisjoint(each.ops))
    left = tuple(each for each in findings if each not in excused)
    notes = (f"--allow-known let {plural(len(excused), 'finding')} pass",) * bool(excused)
    if any(each.known for each in left):
        notes += (
            f"--allow-known excuses no {' or '.join(sorted(strangers))}: cases failed that no known bug explains",
        )
    return replace(
        report,
        verdict="fail" if left else otherwise,
        findings=left,
        warnings=report.warnings + excused,
        notes=report.notes + notes,
    )


def _mark(finding: SweepFinding, bugs: list[tuple[KnownBug, Library]]) -> SweepFinding:
    matches = [(bug, library) for bug, library in bugs if bug.explains(finding)]
    if not matches:
        return finding
    bug, library = next(((bug, library) for bug, library in matches if bug.is_in(library)), matches[0])
    releases = " to ".join(dict.fromkeys(bug.versions))
    report = bug.upstream or "no upstream report is known"
    if not bug.is_in(library):
        line = f"it resembles a bug known only in {releases}: {bug.summary} ({report})"
        return replace(finding, details=(*finding.details[:-1], line, *finding.details[-1:]))
    lines = (f"known bug in {library.name} {releases}: {bug.summary} ({report})", f"work-around: {bug.workaround}")
    details = (*finding.details[:-1], *lines, *finding.details[-1:])
    return replace(finding, known=bug.upstream or bug.name, details=details)


def _is_forced(bug: KnownBug, report: SweepReport) -> bool:
    return all(value in report.roster.get(f"variable:{name}", ()) for name, value in bug.forced.items())


def _failed(ledger: Ledger | None) -> Iterator[Case]:
    if ledger is not None:
        yield from ledger.failures
        yield from (halt.trial.case for halt in ledger.halts if halt.trial)


def release_of(version: str) -> tuple[int, ...]:
    """2.13.0+cpu is 2.13.0."""
    numbers = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version)
    return tuple(int(number or 0) for number in numbers.groups()) if numbers else ()
