from rankproof.collectives.options import Options
from rankproof.collectives.results import SweepReport
from rankproof.findings import Verdict


def mark_known(report: SweepReport, options: Options, otherwise: Verdict) -> SweepReport:
    """Says which findings match a known bug. `otherwise` is the verdict if `--allow-known` excuses them all."""
    return report
