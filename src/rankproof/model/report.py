"""The result types that every command shares. Each area subclasses them to add its own fields."""

from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Counts:
    passed: int = 0
    failed: int = 0
    unsupported: int = 0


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

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def heading(self) -> str:
        """The word that opens the last line."""
        return self.verdict.upper()
