"""The replicas check: ranks that hold the same parameter must have the same gradient and weights for it."""

from collections.abc import Iterator

import numpy as np

from rankproof.gradients.checks.drift import ReplicaGap, find_drift, replica_pairs, skipped_step, widest_gap
from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.exchanges import is_summed
from rankproof.gradients.checks.likeness import Stage, at_stage, gap
from rankproof.gradients.checks.shares import EXPLAINED, compare, fit, systems
from rankproof.gradients.checks.steps import ParameterCopies, TrainingRun, TrainingStep
from rankproof.gradients.checks.words import distinct, percent, private_hint
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, GradKind
from rankproof.text import some
from rankproof.units import name_ranks, plural

_DDP_CAUSES: dict[str, tuple[GradKind, str, str]] = {
    "bypassed": (
        "not-reduced",
        "no all_reduce at all, because the forward pass bypasses the DDP wrapper",
        "call the wrapper, `model(x)`, not `model.module(x)` or the model that it wraps",
    ),
    "late": (
        "microbatch-not-reduced",
        "the last microbatch stays local, because the sync flag is set after the forward pass",
        "set `require_backward_grad_sync`, or leave `no_sync()`, before the forward pass, which is where DDP reads it",
    ),
    "no_sync": (
        "microbatch-not-reduced",
        "the last microbatch stays local, because its forward pass ran with the sync flag off",
        "run the last microbatch of each step, forward pass and all, outside `no_sync()`",
    ),
}


def _pairs(held: ParameterCopies) -> Iterator[tuple[int, int]]:
    firsts: dict[str, int] = {}
    for rank, each in held.holders.items():
        summand = each.final is not None and "+" in each.final.part
        if (
            each.is_trained
            and not summand
            and firsts.setdefault(each.final.part if each.final else each.value.part, rank) != rank
        ):
            yield firsts[each.final.part if each.final else each.value.part], rank


def _differences(step: TrainingStep, stage: Stage) -> list[ReplicaGap]:
    found = []
    for held in step.parameters:
        sizes = {
            (a, b): gap(at_stage(held.holders[a], stage), at_stage(held.holders[b], stage)) for a, b in _pairs(held)
        }
        # Reductions give every rank the same bits; a hand-written sum in each rank's own order may round differently.
        if widest := widest_gap(held, sizes, max(1e-4, 2 * held.any.eps)):
            found.append(widest)
    return found


def check_replicas(evidence: Evidence) -> CheckOutcome:
    run = evidence.run
    compared = {held.name for step in run.steps for held in step.parameters if any(replica_pairs(held))}
    if not compared:
        return not_applied("replicas", "no parameter has a copy on another rank")
    detail = f"{plural(len(compared), 'parameter')} compared between ranks in {plural(len(run.steps), 'step')}"
    drift = find_drift(run)
    for step in run.steps[: drift.step if drift else None]:
        if differences := _differences(step, "final"):
            if _weights_rejoin(run, step, differences):
                return not_applied("replicas", "the ranks even out their weights, and not their gradients")
            return CheckOutcome("replicas", detail, findings=(_explain(run, step, differences),))
    return CheckOutcome("replicas", detail, findings=(drift,) if drift else (), steps=len(run.steps))


def disagree(run: TrainingRun) -> bool:
    return any(_differences(step, "final") for step in run.steps)


def _weights_rejoin(run: TrainingRun, step: TrainingStep, differences: list[ReplicaGap]) -> bool:
    """Local SGD: the weights move, and are equal again later. With no sum, one rank's update has replaced the rest."""
    if not is_summed(run.traces[0].calls):
        return False
    start = {each.held.name: each.held.any.value for each in differences}
    for later in run.steps[step.number :]:
        held = [each for each in later.parameters if each.name in start and len(each.holders) > 1]
        equal = all(each.holders[a].value == each.holders[b].value for each in held for a, b in _pairs(each))
        if held and equal and all(gap(each.any.value, start[each.name]) > 1e-5 for each in held):
            return True
    return False


def _explain(run: TrainingRun, step: TrainingStep, differences: list[ReplicaGap]) -> GradFinding:
    worst = max(differences, key=lambda each: each.size)
    names = [each.held.name for each in differences]
    gradients = [gradient for each in differences for gradient in each.held.holders.values()]
    lasts = [
        step.backwards[r][i]
        for r, g in worst.held.holders.items()
        if (i := max(g.local, default=0)) in step.backwards[r]
    ]
    sites = distinct(site for each in lasts for site in (each.forward_site, each.site))
    where = f"forward and backward at {some(sites)}"
    modes = [each.ddp for each in lasts if each.ddp in _DDP_CAUSES and worst.held.any.managed == "ddp"]
    kind: GradKind
    agreed_earlier = not _differences(step, "last read")
    if agreed_earlier and not _is_rescaled(worst):
        kind, cause = "replicas-differ", "the copies agree after the reduction, and each rank then changes its own"
        repair = "change gradients alike on every rank, with one seed for any noise, or before the reduction"
    elif agreed_earlier:
        kind, cause = (
            "clipped-unevenly",
            f"the copies agree until they are clipped, {_factors(worst)}, so replicas drift",
        )
        repair = "clip on every rank, by one norm of the whole model that all of them share"
        sites = distinct(each.clipped_at for each in gradients)
        where = f"clipped at {some(sites)}"
    elif modes:
        kind, cause, repair = _DDP_CAUSES[modes[0]]
    elif skipping := list(filter(step.has_skipped, worst.ranks)):
        kind = "weights-differ"
        cause, repair = skipped_step(skipping[0], step.number)
    elif group := _reduced_apart(run, worst):
        within = f"only within {name_ranks(group)}" if len(group) > 1 else "in a group of itself alone"
        kind, cause = "not-reduced", f"rank {worst.ranks[0]} reduces its gradients {within}"
        repair = "reduce over a group of all the ranks that hold a copy: check the process group that is passed"
    else:
        kind, cause, repair = _from_shares(step, worst)
    if (
        kind == "replicas-differ"
        and run.topology.exchanges.links(*worst.ranks)
        and len({last.inputs for last in lasts}) > 1
    ):
        cause += "; these ranks compute one forward pass, but from different inputs"
        repair = f"if they are tensor-parallel, give them the same batch; otherwise {repair}"
    every = len(names) == sum(held.any.final is not None for held in step.parameters)
    return GradFinding(
        kind=kind,
        check="replicas",
        title=f"replicas  step {step.number}  {plural(len(names), 'parameter')}",
        summary=f"{'every gradient differs' if every else f'the gradients of {some(names)} differ'} between "
        f"{name_ranks(worst.ranks)}, by up to {percent(worst.size)}: {cause}",
        details=(
            f"worst: {worst.held.name}",
            *([where] if sites else []),
            f"repair: {repair}",
            *private_hint([found.held for found in differences]),
        ),
        step=step.number,
        ranks=worst.ranks,
        parameters=tuple(names),
        sites=sites,
    )


def _reduced_apart(run: TrainingRun, difference: ReplicaGap) -> list[int]:
    """The ranks that the first of two replicas reduces this gradient with, if the second is not among them."""
    a, b = difference.ranks
    copy = difference.held.holders[a]
    calls = (call for call in run.traces[a].calls if copy.name in call.slots)
    partners = {rank for call in calls for rank in call.members}
    if copy.managed == "ddp":
        partners.update(copy.mesh)
    return [] if b in partners else sorted(partners)


def _is_rescaled(difference: ReplicaGap) -> bool:
    """Whether each rank has only multiplied its gradient since it last measured it."""
    copies = [difference.held.holders[rank] for rank in difference.ranks]
    pairs = [(copy.final, at_stage(copy, "last read")) for copy in copies]
    return all(compare(final.vector, before.vector)[1] < EXPLAINED for final, before in pairs if final and before)


def _factors(difference: ReplicaGap) -> str:
    said = []
    for rank in difference.ranks:
        each = difference.held.holders[rank]
        before = at_stage(each, "last read")
        factor = compare(each.final.vector, before.vector)[0] if each.final and before else 0.0
        said.append(f"not at all on rank {rank}" if each.final == before else f"by {factor:.3f} on rank {rank}")
    return " and ".join(said)


def _from_shares(step: TrainingStep, worst: ReplicaGap) -> tuple[GradKind, str, str]:
    """Which microbatches reached one rank's gradient."""
    rank = next(rank for rank in worst.ranks if worst.held.holders[rank].final)
    a, b = (at_stage(worst.held.holders[each], "last read") for each in worst.ranks)
    repair = "all_reduce every replicated gradient after the last backward pass, and wait for it before the step"
    if a and b and (fitted := compare(b.vector, a.vector))[1] < 1e-3 and len(a.vector) > 1:
        cause = f"rank {worst.ranks[1]}'s is {fitted[0]:.3f} of rank {worst.ranks[0]}'s, so replicas drift"
        return "scaled-unevenly", cause, "scale and clip by the same factor on every rank"
    goal = at_stage(worst.held.holders[rank], "last read")
    own = [piece.vector for piece in worst.held.holders[rank].local.values()]
    if goal and own and compare(goal.vector, np.sum(own, axis=0))[1] < 1e-3:
        return "not-reduced", "each rank keeps its own gradient, with no all_reduce", repair
    for system in systems(step):
        for held, source in zip(system.parameters, system.sources, strict=True):
            if held is not worst.held or goal is None:
                continue
            with np.errstate(all="ignore"):
                found = fit([source], [goal.vector], [True])
            if found is None or not found.holds:
                continue
            others = [(m, s) for m, s in zip(system.microbatches, found.shares, strict=True) if rank not in m.ranks]
            missing = [m for m, share in others if abs(share) < 0.01 * max(abs(found.shares))]
            if missing:
                numbers = some(sorted({str(each.number + 1) for each in missing}))
                return "microbatch-not-reduced", f"microbatch {numbers} stays local", repair
    return "replicas-differ", "the replicas drift apart", repair
