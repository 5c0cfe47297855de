"""The replicas check: ranks that hold the same parameter must give their optimizers the same gradient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rankproof.gradients.checks.shares import compare, fit, systems
from rankproof.gradients.checks.steps import ParameterCopies, Stage, TrainingRun, TrainingStep, at_stage, gap
from rankproof.gradients.checks.words import distinct, percent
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


@dataclass(frozen=True)
class _Difference:
    held: ParameterCopies
    ranks: tuple[int, int]
    size: float


def _pairs(held: ParameterCopies) -> Iterator[tuple[int, int]]:
    firsts: dict[str, int] = {}
    for rank, each in held.holders.items():
        summand = each.final is not None and "+" in each.final.part
        if not summand and firsts.setdefault(each.final.part if each.final else each.value.part, rank) != rank:
            yield firsts[each.final.part if each.final else each.value.part], rank


def _differences(step: TrainingStep, stage: Stage) -> list[_Difference]:
    found = []
    for held in step.parameters:
        sizes = {
            (a, b): gap(at_stage(held.holders[a], stage), at_stage(held.holders[b], stage)) for a, b in _pairs(held)
        }
        # Reductions give every rank the same bits; a hand-written sum in each rank's own order may round differently.
        if sizes and max(sizes.values()) > max(1e-4, 2 * held.any.eps):
            worst = max(sizes, key=sizes.__getitem__)
            found.append(_Difference(held, worst, sizes[worst]))
    return found


def check_replicas(run: TrainingRun) -> CheckOutcome:
    compared = {held.name for step in run.steps for held in step.parameters if any(_pairs(held))}
    warnings = (_assumed_private(run.assumed_private),) if run.assumed_private else ()
    findings = list(_started_apart(run))
    if not compared and not findings:
        return replace(not_applied("replicas", "no parameter has a copy on another rank"), warnings=warnings)
    for step in run.steps:
        if differences := _differences(step, "final"):
            if _weights_rejoin(run, step, differences):
                reason = "the ranks average their weights after the step, not their gradients before it"
                return not_applied("replicas", reason)
            findings.append(_explain(step, differences))
            break
    detail = f"{plural(len(compared), 'parameter')} compared between ranks in {plural(len(run.steps), 'step')}"
    return CheckOutcome("replicas", detail, findings=tuple(findings), warnings=warnings)


def disagree(run: TrainingRun) -> bool:
    return any(_differences(step, "final") for step in run.steps)


def _weights_rejoin(run: TrainingRun, step: TrainingStep, differences: list[_Difference]) -> bool:
    """Local SGD: the weights move, and are equal again later."""
    start = {each.held.name: each.held.any.value for each in differences}
    for later in run.steps[step.number :]:
        held = [each for each in later.parameters if each.name in start and len(each.holders) > 1]
        equal = all(each.holders[a].value == each.holders[b].value for each in held for a, b in _pairs(each))
        if held and equal and all(gap(each.any.value, start[each.name]) > 1e-5 for each in held):
            return True
    return False


def _explain(step: TrainingStep, differences: list[_Difference]) -> GradFinding:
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
    if not _differences(step, "last read"):
        kind, cause = (
            "clipped-unevenly",
            f"the copies agree until they are clipped, {_factors(worst)}, so replicas drift",
        )
        repair = "clip on every rank, by one norm of the whole model that all of them share"
        sites = distinct(each.clipped_at for each in gradients)
        where = f"clipped at {some(sites)}"
    elif modes:
        kind, cause, repair = _DDP_CAUSES[modes[0]]
    else:
        kind, cause, repair = _from_shares(step, worst)
    every = len(names) == sum(held.any.final is not None for held in step.parameters)
    return GradFinding(
        kind=kind,
        check="replicas",
        title=f"replicas  step {step.number}  {plural(len(names), 'parameter')}",
        summary=f"{'every gradient differs' if every else f'the gradients of {some(names)} differ'} between "
        f"{name_ranks(worst.ranks)}, by up to {percent(worst.size)}: {cause}",
        details=(f"worst: {worst.held.name}", *([where] if sites else []), f"repair: {repair}"),
        step=step.number,
        ranks=worst.ranks,
        parameters=tuple(names),
        sites=sites,
    )


def _factors(difference: _Difference) -> str:
    said = []
    for rank in difference.ranks:
        each = difference.held.holders[rank]
        before = at_stage(each, "last read")
        factor = compare(each.final.vector, before.vector)[0] if each.final and before else 0.0
        said.append(f"not at all on rank {rank}" if each.final == before else f"by {factor:.3f} on rank {rank}")
    return " and ".join(said)


def _from_shares(step: TrainingStep, worst: _Difference) -> tuple[GradKind, str, str]:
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


def _started_apart(run: TrainingRun) -> Iterator[GradFinding]:
    """Parameters of one name that get one averaged gradient are copies, whatever their values."""
    seen: dict[tuple[object, bytes], ParameterCopies] = {}
    names = []
    for held in run.steps[0].parameters if run.steps else ():
        each = held.any
        reduced = each.final and len(each.final.data) > 4 and each.final.vector.any() and not each.final.part
        if each.final and reduced and seen.setdefault((each.name, each.final.data), held).any.local != each.local:
            names.append(run.label(each.name))
    if names:
        yield GradFinding(
            kind="weights-differ",
            check="replicas",
            title="replicas  step 1",
            summary=f"the gradients of {some(distinct(names))} are averaged over ranks whose weights for them differ",
            details=(
                "repair: broadcast rank 0's weights before training, or seed every rank alike; "
                "leave experts and shards out of the all_reduce",
            ),
            step=1,
            parameters=distinct(names),
        )


def _assumed_private(names: list[str]) -> GradFinding:
    return GradFinding(
        kind="taken-for-experts",
        check="replicas",
        title="replicas",
        summary=f"{some(names)} start equal on the ranks but get different gradients, "
        "which is right only for experts and shards",
        details=("if they are meant as copies, all_reduce their gradients",),
        parameters=tuple(names),
    )
