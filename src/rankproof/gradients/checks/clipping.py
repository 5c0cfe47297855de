"""The clipping check: all shards of a gradient must be clipped by one factor."""

import numpy as np

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.likeness import at_stage, norm
from rankproof.gradients.checks.shares import compare
from rankproof.gradients.checks.steps import TrainingStep
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding
from rankproof.text import some
from rankproof.units import plural


def check_clipping(evidence: Evidence) -> CheckOutcome:
    steps, weighings = evidence.run.steps, evidence.weighings
    unclipped = {each.system.step.number for each in weighings if each.stage == "final" and each.is_right}
    measured = [step for step in steps if any(g.reads for held in step.parameters for g in held.holders.values())]
    if not measured:
        return not_applied("clipping", "the script does not clip")
    judged = 0
    for step in measured:
        factors = _factors(step)
        if factors is None:
            continue
        judged += 1
        tolerance = max(1e-3, *(2 * held.any.eps for held in step.parameters))
        uneven = {
            name: each for name, each in factors.items() if min(each.values()) < max(each.values()) * (1 - tolerance)
        }
        if uneven and step.number not in unclipped:
            return CheckOutcome("clipping", "each rank's factor", findings=(_explain(step, uneven),))
    if not judged:
        return not_applied("clipping", "the script clips single values, not by a norm")
    detail = f"one factor for all copies and shards of a gradient, in {plural(judged, 'step')}"
    return CheckOutcome("clipping", detail, steps=judged)


def _factors(step: TrainingStep) -> dict[str, dict[int, float]] | None:
    """For each sharded parameter, what each rank multiplied it by. None if that is not all that it did."""
    factors: dict[str, dict[int, float]] = {}
    by_rank: dict[int, list[float]] = {}
    for held in step.parameters:
        for rank, each in held.holders.items():
            before = at_stage(each, "last read")
            if each.final and before and np.isfinite(before.vector).all() and norm(before.vector):
                factor, residual = compare(each.final.vector, before.vector)
                if residual > max(1e-4, 2 * each.eps):
                    return None
                by_rank.setdefault(rank, []).append(factor)
                if each.final.part:
                    factors.setdefault(held.name, {})[rank] = factor
    # Shards made by hand are parameters of their own. One factor on each rank shows that they were clipped as a model.
    is_flat = not any(copy.local for held in step.parameters if held.is_trained for copy in held.holders.values())
    is_one_factor = all((is_flat or len(own) > 1) and np.ptp(own) < 1e-4 * max(own) for own in by_rank.values())
    if not factors and by_rank and is_one_factor:
        own = {rank: each[0] for rank, each in by_rank.items()}
        return {held.name: own for held in step.parameters if not held.everywhere}
    return factors


def _explain(step: TrainingStep, uneven: dict[str, dict[int, float]]) -> GradFinding:
    factors = next(iter(uneven.values()))
    sites = distinct(each.clipped_at for held in step.parameters for each in held.holders.values())
    said = some([f"{factor:.3f} on rank {rank}" for rank, factor in factors.items()])
    return GradFinding(
        kind="clipped-by-local-norm",
        check="clipping",
        title=f"clipping  step {step.number}  {plural(len(uneven), 'parameter')}",
        summary=f"each rank clips its shard by its own norm, not by the whole gradient's: by {said}",
        details=(
            f"parameters: {some(list(uneven))}",
            f"clipped at {some(sites)}",
            "repair: all_reduce the squared norm, as `torch.nn.utils.clip_grad_norm_` does for DTensors and FSDP2, "
            "and `model.clip_grad_norm_` for FSDP1",
        ),
        step=step.number,
        ranks=tuple(factors),
        parameters=tuple(uneven),
        sites=sites,
    )
