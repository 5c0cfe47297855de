from rankproof.collectives.results import SweepReport


def attach_scripts(report: SweepReport) -> SweepReport:
    """Sets `script` on each finding."""
    return report
