"""The weights check: every token must count the same in the final gradient, and a mean's weights must total 1."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankproof.gradients.checks import explain
from rankproof.gradients.checks.applied import application_failures, application_warnings
from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.likeness import norm
from rankproof.gradients.checks.scale import settle_scales
from rankproof.gradients.checks.shares import EXPLAINED, Microbatch, ShareFit, System, compare, fit, targets
from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.tokens import Reading
from rankproof.gradients.checks.weighing import MeasuredShares
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, Parameter, Weight
from rankproof.text import some
from rankproof.units import plural


def check_weights(evidence: Evidence) -> CheckOutcome:
    if faults := application_failures(evidence.run):
        return CheckOutcome("weights", "whether each gradient is applied once", findings=faults)
    outcome = _weigh_tokens(evidence)
    return replace(outcome, warnings=(*outcome.warnings, *application_warnings(evidence.run)))


def _weigh_tokens(evidence: Evidence) -> CheckOutcome:
    run, weighings = evidence.best_weighings()
    if not weighings:
        return not_applied("weights", "no loss could be traced to the tensors that the optimizer holds")
    is_declared = evidence.options.loss_scale is not None
    if not is_declared:
        weighings = settle_scales(weighings, len(run.traces), lambda: evidence.control.best_weighings()[1])
    findings: dict[str, GradFinding] = {}
    warnings: dict[str, GradFinding] = {}
    notes: dict[str, str] = {}
    parameters: list[Parameter] = []
    for each in weighings:
        rated = list(_rate_parameters(each))
        parameters += rated
        for finding, certain in _faults(run, each, rated, is_declared):
            (findings if certain else warnings).setdefault(finding.kind, finding)
        if each.reading.status == "summed":
            notes.setdefault("summed", f"{each.reading.cause}; its scale is the script's choice")
        if each.fit and (odd := _unexplained(each.system, each.fit)):
            notes.setdefault("odd", f"not weighed, because the script transforms their gradients: {some(odd)}")
    judged = {each.system.step.number for each in weighings if each.is_judged}
    reasons = [each.reading.cause for each in weighings if not each.is_judged]
    detail = f"each token's weight in {plural(len(judged), 'step')}" if judged else reasons[0]
    if any(each.stage != "final" for each in weighings) and judged:
        detail += ", before clipping"
    if run.reduces_in_step:
        notes["in step"] = "the optimizer reduces the gradients itself; how it then scales them is not checked"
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
        steps=len(judged),
        # Where activations cross ranks, each rank's own gradient may be wrong before any reduction.
        shown=frozenset() if run.topology.exchanges else frozenset(name for each in weighings for name in _shown(each)),
    )


def _shown(weighing: MeasuredShares) -> list[str]:
    if weighing.fit is None or not weighing.is_judged:
        return []
    pairs = zip(weighing.system.parameters, weighing.fit.residuals, strict=True)
    return [held.name for held, residual in pairs if residual < EXPLAINED]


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
            weight=reading.relative(each) if each and weighing.is_judged else None,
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


def _faults(
    run: TrainingRun, weighing: MeasuredShares, rated: list[Parameter], is_declared: bool
) -> Iterator[tuple[GradFinding, bool]]:
    """Each finding, and whether it is certain. `is_declared` says that `--loss-scale` was given."""
    system, reading, found = weighing.system, weighing.reading, weighing.fit
    if not weighing.is_right and (kept := _kept_from_before(run, system)):
        yield explain.stale(system, kept), True
        return
    if found is None:
        return
    if leaked := _leaked_passes(system, found):
        yield explain.leaked(system, leaked), False
    if reading.status in ("uneven", "dropped"):
        off = _distance_from_right(weighing, found) if system.sources else None
        yield explain.uneven(system, reading, off, weighing.stage == "final"), True
        return
    tolerance = max(found.tolerance, 0.01)
    odd = set(_unexplained(system, found))
    flushed = {each.name for each in rated if each.scale == 0} - system.step.above_noise
    rated = [each for each in rated if each.name not in odd and each.name not in flushed]
    wrong = [each for each in rated if abs(each.scale - 1) > tolerance]
    if reading.status == "scaled" and len(wrong) == len(rated):
        yield explain.scaled(run, system, reading), is_declared or not _may_be_meant(reading)
    elif wrong:
        factors = {float(size) ** power for size in range(2, len(run.traces) + 1) for power in (1, -1)}
        factors |= {(len(run.traces) - 1) / len(run.traces)}
        by_ranks = [each for each in wrong if any(abs(each.scale - f) <= tolerance * f for f in factors if f)]
        certain = bool(by_ranks) or reading.status == "scaled"
        yield explain.some_scaled(run, system, by_ranks or wrong, certain), certain


def _leaked_passes(system: System, found: ShareFit) -> list[Microbatch]:
    """The passes of another loss, which another optimizer has stepped on, that still count in this gradient."""
    floor = max(abs(found.shares)) * EXPLAINED
    counted = [batch for batch, share in zip(system.microbatches, found.shares, strict=True) if abs(share) > floor]
    earlier = [batch for batch in counted if batch.backward.index <= system.step.earlier_passes[batch.ranks[0]]]
    own_sites = {batch.backward.site for batch in counted if batch not in earlier}
    return [batch for batch in earlier if own_sites and batch.backward.site not in own_sites]


def _distance_from_right(weighing: MeasuredShares, found: ShareFit) -> float:
    right = np.concatenate([source @ _right_shares(weighing, found) for source in weighing.system.sources])
    return norm(np.concatenate(targets(weighing.system, weighing.stage)) - right) / (norm(right) or 1)


def _may_be_meant(reading: Reading) -> bool:
    """Whether a total follows none of the job's counts, or equals one of them but has another likely reason."""
    return not reading.cause or reading.is_constant or (reading.cause == "depth twice" and reading.may_be_half_square)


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
