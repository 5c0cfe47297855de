"""Lines the ranks' optimizer steps up, with each parameter's copies and shards side by side."""

from collections import Counter, defaultdict
from collections.abc import Callable, KeysView, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from rankproof.gradients.checks.likeness import Stage, at_stage, cluster, gap, is_finite, norm
from rankproof.gradients.checks.topology import Copy, Holding, Topology
from rankproof.gradients.records import Backward, Gradient, Hazard, Name, Sketch, Trace, Update, Vector

# A gradient this far below the step's largest may be rounding, as a bias's before BatchNorm is, which 16 bits lose.
_NOISE = 1e-4


@dataclass(frozen=True)
class ParameterCopies:
    """One parameter, with each rank's copy or shard of it in one step."""

    name: str
    holders: dict[int, Gradient]
    everywhere: bool
    holding: Holding

    @property
    def any(self) -> Gradient:
        return next(iter(self.holders.values()))

    @property
    def is_trained(self) -> bool:
        return any(gradient.is_trained for gradient in self.holders.values())

    @property
    def has_gradient(self) -> bool:
        return any(gap(gradient.final, None) for gradient in self.holders.values())

    def whole(self, piece_of: Callable[[Gradient], Sketch | None]) -> Vector | None:
        parts = {piece.part: piece for each in reversed(self.holders.values()) if (piece := piece_of(each))}
        return np.sum([piece.vector for piece in parts.values()], axis=0) if parts else None

    def gradient(self, stage: Stage) -> Vector | None:
        """One rank may measure a gradient for all that hold a copy of it."""
        measured = {each.value.part for each in self.holders.values() if at_stage(each, stage) != each.final}

        def piece_of(each: Gradient) -> Sketch | None:
            piece = at_stage(each, stage)
            return None if each.value.part in measured and piece == each.final else piece

        return self.whole(piece_of)


@dataclass(frozen=True)
class TrainingStep:
    number: int
    updates: dict[int, list[Update]]
    parameters: list[ParameterCopies]
    backwards: dict[int, dict[int, Backward]]
    earlier_passes: dict[int, int]
    """How many backward passes each rank had made at its previous step."""

    def passes(self, rank: int) -> list[Backward]:
        """A rank's backward passes since its previous step."""
        indices = range(self.earlier_passes[rank] + 1, self.updates[rank][0].passes + 1)
        return [self.backwards[rank][index] for index in indices if index in self.backwards[rank]]

    def has_skipped(self, rank: int) -> bool:
        """Whether a rank has left out a step that another made. Under DDP's join that is no fault."""
        firsts = [updates[0] for updates in self.updates.values()]
        if rank not in self.updates or any(update.join for update in firsts):
            return False
        own = self.updates[rank][0]
        has_fewer_steps = any(own.round < other.round for other in firsts)
        # If it skipped its first step, the steps are paired by number. More passes alone may be more microbatches.
        comes_later = any(own.passes > other.passes and own.mark > other.mark for other in firsts)
        return has_fewer_steps or comes_later

    @cached_property
    def above_noise(self) -> set[str]:
        """The parameters to which a backward pass gave a gradient that is more than rounding."""
        sizes = {held.name: self._largest_local(held) for held in self.parameters}
        floor = _NOISE * max(sizes.values(), default=0.0)
        return {name for name, size in sizes.items() if size > floor}

    def lost_gradients(self) -> list[str]:
        """The parameters that a backward pass gave a gradient, and for which the optimizer found none or zeros."""
        given = [held for held in self.parameters if held.is_trained and held.name in self.above_noise]
        # Unlike in `has_gradient`, a NaN counts: it has arrived.
        return [held.name for held in given if not any(c.final and c.final.vector.any() for c in held.holders.values())]

    def _largest_local(self, held: ParameterCopies) -> float:
        sizes = (
            norm(piece.vector)
            for rank, copy in held.holders.items()
            for index, piece in copy.local.items()
            if index in self.backwards[rank] and is_finite(piece)
        )
        return max(sizes, default=0.0)


@dataclass(frozen=True)
class TrainingRun:
    traces: Sequence[Trace]
    steps: list[TrainingStep]
    topology: Topology
    label: Callable[[Name], str]
    """A parameter's name in a report, which leaves out the model's if there is only one."""
    reduces_in_step: bool
    """Whether an optimizer reduces the gradients itself. They then stand here as the mean of the ranks' own."""

    @property
    def optimized(self) -> set[str]:
        """The parameters that an optimizer holds."""
        return {
            held.name for step in self.steps for held in step.parameters if held.is_trained and 0 not in held.any.shape
        }

    @property
    def trained(self) -> set[str]:
        """The parameters that got a gradient and a step."""
        return {held.name for step in self.steps for held in step.parameters if held.has_gradient}

    @cached_property
    def hazards(self) -> list[tuple[int, Backward, Hazard]]:
        """Each hazard, with its rank and its backward pass."""
        passes = ((trace.rank, backward) for trace in self.traces for backward in trace.training_passes.values())
        return [(rank, backward, backward.hazard) for rank, backward in passes if backward.hazard]

    @cached_property
    def discarded(self) -> KeysView[str]:
        """The parameters that get gradients, which have stopped reaching their optimizer or never did.

        One that has had a gradient must have lost more since than it ever lost in a row before, and at least two.
        """
        lost: Counter[str] = Counter()
        allowed: dict[str, int] = {}  # Only of those that have had a gradient.
        for step in self.steps:
            lost.update(step.lost_gradients())
            for name in (held.name for held in step.parameters if held.has_gradient):
                allowed[name] = max(allowed.get(name, 1), lost.pop(name, 0))
        return dict.fromkeys(name for name in lost if name not in allowed or lost[name] > allowed[name]).keys()


def line_up(traces: Sequence[Trace], private: Sequence[str] = ()) -> TrainingRun:
    """Match the ranks' steps and parameters with each other. `private` has the patterns of `--private`."""
    owners = [{held.name.owner for up in trace.updates for held in up.gradients if held.name.path} for trace in traces]
    is_one_model = all(len(names) <= 1 for names in owners)

    def label(name: Name) -> str:
        return name.path if is_one_model and name.path else str(name)

    rounds = _rounds(traces)
    copies: dict[tuple[int, str], Copy] = {}
    for number, updates in enumerate(rounds, start=1):
        for rank, own in updates.items():
            for gradient in (gradient for update in own for gradient in update.gradients):
                name = label(gradient.name)
                copies.setdefault((rank, name), Copy(rank, name)).steps.setdefault(number, gradient)
    reduces_in_step = _apply_reductions_in_steps(traces, rounds, copies, label)
    topology = Topology(traces, list(copies.values()), private)
    training = [trace.training_passes for trace in traces]
    steps, passes = [], dict.fromkeys(range(len(traces)), 0)
    for number, updates in enumerate(rounds, start=1):
        parameters = [held for holding in topology.holdings if (held := _in_step(holding, number, len(traces)))]
        backwards = {rank: training[rank] for rank in updates}
        steps.append(TrainingStep(number, updates, parameters, backwards, passes))
        passes = passes | {rank: own[0].passes for rank, own in updates.items()}
    return TrainingRun(traces, steps, topology, label, reduces_in_step)


def _in_step(holding: Holding, number: int, ranks: int) -> ParameterCopies | None:
    """None if the step lacks the parameter, or one of its shards."""
    present = {copy.rank: copy.steps[number] for copy in holding.copies if number in copy.steps}
    is_sharded = any(gradient.value.part for gradient in present.values())
    if not present or (is_sharded and len(present) < len(holding.copies)):
        return None
    return ParameterCopies(holding.label, present, len(holding.copies) == ranks, holding)


def _apply_reductions_in_steps(
    traces: Sequence[Trace],
    rounds: Sequence[dict[int, list[Update]]],
    copies: dict[tuple[int, str], Copy],
    label: Callable[[Name], str],
) -> bool:
    """Replace each gradient that its optimizer goes on to reduce by the group's mean. Returns whether there is one."""
    numbers = {
        (rank, own[0].passes): number for number, updates in enumerate(rounds, 1) for rank, own in updates.items()
    }
    reduced = {
        (numbers[trace.rank, call.passes], label(name), call.members)
        for trace in traces
        for call in trace.calls
        if call.phase == "step" and call.reduction in ("sum", "avg", "") and (trace.rank, call.passes) in numbers
        for name in call.slots
    }
    for number, name, members in sorted(reduced):
        group = [copy for rank in members if (copy := copies.get((rank, name))) and number in copy.steps]
        finals = [final for copy in group if (final := copy.steps[number].final)]
        if len(finals) == len(members) and len({(final.part, len(final.data)) for final in finals}) == 1:
            mean = np.mean([final.vector for final in finals], axis=0).astype(np.float32)
            for copy in group:
                copy.steps[number] = replace(copy.steps[number], final=Sketch(finals[0].part, mean.tobytes()), reads=())
    return bool(reduced)


def _rounds(traces: Sequence[Trace]) -> list[dict[int, list[Update]]]:
    """Under join a rank sits out steps, so steps are matched by the collectives before them where that is possible."""
    own = [cluster(trace.updates, lambda a, b: a.round == b.round) for trace in traces]
    marks = [[updates[0].mark for updates in rounds] for rounds in own]
    by_mark = all(len(set(each)) == len(each) for each in marks) and len({each[0] for each in marks if each}) == 1
    merged: dict[int, dict[int, list[Update]]] = defaultdict(dict)
    for rank, rounds in enumerate(own):
        for index, updates in enumerate(rounds):
            merged[updates[0].mark if by_mark else index][rank] = updates

    def is_complete(updates: dict[int, list[Update]]) -> bool:
        joining = any(update.join for each in updates.values() for update in each)
        absent = [trace for trace in traces if trace.rank not in updates]
        return all(
            trace.ending == "finished" or (joining and by_mark and trace.ending != "crashed") for trace in absent
        )

    return [merged[key] for key in sorted(merged) if is_complete(merged[key])]
