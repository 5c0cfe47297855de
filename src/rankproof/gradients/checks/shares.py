"""Writes each final gradient as a weighted sum of the microbatches' own gradients, by least squares."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankproof.gradients.checks.likeness import Stage, cluster, gap, norm, share_a_batch
from rankproof.gradients.checks.steps import ParameterCopies, TrainingStep
from rankproof.gradients.records import Backward, Sketch, Vector

EXPLAINED = 0.02
"""The largest residual of a gradient that still counts as such a sum. Reducing in bfloat16 leaves about 0.003."""
_EXACT = 1e-5
_ROUNDS = 12


@dataclass(frozen=True)
class Microbatch:
    ranks: tuple[int, ...]
    number: int
    backward: Backward


@dataclass(frozen=True)
class System:
    """Parameters that the same microbatches feed. `sources[i]` has a column for each microbatch."""

    step: TrainingStep
    microbatches: list[Microbatch]
    parameters: list[ParameterCopies]
    sources: list[Vector]


@dataclass(frozen=True)
class ShareFit:
    shares: Vector
    scales: Vector
    """For each parameter, against the usual one. NaN where it has no gradient to speak of."""
    residuals: Vector
    tolerance: float

    @property
    def explained(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.scales) & (self.residuals < EXPLAINED))

    @property
    def holds(self) -> bool:
        return bool(2 * self.explained.sum() > np.isfinite(self.scales).sum())


def systems(step: TrainingStep) -> Iterator[System]:
    windows: dict[int, list[ParameterCopies]] = defaultdict(list)
    for held in step.parameters:
        passes = [step.backwards[rank].get(index) for rank, copy in held.holders.items() for index in copy.local]
        # A pass that starts from a received gradient has no loss of its own to weigh.
        is_fed_by_losses = all(backward.objective is not None for backward in passes if backward)
        if passes and is_fed_by_losses and any(copy.final for copy in held.holders.values()):
            rank, first = next(iter(held.holders.items()))
            windows[step.updates[rank][0].round - first.since].append(held)
    for parameters in windows.values():
        for part in _connected(step, parameters):
            yield _system(step, part)


def _passes(step: TrainingStep, parameters: Sequence[ParameterCopies]) -> dict[int, list[int]]:
    found: dict[int, set[int]] = defaultdict(set)
    for held in parameters:
        for rank, each in held.holders.items():
            found[rank].update(index for index in each.local if index in step.backwards[rank])
    return {rank: sorted(found[rank]) for rank in sorted(found) if found[rank]}


def _connected(step: TrainingStep, parameters: list[ParameterCopies]) -> list[list[ParameterCopies]]:
    """Models that share no backward pass have losses of their own."""
    order = {rank: {index: at for at, index in enumerate(each)} for rank, each in _passes(step, parameters).items()}
    parts: list[tuple[set[int], list[ParameterCopies]]] = []
    for held in parameters:
        fed = {order[r][i] for r, each in held.holders.items() for i in each.local if i in order.get(r, ())}
        touching = [part for part in parts if part[0] & fed]
        parts = [part for part in parts if not part[0] & fed]
        if fed:
            parts.append((fed.union(*(p[0] for p in touching)), [*(h for p in touching for h in p[1]), held]))
    return [members for _, members in parts]


def microbatches_of(step: TrainingStep, passes: dict[int, list[int]]) -> list[Microbatch]:
    """The microbatches of each rank's given passes. Ranks that share a batch have one between them."""
    records = {rank: [step.backwards[rank][index] for index in indices] for rank, indices in passes.items()}
    return [
        Microbatch(tuple(ranks), number, backward)
        for ranks in cluster(passes, lambda a, b: share_a_batch(records[a], records[b]))
        for number, backward in enumerate(records[ranks[0]])
    ]


def _system(step: TrainingStep, parameters: list[ParameterCopies]) -> System:
    passes = _passes(step, parameters)
    microbatches = microbatches_of(step, passes)
    kept, sources = [], []
    for held in parameters:
        columns = [
            _column(
                [held.holders[r].local.get(passes[r][batch.number]) for r in batch.ranks if r in held.holders], held
            )
            for batch in microbatches
        ]
        if all(column is not None for column in columns):
            kept.append(held)
            source = np.stack([column for column in columns if column is not None], axis=1)
            sources.append(_count_once(source) if held.any.managed == "dtensor" else source)
    return System(step, microbatches, kept, sources)


def _count_once(source: Vector) -> Vector:
    """DTensor may reduce a gradient within the pass. Each rank then sees the same whole, and it counts once."""
    _, places, counts = np.unique(source, axis=1, return_inverse=True, return_counts=True)
    return np.asarray(source / counts[places.ravel()])


def _column(pieces: list[Sketch | None], held: ParameterCopies) -> Vector | None:
    """None where ranks that share a batch hold different gradients for one part: another run must judge those."""
    parts: dict[str, Sketch] = {}
    for piece in filter(None, pieces):
        if gap(parts.setdefault(piece.part, piece), piece) > 1e-4:
            return None
    column = sum((piece.vector for piece in parts.values()), np.zeros(len(held.any.value.data) // 4))
    # A loss scaler throws away a pass that overflowed.
    return column if np.isfinite(column).all() else np.zeros_like(column)


def compare(actual: Vector, expected: Vector, floor: float = 0.0) -> tuple[float, float]:
    """The scale and the residual. `floor` is the size below which a gradient is mostly rounding."""
    size = max(norm(expected), floor)
    if not norm(expected):
        return (float("nan"), 0.0) if norm(actual) <= floor else (1.0, 1.0)
    scale = float(actual @ expected) / norm(expected) ** 2
    return scale, norm(actual - scale * expected) / max(norm(actual), abs(scale) * size, 1e-300)


def targets(system: System, stage: Stage) -> list[Vector]:
    found = (held.gradient(stage) for held in system.parameters)
    return [np.zeros(len(x)) if y is None else y for y, x in zip(found, system.sources, strict=True)]


def fit(sources: Sequence[Vector], goals: Sequence[Vector], usual: Sequence[bool]) -> ShareFit | None:
    """Equal shares are tried first: they need no solving, so similar microbatches cannot unsettle them."""
    if not sources or not all(np.isfinite(goal).all() for goal in goals):
        return None
    best = _rate(sources, goals, usual, np.ones(sources[0].shape[1]), 1.0)
    if best is None or best.residuals.max() < _EXACT:
        return best
    sizes = np.array([norm(source) or 1.0 for source in sources])
    grams = np.array([source.T @ source for source in sources]) / sizes[:, None, None] ** 2
    moments = np.array([source.T @ goal for source, goal in zip(sources, goals, strict=True)]) / sizes[:, None] ** 2
    # The first round must not let experts, whose scale may differ, bend the shares.
    trust = np.where(np.array(usual) | (not any(usual)), 1.0, 1e-6)
    scales, solved = np.ones(len(sources)), None
    for _ in range(_ROUNDS):
        gram = np.tensordot(trust * scales**2, grams, 1)
        lengths = np.sqrt(np.diag(gram))
        used = lengths > 0
        unit = gram[np.ix_(used, used)] / np.outer(lengths[used], lengths[used])
        condition = float(np.linalg.cond(unit)) if used.any() else np.inf
        if not condition < 1e10:
            break
        shares = np.zeros(len(gram))
        shares[used] = np.linalg.solve(unit, ((trust * scales) @ moments)[used] / lengths[used]) / lengths[used]
        solved = _rate(sources, goals, usual, shares, condition**0.5)
        if solved is None or solved.residuals.max() < _EXACT:
            break
        scales = np.nan_to_num(solved.scales)
        trust = 1 / (solved.residuals + np.median(solved.residuals) + _EXACT) ** 2
    spare = sum(len(goal) - 1 for goal in goals) >= 2 * len(best.shares)
    return solved if solved and spare and 3 * solved.residuals.mean() < best.residuals.mean() else best


def _rate(
    sources: Sequence[Vector], goals: Sequence[Vector], usual: Sequence[bool], shares: Vector, condition: float
) -> ShareFit | None:
    rated = [compare(y, x @ shares, 0.05 * norm(x * shares)) for x, y in zip(sources, goals, strict=True)]
    scales, residuals = (np.array(each) for each in zip(*rated, strict=True))
    # Where the microbatches nearly cancel, the scale is rounding.
    scales[[norm(x @ shares) < 0.05 * norm(x * shares) for x in sources]] = np.nan
    known = np.isfinite(scales) & (scales != 0)
    good = known & (residuals < EXPLAINED)
    pool = next((each for each in (good & np.array(usual), good, known) if each.any()), None)
    if pool is None:
        return None
    reference = np.sort(scales[pool])[(pool.sum() - 1) // 2]
    noise = float(residuals[good].max()) if good.any() else 0.0
    return ShareFit(shares * reference, scales / reference, residuals, max(1e-3, min(5 * noise * condition, 0.2)))


def solve(system: System, stage: Stage) -> ShareFit | None:
    return fit(system.sources, targets(system, stage), [held.everywhere for held in system.parameters])
