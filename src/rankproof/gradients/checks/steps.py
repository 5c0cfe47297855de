"""Lines the ranks' optimizer steps up, and works out which ranks hold the same parameter or share a batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from rankproof.gradients.records import Backward, Gradient, Name, Sketch, Trace, Update, Vector
from rankproof.units import name_ranks

T = TypeVar("T")
Stage = Literal["final", "last read", "first read"]
"""The gradient as the optimizer got it, or as it was when the script measured it and then changed it."""

_MOVES_ACTIVATIONS = ("all_to_all", "send", "recv", "scatter", "reduce_scatter")


@dataclass(frozen=True)
class ParameterCopies:
    """One parameter, with each rank's copy or shard of it in one step."""

    name: str
    holders: dict[int, Gradient]
    everywhere: bool

    @property
    def any(self) -> Gradient:
        return next(iter(self.holders.values()))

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


@dataclass
class TrainingRun:
    traces: Sequence[Trace]
    steps: list[TrainingStep] = field(default_factory=list)
    one_model: bool = True
    exchanges: bool = False
    """Activations pass between ranks by the script's own collectives."""
    assumed_private: list[str] = field(default_factory=list)

    def label(self, name: Name) -> str:
        return name.path if self.one_model and name.path else str(name)


def at_stage(gradient: Gradient, stage: Stage) -> Sketch | None:
    earlier = [] if stage == "final" else [piece for piece in gradient.reads if piece != gradient.final]
    return earlier[-1 if stage == "last read" else 0] if earlier and gradient.final else gradient.final


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def gap(first: Sketch | None, second: Sketch | None) -> float:
    """Their distance over the larger's size. A missing gradient is a zero one."""
    if first == second:
        return 0.0
    a, b = (np.zeros(1) if piece is None else piece.vector for piece in (first, second))
    size = max(norm(a), norm(b))
    return norm(a - b) / size if size and math.isfinite(size) else 0.0


def cluster(items: Iterable[T], alike: Callable[[T, T], bool]) -> list[list[T]]:
    groups: list[list[T]] = []
    for item in items:
        home = next((group for group in groups if alike(group[0], item)), None)
        if home is None:
            groups.append([item])
        else:
            home.append(item)
    return groups


def line_up(traces: Sequence[Trace]) -> TrainingRun:
    owners = [{each.name.owner for up in trace.updates for each in up.gradients if each.name.path} for trace in traces]
    run = TrainingRun(traces, one_model=all(len(each) <= 1 for each in owners))
    run.exchanges = any(
        call.via == "autograd" or (call.op in _MOVES_ACTIVATIONS and call.via not in ("FSDP", "DTensor"))
        for trace in traces
        for call in trace.calls
    )
    rounds = _rounds(traces)
    history: dict[str, list[dict[int, Gradient]]] = defaultdict(list)
    by_step = []
    for updates in rounds:
        found: dict[str, dict[int, Gradient]] = defaultdict(dict)
        for rank, each in updates.items():
            for gradient in (gradient for update in each for gradient in update.gradients):
                found[run.label(gradient.name)].setdefault(rank, gradient)
        by_step.append(found)
        for name, holders in found.items():
            history[name].append(holders)
    copies = _copies(run, history)
    for number, (updates, found) in enumerate(zip(rounds, by_step, strict=True), start=1):
        parameters = []
        for name, holders in found.items():
            for ranks in copies[name]:
                present = {rank: holders[rank] for rank in ranks if rank in holders}
                sharded = any(each.value.part for each in present.values())
                if present and (len(present) == len(ranks) or not sharded):
                    label = name if len(copies[name]) == 1 else f"{name} on {name_ranks(ranks)}"
                    parameters.append(ParameterCopies(label, present, len(ranks) == len(traces)))
        run.steps.append(TrainingStep(number, updates, parameters, {rank: traces[rank].backwards for rank in updates}))
    return run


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


def _copies(run: TrainingRun, history: dict[str, list[dict[int, Gradient]]]) -> dict[str, list[list[int]]]:
    """For each name, the sets of ranks that hold one parameter. Experts and hand-made shards only share a name."""
    copies, firsts = {}, {}
    for name, steps in history.items():
        first = firsts[name] = {rank: each for holders in reversed(steps) for rank, each in holders.items()}
        copies[name] = _by_value(first)
    private = {name.rpartition(".")[0] for name, groups in copies.items() if len(groups) > 1}
    reduced = {
        name: [cluster(ranks, _agreement(history[name])) for ranks in groups]
        for name, groups in copies.items()
        if firsts[name][groups[0][0]].managed in ("", "ignored")
    }
    some_shared = len(reduced) < len(copies) or any(len(g) > 1 for each in reduced.values() for gs in each for g in gs)
    routed = any(call.op in ("all_to_all", "send") for trace in run.traces for call in trace.calls)
    wrapped = any(call.via == "FSDP" for trace in run.traces for call in trace.calls)
    # One loss from different weights shows that they are parts of one model.
    passes = [list(trace.backwards.values())[:1] for trace in run.traces]
    one_loss = any(each and share_a_batch(passes[0], each) for each in passes[1:])
    for name, split in reduced.items():
        first, apart = firsts[name], [group for groups in split for group in groups]
        if not (some_shared or routed or wrapped or (private and (run.exchanges or one_loss))):
            # Nothing ties the ranks together, so each trains a copy of one model by itself.
            copies[name] = cluster(sorted(first), _same_shape(first))
        elif len(apart) > len(copies[name]):
            declared = any(each.managed == "ignored" for each in first.values()) or "expert" in name.lower()
            # Every rank may build all the experts, and use only its own.
            users = {rank for holders in history[name] for rank, each in holders.items() if each.local or each.final}
            if declared or name.rpartition(".")[0] in private or (some_shared and len(users) < len(first)):
                copies[name] = apart
            elif run.exchanges:
                copies[name] = apart
                run.assumed_private.append(name)
    return copies


def _same_shape(first: dict[int, Gradient]) -> Callable[[int, int], bool]:
    return lambda a, b: first[a].shape == first[b].shape


def _by_value(first: dict[int, Gradient]) -> list[list[int]]:
    groups: list[list[int]] = []
    for rank in sorted(first):
        mine = first[rank]
        for group in groups:
            peers = [first[other] for other in group]
            if all(
                peer.shape == mine.shape and (peer.value.part != mine.value.part or gap(peer.value, mine.value) < 1e-6)
                for peer in peers
            ):
                group.append(rank)
                break
        else:
            groups.append([rank])
    return groups


def _is_live(*gradients: Gradient) -> bool:
    return any(gap(each.final, None) for each in gradients)


def _agreement(steps: list[dict[int, Gradient]]) -> Callable[[int, int], bool]:
    def ever_agree(a: int, b: int) -> bool:
        stages: tuple[Stage, ...] = ("final", "last read")
        both = [each for each in steps if a in each and b in each and _is_live(each[a], each[b])]
        return not both or any(
            gap(at_stage(each[a], stage), at_stage(each[b], stage)) < 1e-5 for each in both for stage in stages
        )

    return ever_agree


def share_a_batch(first: Sequence[Backward], second: Sequence[Backward]) -> bool:
    """As tensor-parallel ranks do: the same inputs, and the same loss from them."""
    return len(first) == len(second) and all(
        a.inputs == b.inputs and (a.loss == b.loss or math.isclose(a.loss or 0, b.loss or 0, rel_tol=1e-6))
        for a, b in zip(first, second, strict=True)
    )
