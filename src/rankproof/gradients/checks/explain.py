"""Puts a fault in the weights into the user's terms."""

from collections.abc import Sequence

from rankproof.gradients.checks.likeness import at_stage
from rankproof.gradients.checks.shares import Microbatch, System
from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.tokens import Counted, Reading
from rankproof.gradients.checks.words import distinct, percent
from rankproof.model.grad import GradFinding, GradKind, Parameter
from rankproof.text import some
from rankproof.units import name_ranks, plural

_MEAN_OF_MEANS = (
    'repair: use reduction="sum", and divide by the tokens of the whole step, over all ranks and microbatches; '
    "where the ranks' gradients are averaged, as in DDP and FSDP, multiply by the number of ranks"
)
# Each mechanism's kind, wording and repair.
_MECHANISMS: dict[str, tuple[GradKind, str, str]] = {
    "ranks twice": (
        "divided-twice",
        "divided by the {ranks} ranks twice",
        "divide once: DDP, FSDP and ReduceOp.AVG already average over the ranks",
    ),
    "ranks never": (
        "not-divided",
        "summed over the {ranks} ranks and never divided by them",
        "divide by the world size once, and do not multiply a local mean by it",
    ),
    "depth never": (
        "not-divided",
        "the means of {depth} microbatches are added up and never divided by {depth}",
        "divide each microbatch's loss by the number of microbatches",
    ),
    "depth twice": (
        "divided-twice",
        "divided by the {depth} microbatches twice",
        "divide once: a trainer may already divide by the accumulation steps",
    ),
    "both never": (
        "not-divided",
        "summed over {ranks} ranks and {depth} microbatches, and divided by neither",
        "divide by the ranks and by the microbatches",
    ),
    "both twice": (
        "divided-twice",
        "divided twice by both the {ranks} ranks and the {depth} microbatches",
        "divide by each once",
    ),
    "join": (
        "finished-rank-counted",
        "{absent} had finished, but still counted in the divisor of {ranks} ranks",
        "divide by the ranks that still have data: with DDP, `model.join(divide_by_initial_world_size=False)`",
    ),
    "loss scale": (
        "loss-scale",
        "the loss scale was not undone before the gradient was clipped or used",
        "call `scaler.unscale_(optimizer)` before clipping, and step through `scaler.step(optimizer)`",
    ),
    "control": (
        "wrong-scale",
        "the tokens' weights total {total:.3g}, and something else on one rank",
        "look for a factor or a divisor that depends on the number of ranks",
    ),
    "": (
        "wrong-scale",
        "the tokens' weights total {total:.3g}, where a mean's total 1",
        "look for a divisor that is not the number of ranks or microbatches of this step, or a constant on the loss",
    ),
}
_SAME_FACTOR = {
    "ranks twice": "dividing by the {depth} microbatches twice would give the same factor",
    "ranks never": "so would adding up the {depth} microbatches' means without dividing by {depth}",
}


def _sites(system: System, names: Sequence[str] | None = None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The lines, and the same as sentences."""
    passes = distinct(each.backward.site for each in system.microbatches)
    forwards = distinct(each.backward.forward_site for each in system.microbatches)
    held = [each for each in system.parameters if names is None or each.name in names]
    scalings = distinct(gradient.scaled_at for each in held for gradient in each.holders.values())
    said = [f"forward at {some(forwards)}"] * bool(forwards) + [f"backward at {some(passes)}"]
    said += [f"gradients rescaled at {some(scalings)}"] * bool(scalings)
    return distinct((*forwards, *passes, *scalings)), ("; ".join(said),)


def _names(system: System) -> tuple[str, ...]:
    """Shares that the derivative has measured hold for every parameter."""
    return tuple(held.name for held in system.parameters or system.step.parameters if held.is_trained)


def _figure(weight: float) -> str:
    rounded = round(weight, 5) + 0.0
    return f"{rounded:.2f}" if rounded >= 0.3 else f"{rounded:.3g}"


def scaled(run: TrainingRun, system: System, reading: Reading) -> GradFinding:
    absent = [trace.rank for trace in run.traces if trace.rank not in system.step.updates]
    cause, depth, ranks = reading.cause, reading.depth, reading.replicas + len(absent)
    if cause.startswith("ranks") and abs(max(reading.total, 1 / reading.total) - ranks) > 0.3:
        ranks = len(run.traces)
    # With as many microbatches as ranks, a loss that reaches the backward pass undivided tells which was missed.
    if cause == "ranks never" and depth == ranks and all(abs(c.mass - 1 / ranks) < 0.01 for c in reading.counted):
        undivided = all(abs(each.term.mass - 1) < 0.01 for each in reading.counted)
        cause = "depth never" if undivided else cause
    kind, wording, repair = _MECHANISMS[cause]
    values = {"ranks": ranks, "depth": depth, "absent": name_ranks(absent), "total": reading.total}
    sites, where = _sites(system)
    also = (_SAME_FACTOR[cause].format(**values),) if cause in _SAME_FACTOR and depth == ranks else ()
    meant = () if cause == "join" else (f"if that factor is meant, say so with --loss-scale {reading.mass:.6g}",)
    size = f"{reading.total:.3f} of" if reading.total < 1 else f"{reading.total:#.4g} times".replace(". ", " ")
    return GradFinding(
        kind=kind,
        check="weights",
        title=f"weights  step {system.step.number}",
        summary=f"every gradient is {size} the right one: {wording.format(**values)}",
        details=(*also, *where, f"repair: {repair}", *meant),
        step=system.step.number,
        ranks=tuple(system.step.updates),
        parameters=_names(system),
        sites=sites,
        scale=reading.total,
    )


def uneven(system: System, reading: Reading, off: float | None, unclipped: bool) -> GradFinding:
    def place(each: Counted) -> str:
        return name_ranks(each.microbatch.ranks) + (
            f" in microbatch {each.microbatch.number + 1}" * (reading.depth > 1)
        )

    light, *_, heavy = sorted(reading.counted, key=lambda each: each.weight)
    masses = [each.mass for each in reading.counted]
    per_rank = {(each.microbatch.ranks, round(each.weight / heavy.weight, 3)) for each in reading.counted}
    gradients = [each for held in system.parameters for each in held.holders.values()]
    clips = distinct(each.clipped_at for each in gradients if at_stage(each, "last read") != each.final)
    kind: GradKind
    if reading.status == "dropped":
        kind, cause = "dropped-microbatch", "a microbatch's gradient is cleared before the step"
        repair = "repair: call zero_grad() once for each optimizer step, not for each microbatch"
    elif clips and unclipped and len({round(each.share / heavy.share, 3) for each in reading.counted}) > 1:
        kind, cause = "clipped-before-reduction", f"each rank clips its own gradient at {some(clips)}"
        repair = "repair: reduce the gradients first, then clip"
    elif max(masses) - min(masses) < 0.02 * max(masses) or (
        len(per_rank) == reading.replicas and len({each.term.tokens for each in reading.counted}) > 1
    ):
        kind, cause, repair = "mean-of-means", "a mean of means over uneven token counts", _MEAN_OF_MEANS
    else:
        kind, cause, repair = "uneven-weights", "the microbatches are not counted alike", _MEAN_OF_MEANS
    sites, where = _sites(system)
    return GradFinding(
        kind=kind,
        check="weights",
        title=f"weights  step {system.step.number}",
        summary=f"tokens on {place(heavy)} weigh {_figure(reading.relative(heavy))}, "
        f"on {place(light)} {_figure(reading.relative(light))}: {cause}",
        details=(
            f"those have {heavy.term.tokens:g} and {light.term.tokens:g} tokens"
            + ("" if off is None else f"; the gradient is {percent(off)} off the whole batch's"),
            *where,
            repair,
        ),
        step=system.step.number,
        ranks=tuple(system.step.updates),
        parameters=_names(system),
        sites=sites,
    )


def some_scaled(run: TrainingRun, system: System, wrong: Sequence[Parameter], certain: bool) -> GradFinding:
    scale = wrong[0].scale
    names = [each.name for each in wrong if abs(each.scale - scale) <= 0.02 * abs(scale)]
    held = [each for each in system.parameters if each.name in names]
    repair: tuple[str, ...]
    kind: GradKind
    if not certain:
        kind, cause, repair = "parameter-scale", "right only if the script rescales them on purpose", ()
    elif not any(each.everywhere for each in held):
        kind = "expert-scale"
        cause = f"they live on {len(held[0].holders)} of the {len(run.traces)} ranks, and are scaled by the wrong group"
        repair = ("repair: divide an expert's gradient by all the ranks that feed the loss, not by those that hold it",)
    else:
        kind, cause = "parameter-scale", "they are not divided by the ranks as the other parameters are"
        repair = ("repair: reduce and divide these gradients once, like the rest",)
    sites, where = _sites(system, names)
    return GradFinding(
        kind=kind,
        check="weights",
        title=f"weights  step {system.step.number}  {plural(len(names), 'parameter')}",
        summary=f"the gradients of {some(names)} are {scale:.3f} times the right ones: {cause}",
        details=(*where, *repair),
        step=system.step.number,
        ranks=tuple(sorted({rank for each in held for rank in each.holders})),
        parameters=tuple(names),
        sites=sites,
        scale=scale,
    )


def stale(system: System, kept: float) -> GradFinding:
    sites = distinct(update.site for updates in system.step.updates.values() for update in updates)
    return GradFinding(
        kind="not-zeroed",
        check="weights",
        title=f"weights  step {system.step.number}",
        summary=f"the gradient still holds {kept:.3f} of the previous step's, whose tokens therefore count again",
        details=(f"step at {some(sites)}", "repair: call zero_grad() after each optimizer step"),
        step=system.step.number,
        ranks=tuple(system.step.updates),
        parameters=_names(system),
        sites=sites,
    )


def leaked(system: System, passes: Sequence[Microbatch]) -> GradFinding:
    sites = distinct(batch.backward.site for batch in passes)
    return GradFinding(
        kind="not-zeroed",
        check="weights",
        title=f"weights  step {system.step.number}",
        summary=f"the gradients of {some(_names(system), 2)} still hold another optimizer's loss, from {some(sites)}",
        details=("repair: call this optimizer's zero_grad() just before its own backward pass",),
        step=system.step.number,
        ranks=tuple(system.step.updates),
        parameters=_names(system),
        sites=sites,
    )
