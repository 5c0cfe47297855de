"""The weights check: every token must count the same in the final gradient, and a mean's weights must total 1."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankproof.gradients.checks import explain
from rankproof.gradients.checks.shares import ShareFit, System, compare, fit, solve, systems, targets
from rankproof.gradients.checks.steps import Stage, TrainingRun, at_stage, gap, norm
from rankproof.gradients.checks.tokens import Reading, read
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, Parameter, Weight
from rankproof.text import some
from rankproof.units import plural

_NOT_A_SUM = "the gradient is not a weighted sum of the backward passes' gradients: the script transforms it"


@dataclass(frozen=True)
class MeasuredShares:
    system: System
    stage: Stage
    fit: ShareFit | None
    reading: Reading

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
    absent = len(run.traces) - len(system.step.updates)
    reading = read(system.microbatches, list(map(float, found.shares)), len(run.traces), absent, found.tolerance)
    if reading.status == "scaled" and _loss_is_global(run, system):
        reading = Reading("unknown", reading.counted, cause="every rank computes the loss of the gathered batch")
    return MeasuredShares(system, stage, found, reading)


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


def check_weights(run: TrainingRun, weighings: Sequence[MeasuredShares]) -> CheckOutcome:
    if not weighings:
        return not_applied("weights", "no backward pass reached the parameters that the optimizer holds")
    # A sum's divisor can look like a known mistake in one step by chance.
    if any(each.reading.status == "summed" and each.reading.total != 1 for each in weighings):
        weighings = [_excuse_sum(each) for each in weighings]
    findings: dict[str, GradFinding] = {}
    warnings: dict[str, GradFinding] = {}
    notes: dict[str, str] = {}
    parameters: list[Parameter] = []
    for each in weighings:
        rated = list(_rate_parameters(each))
        parameters += rated
        for finding, certain in _faults(run, each, rated):
            (findings if certain else warnings).setdefault(finding.kind, finding)
        if each.reading.status == "summed":
            notes.setdefault("summed", f"{each.reading.cause}; its scale is the script's choice")
        if each.fit and (odd := _unexplained(each.system, each.fit)):
            notes.setdefault("odd", f"not weighed, because the script transforms their gradients: {some(odd)}")
    judged = {each.system.step.number for each in weighings if each.reading.status != "unknown"}
    reasons = [each.reading.cause for each in weighings if each.reading.status == "unknown"]
    detail = f"each token's weight in {plural(len(judged), 'step')}" if judged else reasons[0]
    if any(each.stage != "final" for each in weighings) and judged:
        detail += ", before clipping"
    if judged and reasons:
        notes["skipped"] = f"in some steps the weights were not judged: {reasons[0]}"
    return CheckOutcome(
        "weights",
        detail,
        applied=bool(judged or findings),
        findings=tuple(findings.values()),
        warnings=tuple(warnings.values()),
        notes=tuple(notes.values()),
        weights=tuple(weight for each in weighings for weight in _weights(each)),
        parameters=tuple(parameters),
    )


def _excuse_sum(weighing: MeasuredShares) -> MeasuredShares:
    reading = weighing.reading
    if reading.status != "scaled" or reading.counted[0].term.form == "mean":
        return weighing
    return replace(weighing, reading=replace(reading, status="summed", cause="the loss is a sum over a fixed divisor"))


def _unexplained(system: System, found: ShareFit) -> list[str]:
    odd = np.isfinite(found.scales) & np.logical_not(found.explained)
    return [held.name for held, is_odd in zip(system.parameters, odd, strict=True) if is_odd]


def _weights(weighing: MeasuredShares) -> Iterator[Weight]:
    if weighing.fit is None:
        return
    reading = weighing.reading
    counted = {id(each.microbatch): each for each in reading.counted}
    for microbatch, share in zip(weighing.system.microbatches, weighing.fit.shares, strict=True):
        each = counted.get(id(microbatch))
        yield Weight(
            step=weighing.system.step.number,
            ranks=microbatch.ranks,
            microbatch=microbatch.number + 1,
            tokens=each.term.tokens if each else None,
            share=float(share),
            weight=reading.relative(each) if each and reading.status != "unknown" else None,
        )


def _right_shares(weighing: MeasuredShares, found: ShareFit) -> np.ndarray:
    """The shares that would give every token the right weight."""
    shares, reading = found.shares.copy(), weighing.reading
    if reading.status in ("scaled", "uneven", "dropped"):
        places = {id(each): index for index, each in enumerate(weighing.system.microbatches)}
        for each in reading.counted:
            if reading.status == "scaled":
                shares[places[id(each.microbatch)]] /= reading.total
            else:
                mass = sum(c.mass for c in reading.counted) / reading.total
                tokens = sum(c.term.tokens for c in reading.counted)
                shares[places[id(each.microbatch)]] = mass * each.term.tokens / tokens / each.term.mass
    return shares


def _rate_parameters(weighing: MeasuredShares) -> Iterator[Parameter]:
    if weighing.fit is None:
        return
    system, right = weighing.system, _right_shares(weighing, weighing.fit)
    rows = zip(system.parameters, system.sources, targets(system, weighing.stage), weighing.fit.scales, strict=True)
    for held, source, goal, known in rows:
        scale, residual = compare(goal, source @ right)
        if math.isfinite(known) and math.isfinite(scale):
            yield Parameter(name=held.name, check="weights", step=system.step.number, scale=scale, residual=residual)


def _faults(run: TrainingRun, weighing: MeasuredShares, rated: list[Parameter]) -> Iterator[tuple[GradFinding, bool]]:
    system, reading, found = weighing.system, weighing.reading, weighing.fit
    if not weighing.is_right and (kept := _kept_from_before(run, system)):
        yield explain.stale(system, kept), True
        return
    if found is None:
        return
    if reading.status in ("uneven", "dropped"):
        right = np.concatenate([source @ _right_shares(weighing, found) for source in system.sources])
        off = norm(np.concatenate(targets(system, weighing.stage)) - right) / (norm(right) or 1)
        yield explain.uneven(system, reading, off, weighing.stage == "final"), True
        return
    tolerance = max(found.tolerance, 0.01)
    odd = set(_unexplained(system, found))
    rated = [each for each in rated if each.name not in odd]
    wrong = [each for each in rated if abs(each.scale - 1) > tolerance]
    if reading.status == "scaled" and len(wrong) == len(rated):
        yield explain.scaled(run, system, reading), True
    elif wrong:
        factors = {float(size) ** power for size in range(2, len(run.traces) + 1) for power in (1, -1)}
        factors |= {(len(run.traces) - 1) / len(run.traces)}
        by_ranks = [each for each in wrong if any(abs(each.scale - f) <= tolerance * f for f in factors if f)]
        certain = bool(by_ranks) or reading.status == "scaled"
        yield explain.some_scaled(run, system, by_ranks or wrong, certain), certain


def _kept_from_before(run: TrainingRun, system: System) -> float:
    """The share of the last step's gradient in this one's, if adding that explains it."""
    number = system.step.number
    recent = (held for step in run.steps[max(0, number - 4) : number - 1] for held in step.parameters)
    before = {held.name: gradient for held in recent if (gradient := held.gradient("final")) is not None}
    if not system.parameters or any(held.name not in before for held in system.parameters):
        return 0.0
    sources = [
        np.column_stack([x, before[held.name]]) for held, x in zip(system.parameters, system.sources, strict=True)
    ]
    with np.errstate(all="ignore"):
        found = fit(sources, targets(system, "last read"), [True] * len(sources))
    if found is None or not found.holds or np.nanmedian(found.residuals) > 1e-4:
        return 0.0
    return float(found.shares[-1]) if found.shares[-1] > 0.99 else 0.0
