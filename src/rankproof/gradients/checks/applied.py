"""Whether each gradient that a backward pass makes is applied, and applied once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rankproof.gradients.checks.likeness import gap
from rankproof.gradients.checks.steps import ParameterCopies, TrainingRun, TrainingStep
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.records import Name, Update, Watcher
from rankproof.model.grad import GradFinding, GradKind
from rankproof.text import some
from rankproof.units import plural

_Reductions = dict[tuple[int, Name], list[int]]
"""For a rank and a parameter, the backward passes in or after which a collective carried its gradient."""
_SYNC = (
    "call `set_requires_gradient_sync(True)` before each step's last microbatch, on every module that it was off for"
)


def application_failures(run: TrainingRun) -> tuple[GradFinding, ...]:
    """Gradients that FSDP leaves unreduced, and parameters that an optimizer lists twice."""
    # Compiled code hides its reductions, so that every gradient would seem to wait for one.
    has_reduced = any(call.via == "FSDP" and call.slots for trace in run.traces for call in trace.calls)
    # A step in which FSDP delivers nothing may lie within an accumulation that outlasts the run.
    steps = list(filter(_has_fsdp_gradient, run.steps)) if has_reduced else []
    return tuple(filter(None, (_find_unreduced(run, steps), _find_listed_twice(run))))


def application_warnings(run: TrainingRun) -> tuple[GradFinding, ...]:
    """Gradients that are cleared, in no optimizer, or stepped on twice. A script may mean any of these."""
    lost = _find_unreduced(run, run.steps) or _find_discarded(run)
    return tuple(filter(None, (lost, _find_replaced(run), _find_stepped_twice(run))))


def _has_fsdp_gradient(step: TrainingStep) -> bool:
    return any(held.any.managed == "fsdp" and held.has_gradient for held in step.parameters)


def _find_unreduced(run: TrainingRun, steps: Sequence[TrainingStep]) -> GradFinding | None:
    """FSDP2 keeps a gradient from the optimizer until it has reduced it.

    A step that finds no gradient at all does no harm, if a later one does: the script is accumulating.
    """
    if any(fault.watcher is Watcher.FSDP for trace in run.traces for fault in trace.faults):
        return None
    reductions: _Reductions = defaultdict(list)
    for trace in run.traces:
        for call in trace.calls:
            for name in call.slots:
                reductions[trace.rank, name].append(call.passes)
    for step in reversed(steps):
        waiting = [held for held in step.parameters if _awaits_reduction(step, held, reductions)]
        if starved := [held.name for held in waiting if held.name in run.discarded]:
            summary = f"FSDP leaves the gradients of {some(starved)} unreduced, so the optimizer gets none"
            repair = f"{_SYNC}; if they are meant to sync less often than every {len(run.steps)} steps, raise --steps"
            return _finding("not-reduced", step, starved, summary, repair)
        # A compiled backward pass hides which parameters its reductions carry.
        traced = [held for held in waiting if any((rank, held.any.name) in reductions for rank in held.holders)]
        if late := [held.name for held in traced if held.has_gradient]:
            summary = f"the last microbatch is missing from the gradients of {some(late)}, because FSDP's sync is off"
            return _finding("microbatch-not-reduced", step, late, summary, _SYNC)
    return None


def _awaits_reduction(step: TrainingStep, held: ParameterCopies, reductions: _Reductions) -> bool:
    """Whether a step finds one of FSDP2's parameters with a backward pass that no reduction has followed."""
    if held.any.managed != "fsdp" or len(held.any.mesh) < 2 or not held.is_trained:
        return False
    for rank, copy in held.holders.items():
        passes = step.backwards[rank]
        last = max((index for index in copy.local if index in passes and passes[index].accumulates), default=0)
        if last and not any(last <= at <= step.updates[rank][0].passes for at in reductions.get((rank, copy.name), ())):
            return True
    return False


def _find_listed_twice(run: TrainingRun) -> GradFinding | None:
    for step in run.steps:
        trained = [held for held in step.parameters if held.has_gradient]
        if names := [held.name for held in trained if any(copy.listings > 1 for copy in held.holders.values())]:
            return _finding(
                "applied-twice",
                step,
                names,
                f"the optimizer lists {some(names)} more than once, and applies the gradient each time",
                "list each parameter once; a tied weight belongs to the parameters() of every module that shares it",
            )
    return None


def _find_discarded(run: TrainingRun) -> GradFinding | None:
    names = list(run.discarded)
    if not names:
        return None
    applied = (
        step.number for step in run.steps for held in step.parameters if held.name in names and held.has_gradient
    )
    since = 1 + max(applied, default=0)
    return _finding(
        "gradient-discarded",
        run.steps[since - 1],
        names,
        f"the backward passes give gradients to {some(names)}, but the optimizer finds none from step {since} on",
        "look for what clears them between backward() and step(); to freeze them, use requires_grad_(False); "
        "if they start to train later, raise --steps",
    )


def _find_replaced(run: TrainingRun) -> GradFinding | None:
    """Layers that were replaced after the optimizer was built. Master weights differ in that their layers change."""
    first, last = run.steps[0], run.steps[-1]
    idle = run.optimized - run.trained
    orphans = [held for held in first.parameters if held.name in idle and not held.any.name.path]
    values = {held.name: held.any.value for held in last.parameters}
    untrained = [held for held in first.parameters if not held.is_trained and held.name in first.above_noise]
    names = [held.name for held in untrained if values.get(held.name) == held.any.value]
    if first is last or not orphans or not names:
        return None
    return _finding(
        "gradient-discarded",
        first,
        names,
        f"no optimizer holds {some(names)}, which get gradients; it holds {plural(len(orphans), 'tensor')} "
        "that no model has",
        "build the optimizer after the last change to the model, such as a new head or a wrapper",
    )


def _find_stepped_twice(run: TrainingRun) -> GradFinding | None:
    for step in run.steps:
        if names := distinct(name for updates in step.updates.values() for name in _stepped_twice(run, updates)):
            return _finding(
                "applied-twice",
                step,
                names,
                f"two optimizer steps are given one gradient of {some(names)}, with no backward pass between them",
                "give each parameter to one optimizer, and step that once for each gradient",
            )
    return None


def _stepped_twice(run: TrainingRun, updates: Sequence[Update]) -> Iterator[str]:
    """The parameters that several of one rank's updates find with the same gradient."""
    gradients = (gradient for update in updates for gradient in update.gradients if gap(gradient.final, None))
    counts = Counter((gradient.name, gradient.final) for gradient in gradients)
    return (run.label(name) for (name, _), count in counts.items() if count > 1)


def _finding(kind: GradKind, step: TrainingStep, names: Sequence[str], summary: str, repair: str) -> GradFinding:
    sites = distinct(update.site for updates in step.updates.values() for update in updates)
    return GradFinding(
        kind=kind,
        check="weights",
        title=f"weights  step {step.number}  {plural(len(names), 'parameter')}",
        summary=summary,
        details=(f"step at {some(sites)}", f"repair: {repair}"),
        step=step.number,
        ranks=tuple(step.updates),
        parameters=tuple(names),
        sites=sites,
    )
