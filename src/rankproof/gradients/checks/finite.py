"""The finite check: no step may use or leave a NaN or an infinity.

A gradient that overflows is no fault if the step is then skipped, as a loss scaler does.
"""

import math

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.likeness import is_finite
from rankproof.gradients.checks.steps import ParameterCopies, TrainingStep
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.records import Gradient
from rankproof.gradients.results import CheckOutcome
from rankproof.model.grad import GradFinding
from rankproof.text import some
from rankproof.units import plural


def check_finite(evidence: Evidence) -> CheckOutcome:
    steps = evidence.run.steps
    detail = f"the gradients and weights in {plural(len(steps), 'step')}"
    for step in steps:
        copies = [copy for held in step.parameters for copy in held.holders.values()]
        is_skipped = all(copy.after in (None, copy.value) for copy in copies)
        spoiled = [
            held for held in step.parameters if not all(_is_sound(copy, is_skipped) for copy in held.holders.values())
        ]
        if spoiled:
            return CheckOutcome("finite", detail, findings=(_explain(step, spoiled),))
    return CheckOutcome("finite", detail, steps=len(steps))


def _is_sound(copy: Gradient, is_skipped: bool) -> bool:
    return is_finite(copy.value) and is_finite(copy.after) and (is_skipped or is_finite(copy.final))


def _explain(step: TrainingStep, spoiled: list[ParameterCopies]) -> GradFinding:
    rank, name, what, site, repair = _origin(step, spoiled)
    return GradFinding(
        kind="not-finite",
        check="finite",
        title=f"finite  step {step.number}  {plural(len(spoiled), 'parameter')}",
        summary=f"rank {rank} has a NaN or an infinity in step {step.number}, first in {what}, "
        f"which spoils {some(distinct((name, *(held.name for held in spoiled))), 2)}",
        details=(f"see {site}", f"repair: {repair}"),
        step=step.number,
        ranks=(rank,),
        parameters=distinct((name, *(held.name for held in spoiled))),
        sites=(site,),
    )


def _origin(step: TrainingStep, spoiled: list[ParameterCopies]) -> tuple[int, str, str, str, str]:
    """The rank, parameter, stage, line and repair of the earliest place that is not finite."""
    copies = [(rank, held.name, copy) for held in spoiled for rank, copy in held.holders.items()]
    for rank, name, copy in copies:
        if not is_finite(copy.value):
            repair = "look at how the weights are made, loaded or changed between the steps"
            return rank, name, "its weights before the step", step.updates[rank][0].site, repair
    passes = [(rank, backward) for rank in step.updates for backward in step.passes(rank)]
    for rank, backward in sorted(passes, key=lambda pair: pair[1].index):
        if not math.isfinite(backward.objective or 0):
            repair = (
                "look for a division by a count that can be 0, as in a batch that is all padding, or for a log of 0"
            )
            return rank, spoiled[0].name, "its loss", backward.site, repair
    for rank, name, copy in copies:
        for index, piece in copy.local.items():
            if not is_finite(piece) and index in step.backwards[rank]:
                repair = "find the operation with `torch.autograd.detect_anomaly()`; in float16, use a loss scaler"
                return rank, name, "its own gradient", step.backwards[rank][index].site, repair
    for rank, name, copy in copies:
        if not is_finite(copy.final):
            repair = "look at how the gradients are reduced, scaled and clipped; in float16 their sum can overflow"
            return rank, name, "the gradient that the optimizer got", step.updates[rank][0].site, repair
    rank, name, _ = next(found for found in copies if not is_finite(found[2].after))
    repair = "check the optimizer's settings; in float16, Adam's default eps is 0"
    return rank, name, "the optimizer's update", step.updates[rank][0].site, repair
