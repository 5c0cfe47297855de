"""The replay check: one rank, given the same weights and the joined batch, must get the same gradient.

The gradients are compared only if the losses agree, which shows that both runs computed one function.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.likeness import cluster, norm
from rankproof.gradients.checks.shares import compare
from rankproof.gradients.checks.steps import ParameterCopies, TrainingRun
from rankproof.gradients.checks.weighing import MeasuredShares, weigh
from rankproof.gradients.checks.words import DIFFERENTIABLE_GATHER, distinct, percent
from rankproof.gradients.records import FLOAT32_EPS, Vector
from rankproof.gradients.reruns import Rerun
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, GradKind, Parameter
from rankproof.text import some
from rankproof.units import plural


@dataclass(frozen=True)
class _Pair:
    ranks: ParameterCopies
    alone: ParameterCopies
    actual: Vector
    expected: Vector


def _obstacle(run: TrainingRun, weighings: Sequence[MeasuredShares]) -> str:
    """Why a replay could not be compared, known before running it."""
    first = [each for each in weighings if each.system.step.number == 1]
    if not first or not all(each.fit for each in first) or len(run.steps[0].updates) < len(run.traces):
        return "the first step's gradient could not be traced to its microbatches"
    if any(holding.has_namesakes for holding in run.topology.holdings):
        return "the ranks hold different weights under one name, which one process cannot"
    backwards = [backward for rank in run.steps[0].updates for backward in run.steps[0].passes(rank)]
    if any(each.loss is None for each in backwards):
        return "the loss is not one number on each rank"
    return next((each.unrepeatable for each in backwards if each.unrepeatable), "")


def _batch_ranks(run: TrainingRun, weighings: Sequence[MeasuredShares]) -> list[int]:
    """One rank for each distinct batch. Ranks whose batches make up one DTensor share a loss, but each load a part."""

    def loads(rank: int) -> list[bytes]:
        return [epoch.indices for epoch in run.traces[rank].epochs[:1]]

    sharing = {each.ranks for each in weighings[0].system.microbatches}
    return sorted(alike[0] for ranks in sharing for alike in cluster(ranks, lambda a, b: loads(a) == loads(b)))


def suspect_gathers(run: TrainingRun) -> tuple[GradFinding, ...]:
    """Without another run, a gather that feeds the loss cannot be told from one that feeds a log."""
    calls = (call for call in run.traces[0].calls if call.drops_graph and call.phase == "forward")
    sites = distinct(call.site for call in calls if math.prod(call.shapes[0]) > 1)
    warning = GradFinding(
        kind="gather-without-gradient",
        check="replay",
        title="replay",
        summary=f"the all_gather at {some(sites)} carries no gradient, which is a fault if its result enters the loss",
        details=(f"repair: {DIFFERENTIABLE_GATHER}; for a log, gather a detached tensor",),
        sites=sites,
    )
    return (warning,) if sites else ()


def check_replay(evidence: Evidence) -> CheckOutcome:
    run, weighings = evidence.run, evidence.weighings
    if reason := _obstacle(run, weighings):
        return not_applied("replay", reason)
    plan = Rerun(purpose="replay", steps=1, alone=True, batch_ranks=tuple(_batch_ranks(run, weighings)))
    alone = weigh(evidence.rerun(plan))
    outcomes = [
        _compare(run, mine, theirs)
        for theirs in alone
        for mine in weighings
        if mine.system.step.number == theirs.system.step.number
        and {held.name for held in mine.system.parameters} & {held.name for held in theirs.system.parameters}
    ]
    applied = [each for each in outcomes if each.applied]
    if not applied:
        return outcomes[0] if outcomes else not_applied("replay", "on one rank the script trains other parameters")
    parameters = tuple(parameter for each in applied for parameter in each.parameters)
    worst = max(each.residual for each in parameters)
    return CheckOutcome(
        "replay",
        f"{plural(len(parameters), 'parameter')} against one rank with the joined batch: residual {worst:.1g} at most",
        findings=tuple(finding for each in applied for finding in each.findings)[:1],
        notes=distinct(note for each in applied for note in each.notes),
        parameters=parameters,
        steps=len({parameter.step for parameter in parameters}),
        shown=frozenset(name for outcome in applied for name in outcome.shown),
    )


def _objective(weighing: MeasuredShares) -> float:
    if weighing.fit is None:
        return math.nan
    terms = zip(weighing.system.microbatches, weighing.fit.shares, strict=True)
    return sum(float(share) * (each.backward.loss or 0.0) for each, share in terms if abs(share) > 1e-9)


def _compare(run: TrainingRun, mine: MeasuredShares, theirs: MeasuredShares) -> CheckOutcome:
    backwards = [each.backward for weighing in (mine, theirs) for each in weighing.system.microbatches]
    if reason := next((each.unrepeatable for each in backwards if each.unrepeatable), ""):
        return not_applied("replay", reason)
    eps = max(FLOAT32_EPS, *(each.eps for each in backwards))
    replicas = len({each.ranks for each in mine.system.microbatches})
    together, alone = _objective(mine), _objective(theirs)
    ratio = together / alone if alone else math.nan
    factor = min((1.0, 1 / replicas, float(replicas)), key=lambda each: abs(ratio / each - 1))
    noise = abs(ratio / factor - 1)
    allowed = 40 * eps if eps == FLOAT32_EPS else max(eps / 4, *(2 * each.loss_eps for each in backwards))
    if not noise <= allowed + (mine.fit.residuals[mine.fit.explained].max() if mine.fit else 0):
        return not_applied(
            "replay", f"on one rank the script computes another loss ({alone:.7g}, where the ranks' is {together:.7g})"
        )
    pairs = _pairs(mine, theirs)
    if not pairs:
        return not_applied("replay", "on one rank the script has other weights")
    # One activation on the other side of a ReLU's kink moves a small gradient by about a percent.
    tolerance = max(0.02, 16 * eps, min(100 * noise, 0.2))
    floor = max(1e-3, 4 * eps) * max(norm(pair.expected) for pair in pairs)
    summed = factor != 1 and (mine.reading.status == "summed" or not _is_mean(mine))
    actual, expected = (np.concatenate(each) for each in zip(*((p.actual, p.expected) for p in pairs), strict=True))
    scale, residual = compare(actual, expected)
    right = factor if summed and abs(scale / factor - 1) < abs(scale - 1) else 1.0
    errors = {p.ranks.name: norm(p.actual / right - p.expected) / max(norm(p.expected), floor, 1e-300) for p in pairs}
    off = norm(actual / right - expected) / (norm(expected) or 1)
    wrong = [name for name, error in errors.items() if error > tolerance]
    step = mine.system.step.number
    parameters = tuple(
        Parameter(name=pair.ranks.name, check="replay", step=step, scale=fitted[0] / right, residual=fitted[1])
        for pair in pairs
        if norm(pair.expected) > floor and math.isfinite((fitted := compare(pair.actual, pair.expected))[0])
    )
    findings: tuple[GradFinding, ...] = ()
    if off > tolerance or (eps == FLOAT32_EPS and max(errors.values()) > 5 * tolerance):
        if reason := _doubt(run, mine, theirs, residual < tolerance):
            return not_applied("replay", reason)
        findings = (_explain(run, mine, wrong, off, scale / right, residual < tolerance),)
    elif right == 1:
        findings = _after_clipping(mine, pairs, tolerance)
    notes = (f"the gradient is {right:.3g} of the summed loss's on one rank",) * (right != 1)
    return CheckOutcome(
        "replay",
        "the first gradient is zero",
        applied=bool(parameters),
        findings=findings,
        notes=notes,
        parameters=parameters,
        shown=frozenset(parameter.name for parameter in parameters).difference(wrong),
    )


def _doubt(run: TrainingRun, mine: MeasuredShares, theirs: MeasuredShares, is_scale: bool) -> str:
    """A new model's loss hardly depends on its batch, so equal losses are too little to fail a script on."""
    volumes = [[each.backward.volume for each in weighing.system.microbatches] for weighing in (mine, theirs)]
    together, alone = (sum(filter(None, each)) for each in volumes)
    if together and alone and not math.isclose(together, alone, rel_tol=1e-5):
        return "on one rank the script trains on another batch"
    mixes = run.topology.exchanges.suspects
    return (
        "" if is_scale or mixes else "the samples of a batch affect each other, so a joined batch is another function"
    )


def _is_mean(weighing: MeasuredShares) -> bool:
    return any(each.term.form == "mean" for each in weighing.reading.counted)


def _pairs(mine: MeasuredShares, theirs: MeasuredShares) -> list[_Pair]:
    others = {held.name: held for held in theirs.system.step.parameters}
    weighed = {held.name for held in theirs.system.parameters}
    pairs = []
    for held in mine.system.step.parameters:
        if held.name not in weighed:
            continue
        other = others[held.name]
        values = [each.whole(lambda gradient: gradient.value) for each in (held, other)]
        if other.any.shape != held.any.shape or values[0] is None or values[1] is None:
            return []
        if norm(values[0] - values[1]) > 1e-4 * norm(values[0]):
            return []
        actual, expected = held.gradient(mine.stage), other.gradient(theirs.stage)
        if actual is not None and expected is not None:
            pairs.append(_Pair(held, other, actual, expected))
    return pairs


def _explain(
    run: TrainingRun, mine: MeasuredShares, wrong: list[str], off: float, scale: float, is_scale: bool
) -> GradFinding:
    calls = [
        call
        for call in run.traces[0].calls
        if call.via in ("", "autograd") and call.phase == "forward" and call.dtype.startswith(("float", "bfloat"))
    ]
    gathers = [call for call in calls if call.drops_graph] or [call for call in calls if call.op == "all_gather"]
    sites = distinct(each.backward.site for each in mine.system.microbatches)
    replicas = len({each.ranks for each in mine.system.microbatches})
    kind: GradKind
    if gathers:
        kind, sites = "gather-without-gradient", distinct(call.site for call in gathers)
        summary = (
            f"the gradient is {percent(off)} off the whole batch's, with the same loss: "
            f"the all_gather at {some(sites)} carries no gradient back to the other ranks"
        )
        repair = DIFFERENTIABLE_GATHER
    elif is_scale:
        twice = replicas > 1 and abs(scale * replicas - 1) < 0.02
        kind = "divided-twice" if twice else "wrong-scale"
        cause = f"divided by the {replicas} ranks twice" if twice else "its scale depends on the number of ranks"
        summary = f"every gradient is {scale:.3f} of the right one: {cause}"
        repair = "divide by the number of ranks exactly once"
    else:
        kind = "replay-differs"
        summary = f"the gradient is {percent(off)} off that of one rank with the joined batch and the same loss"
        repair = "check that each collective in the forward pass has the matching one in the backward pass"
        sites = distinct((*(call.site for call in calls), *sites))
    return GradFinding(
        kind=kind,
        check="replay",
        title=f"replay  step {mine.system.step.number}  {plural(len(wrong), 'parameter')}",
        summary=summary,
        details=(f"parameters: {some(wrong)}", f"see {some(sites)}", f"repair: {repair}"),
        step=mine.system.step.number,
        ranks=tuple(mine.system.step.updates),
        parameters=tuple(wrong),
        sites=sites,
        scale=scale,
    )


def _after_clipping(mine: MeasuredShares, pairs: list[_Pair], tolerance: float) -> tuple[GradFinding, ...]:
    """The gradients agreed before clipping, so their norms did, and so must what clipping made of them."""
    finals = [(pair.ranks.gradient("final"), pair.alone.gradient("final")) for pair in pairs]
    actual, expected = (np.concatenate(each) for each in zip(*finals, strict=True))
    off = norm(actual - expected) / (norm(expected) or 1)
    sites = distinct(each.clipped_at for pair in pairs for each in pair.ranks.holders.values())
    if off <= tolerance or compare(actual, expected)[1] > tolerance or not sites or mine.reading.status == "summed":
        return ()
    finding = GradFinding(
        kind="clipped-by-wrong-norm",
        check="replay",
        title=f"replay  step {mine.system.step.number}",
        summary=f"the gradient is right until it is clipped, and then {percent(off)} off: "
        "the norm is not that of the whole gradient",
        details=(
            f"clipped at {some(sites)}",
            "repair: count each shard once and each replicated parameter once in the norm",
        ),
        step=mine.system.step.number,
        ranks=tuple(mine.system.step.updates),
        parameters=tuple(pair.ranks.name for pair in pairs),
        sites=sites,
    )
    return (finding,)
