"""Gives each finding its script."""

import textwrap
from dataclasses import replace

from rankproof.backends.catalog import traits_of
from rankproof.backends.dialect import Dialect
from rankproof.collectives.scripts.data import inputs_behind
from rankproof.collectives.scripts.program import can_be_written, write_script
from rankproof.collectives.tokens import decode
from rankproof.model.sweep import Library, SweepFinding, SweepReport
from rankproof.version import __version__


def attach_scripts(report: SweepReport) -> SweepReport:
    """Sets `script` on each finding that names a call. The simulator's have no framework to show them with."""
    if report.simulated or not report.libraries or (dialect := traits_of(report.backend).dialect) is None:
        return report
    findings = (replace(finding, script=_script(finding, report.libraries[0], dialect)) for finding in report.findings)
    return replace(report, findings=tuple(findings))


def _script(finding: SweepFinding, library: Library, dialect: Dialect) -> str | None:
    if finding.replay is None:
        return None
    replay = decode(finding.replay)
    last = replay.trials[-1]
    if replay.calls or not all(can_be_written(trial.case, dialect) for trial in replay.trials):
        return None
    paragraphs = (
        f"{finding.title}, with {library.name} {library.version}",
        f"{finding.kind}: {finding.summary}",
        f"Run it with python, or under your launcher with {replay.ranks} ranks. It exits with 1 while the fault is "
        f"there, and with 0 once it is gone. Written by rankproof {__version__}.",
    )
    # A library's error message is part of the summary, and must stay inside the comment.
    plain = ("".join(char if char.isascii() and char.isprintable() else " " for char in text) for text in paragraphs)
    heading = "\n\n".join(textwrap.fill(text, 116) for text in plain)
    planted = inputs_behind(finding, last.case, last.seed, replay.ranks)
    return write_script(heading, replay, library, dialect, planted)
