"""Whether replicas have the same weights at the start and after every step, and the same optimizer settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rankproof.gradients.checks.likeness import gap
from rankproof.gradients.checks.steps import ParameterCopies, TrainingRun, TrainingStep
from rankproof.gradients.checks.words import distinct, percent, private_hint
from rankproof.model.grad import GradFinding
from rankproof.text import some
from rankproof.units import name_ranks, plural

# Equal gradients give weights that are equal up to the sketch. A hand-written sum may round otherwise on each rank.
_SAME_GRADIENT, _ROUNDED_GRADIENT = 1e-7, 1e-3


@dataclass(frozen=True)
class ReplicaGap:
    """The two replicas of a parameter that differ most, in its weights or its gradient."""

    held: ParameterCopies
    ranks: tuple[int, int]
    size: float


def widest_gap(held: ParameterCopies, sizes: dict[tuple[int, int], float], tolerance: float) -> ReplicaGap | None:
    """The largest of these pairs' gaps, if it is beyond the tolerance."""
    if not sizes or max(sizes.values()) <= tolerance:
        return None
    worst = max(sizes, key=sizes.__getitem__)
    return ReplicaGap(held, worst, sizes[worst])


def replica_pairs(held: ParameterCopies) -> Iterator[tuple[int, int]]:
    """Each rank with the first that holds the same part."""
    firsts: dict[str, int] = {}
    for rank, copy in held.holders.items():
        if (first := firsts.setdefault(copy.value.part, rank)) != rank:
            yield first, rank


def find_drift(run: TrainingRun) -> GradFinding | None:
    """The first step in which replicas differ, if there is one."""
    rounded = {
        held.name
        for step in run.steps
        for held in step.parameters
        for a, b in replica_pairs(held)
        if held.holders[a].final and held.holders[b].final and gap(held.holders[a].final, held.holders[b].final)
    }
    for step in run.steps:
        if apart := _apart(step, "value", rounded if step.number > 1 else set()):
            return _explain(run, apart, step.number - 1)
        if finding := _settings_differ(step):
            return finding
    # A script may share its update after the step, so the last one is judged only if the earlier ones needed none.
    last, earlier = run.steps[-1], run.steps[:-1]
    if not earlier or any(_apart(step, "after", rounded) for step in earlier):
        return None
    apart = _apart(last, "after", rounded)
    return _explain(run, apart, last.number) if apart else None


def _apart(step: TrainingStep, when: Literal["value", "after"], rounded: set[str]) -> list[ReplicaGap]:
    """The parameters whose replicas differ. Those in `rounded` have had gradients that differ by rounding."""
    found = []
    for held in step.parameters:
        values = {rank: getattr(copy, when) for rank, copy in held.holders.items()}
        sizes = {(a, b): gap(values[a], values[b]) for a, b in replica_pairs(held) if values[a] and values[b]}
        if widest := widest_gap(held, sizes, _ROUNDED_GRADIENT if held.name in rounded else _SAME_GRADIENT):
            found.append(widest)
    return found


def _explain(run: TrainingRun, apart: list[ReplicaGap], made: int) -> GradFinding:
    """The finding for replicas that differ after `made` steps."""
    worst = max(apart, key=lambda found: found.size)
    names = [found.held.name for found in apart]
    idle = [rank for rank in worst.ranks if not worst.held.holders[rank].is_trained]
    skipping = list(filter(run.steps[min(made, len(run.steps) - 1)].has_skipped, worst.ranks))
    if not made:
        cause = "the replicas start from different weights"
        repair = "broadcast rank 0's weights before training, or seed every rank alike; "
        repair += "leave experts and shards out of the all_reduce"
    elif skipping:
        cause, repair = skipped_step(skipping[0], made + 1)
    elif idle:
        cause = f"{name_ranks(idle)} has no optimizer for them, and the update is never shared"
        repair = "after the step, broadcast each parameter from the rank that updates it"
    else:
        cause = "the replicas part, although their gradients agree"
        repair = "look for optimizer state that differs, as after a resume on one rank, and for weights that are "
        repair += "changed at random or on some ranks only"
    sites = distinct(update.site for update in run.steps[max(made, 1) - 1].updates.get(worst.ranks[0], ()))
    when = f"after step {made}" if made else "before the first step"
    return GradFinding(
        kind="weights-differ",
        check="replicas",
        title=f"replicas  step {max(made, 1)}  {plural(len(names), 'parameter')}",
        summary=f"the weights of {some(names)} differ between {name_ranks(worst.ranks)} {when}, "
        f"by up to {percent(worst.size)}: {cause}",
        details=(f"step at {some(sites)}", f"repair: {repair}", *private_hint([found.held for found in apart])),
        step=max(made, 1),
        ranks=worst.ranks,
        parameters=tuple(names),
        sites=sites,
    )


def skipped_step(rank: int, number: int) -> tuple[str, str]:
    """Words for a rank that has skipped an optimizer step: the cause, and the repair."""
    return (
        f"rank {rank} has skipped step {number}, which the others made",
        "decide whether to skip a step on all ranks together, with an all_reduce of the flag",
    )


def _settings_differ(step: TrainingStep) -> GradFinding | None:
    found = [
        (held.name, key, (a, b), (held.holders[a].settings[key], held.holders[b].settings[key]))
        for held in step.parameters
        for a, b in replica_pairs(held)
        for key in held.holders[a].settings
        if repr(held.holders[a].settings[key]) != repr(held.holders[b].settings.get(key, held.holders[a].settings[key]))
    ]
    if not found:
        return None
    _, key, ranks, values = found[0]
    said = (
        f"{', '.join(f'{number:.6g}' for number in value)} on rank {rank}"
        for value, rank in zip(values, ranks, strict=True)
    )
    names, sites = distinct(name for name, *_ in found), distinct(update.site for update in step.updates[ranks[0]])
    return GradFinding(
        kind="settings-differ",
        check="replicas",
        title=f"replicas  step {step.number}  {plural(len(names), 'parameter')}",
        summary=f"the optimizer's {key} is {' and '.join(said)} in step {step.number}, so the replicas' weights part",
        details=(
            f"parameters: {some(names)}",
            f"step at {some(sites)}",
            "repair: step the scheduler on every rank, and drive it by figures that all ranks share",
        ),
        step=step.number,
        ranks=ranks,
        parameters=names,
        sites=sites,
    )
