"""The derivative check: the gradient must be the derivative of the job's own loss, with one factor for all parameters.

A script may stop gradients on purpose, with `detach`. So a mismatch is a fault only if the ranks cause it: it must
need a collective to arise, and not show on one rank. It is also one if a hazard of the backward pass explains it.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.hazards import explain_hazard
from rankproof.gradients.checks.slopes import Derivative, SlopeRatio
from rankproof.gradients.checks.words import DIFFERENTIABLE_GATHER, distinct
from rankproof.gradients.results import CheckOutcome, NotApplicable, not_applied
from rankproof.model.grad import GradFinding, GradKind, Parameter
from rankproof.text import some
from rankproof.units import plural

# A group is at fault only if every step puts it this much further off than its uncertainty.
_MARGIN = 0.03


def check_derivative(evidence: Evidence) -> CheckOutcome:
    try:
        outcome = _measure(evidence)
    except NotApplicable as reason:
        outcome = not_applied("derivative", str(reason))
    if outcome.applied or not (warning := explain_hazard(evidence.run, is_confirmed=False)):
        return outcome
    return replace(outcome, warnings=(warning,))


def _measure(evidence: Evidence) -> CheckOutcome:
    derivative = evidence.derivative
    expected = _expected_factors(derivative, evidence.weighs_by_derivative)
    names = distinct(name for measurement in derivative.measurements for name, _ in measurement.group)
    steps = len({measurement.step for measurement in derivative.measurements})
    detail = f"{plural(len(names), 'parameter')} against the change in the loss, in {plural(steps, 'step')}"
    rows = _rows(derivative.measurements, expected)
    if derivative.factors and all(found.agrees_with(expected[found.step]) for found in derivative.measurements):
        # With the tokens unread, the factor itself must show that the ranks are averaged.
        is_scale_known = evidence.outcomes["weights"].applied or derivative.averages
        shown = derivative.measured if is_scale_known else frozenset()
        return CheckOutcome("derivative", detail, parameters=rows, steps=steps, shown=shown)
    off = [found for found in derivative.measurements if _is_off(found, expected)]
    finding = explain_hazard(evidence.run, is_confirmed=True) if off else None
    try:
        finding = finding or _explain(evidence, _faulty_groups(evidence, derivative, expected), expected)
    except NotApplicable as reason:
        caveat = (
            f"{len(off)} of {plural(len(derivative.measurements), 'measurement')} put it off the loss's derivative, "
            "which is a fault unless the script detaches or alters gradients"
        )
        return CheckOutcome("derivative", str(reason), applied=False, caveat=caveat if off else "")
    return CheckOutcome("derivative", detail, findings=(finding,), parameters=rows)


def _expected_factors(derivative: Derivative, is_weighed: bool) -> dict[int, float]:
    """The ratio that a right gradient has in each step. If `is_weighed`, the weights check judges a common one."""
    steps = {measurement.step for measurement in derivative.measurements}
    if derivative.factors and (is_weighed or not derivative.is_fitted):
        return derivative.factors
    if derivative.is_fitted:
        return dict.fromkeys(steps, 1.0)
    return {step: median(found.ratio for found in derivative.measurements if found.step == step) for step in steps}


def _is_off(found: SlopeRatio, expected: dict[int, float]) -> bool:
    return abs(found.ratio / expected[found.step] - 1) > 2 * found.error + _MARGIN


def _faulty_groups(evidence: Evidence, derivative: Derivative, expected: dict[int, float]) -> list[list[SlopeRatio]]:
    """The measurements of each group that the ranks have made wrong. Raises if the mismatch shows no such thing."""
    if not evidence.ranks_may_matter(derivative):
        raise NotApplicable(
            "the gradient is not the loss's derivative, but no collective enters it: the script may detach or clamp"
        )
    if evidence.is_inexact_alone():
        raise NotApplicable(
            "the gradient is not the loss's derivative even on one rank, as when the script uses detach()"
        )
    groups = derivative.detailed or [derivative.measurements]
    faulty = [group for group in groups if 2 * sum(_is_off(found, expected) for found in group) > len(group)]
    if not faulty or not (derivative.detailed or derivative.factors):
        raise NotApplicable("the loss does not follow a small change in the weights smoothly enough to judge")
    try:
        _ = evidence.control.derivative
    except NotApplicable as reason:
        # A detach in the loss strikes every parameter. A sound group, or a hand-made backward pass, points elsewhere.
        is_one_sound = any(all(found.agrees_with(expected[found.step]) for found in group) for group in groups)
        if not is_one_sound and not any(call.via == "autograd" for call in evidence.run.topology.exchanges.suspects):
            raise NotApplicable(
                f"no gradient is the loss's derivative, and one rank must tell a fault from a detach(), but {reason}"
            ) from None
    return faulty


def _rows(measurements: Sequence[SlopeRatio], expected: dict[int, float]) -> tuple[Parameter, ...]:
    """A group's parameters all get its ratio, and its uncertainty as the residual."""
    return tuple(
        Parameter(
            name=name,
            check="derivative",
            step=found.step,
            scale=found.ratio / expected[found.step],
            residual=found.error,
        )
        for found in measurements
        for name in distinct(name for name, _ in found.group)
    )


def _explain(evidence: Evidence, faulty: list[list[SlopeRatio]], expected: dict[int, float]) -> GradFinding:
    measurements = [found for group in faulty for found in group]
    scales = [found.ratio / expected[found.step] for found in measurements]
    scale = median(scales)
    is_scale = all(found.agrees_with(scale * expected[found.step]) for found in measurements)
    names = distinct(name for found in measurements for name, _ in found.group)
    calls = evidence.run.topology.exchanges.suspects
    gathers = [call for call in calls if call.op == "all_gather" and not call.via]
    sites = distinct(call.site for call in gathers or calls)
    size = f"{scale:.2f}" if is_scale else f"from {min(scales):.2f} to {max(scales):.2f}"
    kind: GradKind
    if gathers:
        kind, repair = "gather-without-gradient", DIFFERENTIABLE_GATHER
        cause = f"the all_gather at {some(sites)} carries no gradient back to the other ranks"
    elif is_scale:
        kind, cause = "parameter-scale", "they are scaled or reduced otherwise than the rest"
        repair = "sum a gradient over the ranks that each see a part of one batch, and average it only over batches"
    elif not calls:
        kind, cause = "derivative-differs", "the reduction does not give a sum of the ranks' gradients"
        repair = "check the ReduceOp and any communication hook, and what changes the gradients before the step"
    else:
        kind, cause = "derivative-differs", "the backward pass is not that of the forward pass"
        repair = "check that each collective in the forward pass has the matching one in the backward pass"
    return GradFinding(
        kind=kind,
        check="derivative",
        title=f"derivative  step {measurements[0].step}  {plural(len(names), 'parameter')}",
        summary=f"the gradients of {some(names)} are {size} times the derivative of the loss: {cause}",
        details=(
            *(["they were measured in groups, so some of them may be right"] if len(names) > len(faulty) else []),
            *([f"activations cross ranks at {some(sites)}"] if sites else []),
            f"repair: {repair}",
            "if the script stops or rescales these gradients on purpose, --no-replay leaves this check out",
        ),
        step=measurements[0].step,
        ranks=tuple(range(len(evidence.run.traces))),
        parameters=names,
        sites=sites,
        scale=scale if is_scale else None,
    )
