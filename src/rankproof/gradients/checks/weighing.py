"""Measures each microbatch's share in a step's gradient, and reads its tokens' weights from that."""

import math
from dataclasses import dataclass

import numpy as np

from rankproof.gradients.checks.likeness import Stage, at_stage, gap
from rankproof.gradients.checks.shares import ShareFit, System, solve, systems
from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.tokens import Reading, read

_NOT_A_SUM = "the gradient is not a weighted sum of the backward passes' gradients: the script transforms it"


@dataclass(frozen=True)
class MeasuredShares:
    system: System
    stage: Stage
    fit: ShareFit | None
    reading: Reading

    @property
    def is_judged(self) -> bool:
        return self.reading.status not in ("unknown", "open")

    @property
    def is_right(self) -> bool:
        if self.fit is None or self.reading.status not in ("right", "summed") or self.reading.total != 1:
            return False
        known = np.isfinite(self.fit.scales)
        return bool(self.fit.explained[known].all() and (abs(self.fit.scales[known] - 1) <= self.fit.tolerance).all())


def weigh(run: TrainingRun) -> list[MeasuredShares]:
    with np.errstate(all="ignore"):
        return [_choose_stage(run, system) for step in run.steps for system in systems(step)]


def _weigh(run: TrainingRun, system: System, stage: Stage) -> MeasuredShares:
    found = solve(system, stage)
    if found is None:
        return MeasuredShares(system, stage, None, Reading("unknown", cause="the gradients are zero or not finite"))
    if not found.holds:
        return MeasuredShares(system, stage, None, Reading("unknown", cause=_NOT_A_SUM))
    reading = read_shares(run, system, found)
    if reading.status == "scaled" and _loss_is_global(run, system):
        reading = Reading("unknown", reading.counted, cause="every rank computes the loss of the gathered batch")
    return MeasuredShares(system, stage, found, reading)


def read_shares(run: TrainingRun, system: System, found: ShareFit) -> Reading:
    absent = len(run.traces) - len(system.step.updates)
    return read(system.microbatches, list(map(float, found.shares)), len(run.traces), absent, found.tolerance)


def _loss_is_global(run: TrainingRun, system: System) -> bool:
    losses = [each.backward.loss or 0.0 for each in system.microbatches if each.number == 0]
    gathers = any(
        call.op != "all_reduce" and call.via in ("", "autograd") and call.phase == "forward" and call.op != "barrier"
        for call in run.traces[0].calls
    )
    return gathers and len(losses) > 1 and all(math.isclose(loss, losses[0], rel_tol=1e-5) for loss in losses)


def _choose_stage(run: TrainingRun, system: System) -> MeasuredShares:
    """Clipping rescales a gradient on purpose, so a clipped one is judged as it was before."""
    final = _weigh(run, system, "final")
    changed = any(at_stage(g, "last read") != g.final for held in system.parameters for g in held.holders.values())
    if final.is_right or not changed:
        return final
    stages: tuple[Stage, ...] = ("last read", "first read")
    earlier = [_weigh(run, system, stage) for stage in stages if _copies_agree(system, stage)]
    # A norm that is logged before the reduction sees one rank's gradient alone.
    even = final.fit and final.reading.status != "uneven"
    earlier = [each for each in earlier if each.fit and not (even and each.reading.status == "uneven")]
    if not earlier:
        return final
    before = next((each for each in earlier if each.is_right), earlier[0])
    if before.fit and final.fit and final.reading.status == "scaled" and final.reading.cause:
        # A division after a logged norm is exact. A clip that lands on such a factor is a one in 100,000 chance.
        ratio = float(final.fit.shares.sum() / before.fit.shares.sum())
        if abs(1 / ratio - round(1 / ratio)) < 1e-5 and round(1 / ratio) > 1:
            return final
    return before


def _copies_agree(system: System, stage: Stage) -> bool:
    for held in system.parameters:
        pieces = [piece for each in held.holders.values() if (piece := at_stage(each, stage)) and piece != each.final]
        firsts = {piece.part: piece for piece in pieces}
        if any(gap(piece, firsts[piece.part]) > 1e-3 for piece in pieces):
            return False
    return True
