"""The result types that every command shares. The modules beside this one add each command's own fields.

They are the JSON format too: `--json` writes them, and `rankproof report` reads them back.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from rankproof.model.provenance import current_command_line, current_date, find_job
from rankproof.text import printable, quote_lines
from rankproof.version import __version__

SCHEMA = 1

Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
EXIT_USAGE = 2


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong: `title` says where, `summary` what, and `details` the evidence and what to try."""

    kind: str
    summary: str
    title: str = ""
    details: tuple[str, ...] = ()

    @property
    def quotes_output(self) -> bool:
        """Whether its details are another program's output, whose line breaks are meant."""
        return False


def finding_lines(finding: Finding) -> list[str]:
    """Render a finding, without its title, as lines that are safe to print. Every plain-text view uses this."""
    lines = [printable(f"{finding.kind}: {finding.summary}")]
    for detail in finding.details:
        if finding.quotes_output:
            lines += quote_lines(detail)
        else:
            lines.append(printable(detail))
    return lines


@dataclass(frozen=True)
class Counts:
    """How many of the things that a command checks (cases, tensors or checks) had each outcome."""

    passed: int = 0
    failed: int = 0
    unsupported: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        if not isinstance(other, Counts):
            return NotImplemented
        return Counts(self.passed + other.passed, self.failed + other.failed, self.unsupported + other.unsupported)

    def describe(self) -> str:
        return f"{self.passed:,} passed, {self.failed:,} failed, {self.unsupported:,} unsupported"


@dataclass(frozen=True)
class Table:
    """Text for people, which every view can draw without knowing the command."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a command found. Warnings never change the verdict; notes say what was not or cannot be checked."""

    schema: int = SCHEMA
    command: str
    verdict: Verdict
    summary: str
    counts: Counts
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    title: str = ""
    tables: tuple[Table, ...] = ()
    version: str = __version__

    # These differ between ranks that found the same, so they take no part in equality.
    date: str = field(default_factory=current_date, compare=False, repr=False)
    command_line: str = field(default_factory=current_command_line, compare=False, repr=False)
    launcher: str | None = field(default_factory=lambda: find_job()[0], compare=False, repr=False)
    """The launcher or scheduler that gave `job_id`."""
    job_id: str | None = field(default_factory=lambda: find_job()[1], compare=False, repr=False)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def job_status(self) -> int:
        """What the command that made it exits with. `rankproof report` gives `exit_status`, which is the verdict's."""
        return self.exit_status

    @property
    def culprit(self) -> str | None:
        """The headline of the first finding that names anyone."""
        blames = (getattr(finding, "blame", None) for finding in self.findings)
        return next((blame.headline for blame in blames if blame and blame.ranks), None)

    @property
    def heading(self) -> str:
        """The word that opens the last line."""
        return self.verdict.upper()

    def with_own_provenance(self) -> Self:
        """Return the report as if this process had made it, for one that came from a rank that it launched."""
        launcher, job_id = find_job()
        return replace(self, date=current_date(), command_line=current_command_line(), launcher=launcher, job_id=job_id)
