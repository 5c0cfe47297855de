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
    """One entry of `known.toml`."""

    name: str
    library: str
    """A pattern for `Library.name`."""
    versions: tuple[str, str]
    """The first and the last release in which it has been seen."""
    status: str
    """The evidence, for the manual. It starts with `reproduced`, `observed` or `reported`: see docs/known-bugs.md."""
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
    """Say which findings match a known bug. `otherwise` is the verdict if `--allow-known` excuses them all."""
    if not report.findings or not report.libraries or report.simulated or options.calls:
        return report
    bugs = [
        (bug, library)
        for bug in known_bugs()
        for library in report.libraries
        if fnmatchcase(library.name, bug.library) and _is_forced(bug, report)
    ]
    findings = tuple(_mark(finding, bugs) for finding in report.findings)
    notes = list(report.notes)
    if not options.allow_known:
        if any(finding.known for finding in findings) and not options.perf:
            notes.append("--allow-known lets known bugs pass, and lists them")
        return replace(report, findings=findings, notes=tuple(notes))
    # One finding stands for many cases, and a new fault must not hide among those of a known one.
    present = [bug for bug, library in bugs if bug.is_in(library)]
    unexplained_ops = {case.op for case in _failed(ledger) if not any(bug.strikes(case) for bug in present)}
    unexplained_ops -= {op for finding in findings if not finding.known for op in finding.ops}
    excused = tuple(finding for finding in findings if finding.known and unexplained_ops.isdisjoint(finding.ops))
    left = tuple(finding for finding in findings if finding not in excused)
    if excused:
        notes.append(f"--allow-known let {plural(len(excused), 'finding')} pass")
    if any(finding.known for finding in left):
        ops = " or ".join(sorted(unexplained_ops))
        notes.append(f"--allow-known excuses no {ops}: cases failed that no known bug explains")
    return replace(
        report,
        verdict="fail" if left else otherwise,
        findings=left,
        warnings=report.warnings + excused,
        notes=tuple(notes),
    )


def _mark(finding: SweepFinding, bugs: list[tuple[KnownBug, Library]]) -> SweepFinding:
    matches = [(bug, library) for bug, library in bugs if bug.explains(finding)]
    if not matches:
        return finding
    bug, library = next(((bug, library) for bug, library in matches if bug.is_in(library)), matches[0])
    releases = " to ".join(dict.fromkeys(bug.versions))
    report = bug.upstream or "no upstream report is known"
    if not bug.is_in(library):
        return finding.with_details(f"it resembles a bug known only in {releases}: {bug.summary} ({report})")
    return replace(finding, known=bug.upstream or bug.name).with_details(
        f"known bug in {library.name} {releases}: {bug.summary} ({report})", f"work-around: {bug.workaround}"
    )


def _is_forced(bug: KnownBug, report: SweepReport) -> bool:
    return all(value in report.roster.get(f"variable:{name}", ()) for name, value in bug.forced.items())


def _failed(ledger: Ledger | None) -> Iterator[Case]:
    if ledger is not None:
        yield from ledger.failures
        yield from (halt.trial.case for halt in ledger.halts if halt.trial)


def release_of(version: str) -> tuple[int, ...]:
    """Return a version's numbers, for comparing: `2.13.0+cpu` gives (2, 13, 0)."""
    numbers = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", version)
    return tuple(int(number or 0) for number in numbers.groups()) if numbers else ()
