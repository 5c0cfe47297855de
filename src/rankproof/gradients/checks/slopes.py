"""Measures the gradient against the change in the job's own loss, with no model of how the job is split.

The script runs again on the same ranks with the same seeds, so its data and dropout repeat. In the base run the
weights are held at their first values. In a probe run, each step after the first has one group of parameters moved a
little. The mean of the two runs' slopes along that move predicts the change in the loss, by the trapezoid rule. The
ratio of the prediction to the change must be the same for every group.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from msgspec.structs import astuple

from rankproof.gradients.checks.shares import Microbatch, ShareFit, System, microbatches_of, solve, systems
from rankproof.gradients.checks.steps import ParameterCopies, TrainingRun, TrainingStep
from rankproof.gradients.checks.weighing import MeasuredShares, read_shares
from rankproof.gradients.records import FLOAT32_EPS, Slope
from rankproof.gradients.reruns import Move
from rankproof.gradients.results import NotApplicable

Piece = tuple[str, int]
"""A parameter's name, and which piece of it. Only flat tensors have several."""
Group = tuple[Piece, ...]

# After a mismatch each of this many groups gets a run of its own.
_DETAILED_GROUPS = 6
# No ratio is trusted more than the first, and one that is less certain than the second is dropped.
_LEAST_ERROR, _MOST_ERROR = 0.01, 0.25
# Two runs whose first losses are more than this many roundings apart have not computed the same.
_MOST_DISAGREEMENT = 10
# Weights that start as zeros are moved as if they had this size.
_LEAST_WEIGHT = 0.05


@dataclass(frozen=True)
class _Precision:
    """How far to move in some arithmetic: enough to rise above its rounding, and too little to meet much curvature."""

    noise: float
    """The rounding in a loss, over the loss."""
    signal: float
    """The change to aim for, over the noise."""
    least_move: float
    most_move: float
    """These two are over the weights' size. A move below the first would be rounded away."""
    bend: float
    """The prediction's error, over the change in slope. A half holds for any kink, and a long move averages many."""
    least_gradient: float
    """A gradient below this share of the largest is rounding."""

    @classmethod
    def of(cls, eps: float, loss_eps: float) -> "_Precision":
        if eps <= FLOAT32_EPS:
            # A loss is right to a few roundings. A change of 0.02% is then measured to a quarter of a percent.
            return cls(
                noise=4 * FLOAT32_EPS,
                signal=400,
                least_move=16 * FLOAT32_EPS,
                most_move=0.02,
                bend=1 / 2,
                least_gradient=100 * FLOAT32_EPS,
            )
        # The activations' roundings mostly average out, but the loss's own does not.
        noise = max(eps / 16, loss_eps / 2)
        return cls(noise=noise, signal=25, least_move=2 * eps, most_move=0.2, bend=1 / 8, least_gradient=eps)


@dataclass(frozen=True)
class SlopeRatio:
    step: int
    group: Group
    """The pieces that were moved."""
    ratio: float
    """The gradient over the loss's derivative."""
    error: float
    """The ratio's relative uncertainty."""

    def agrees_with(self, factor: float) -> bool:
        return abs(self.ratio - factor) <= self.error * abs(factor)


@dataclass(frozen=True)
class _Objective:
    """A step's loss: a weighted sum of its microbatches' own."""

    microbatches: list[Microbatch]
    shares: list[float]
    is_fitted: bool
    """Whether the shares were measured. If not they are all 1, and the ratio is then the true share."""

    def terms(self, step: TrainingStep) -> list[float]:
        """The summands in this step of some run."""
        return [
            share * (step.backwards[rank][batch.backward.index].objective or 0.0)
            for batch, share in zip(self.microbatches, self.shares, strict=True)
            for rank in (batch.ranks if batch.backward.is_summand else batch.ranks[:1])
        ]


class Derivative:
    """The base run, and what probe runs have measured against it."""

    def __init__(self, base: TrainingRun, probe: Callable[[Sequence[Move]], TrainingRun]) -> None:
        self.base, self._probe = base, probe
        if len(base.steps) < 2:
            raise NotApplicable("it needs two optimizer steps, and the script ends sooner: give it more data or epochs")
        if len({frozenset(held.name for held in step.parameters if held.is_trained) for step in base.steps}) > 1:
            raise NotApplicable("the optimizers take turns, each with a loss of its own")
        self._objectives = {step.number: _objective(step) for step in base.steps}
        self.is_fitted = all(objective.is_fitted for objective in self._objectives.values())
        if not self.is_fitted:
            self._objectives = {step.number: _equal_shares(step) for step in base.steps}
        passes = [backward for trace in base.traces for backward in trace.backwards.values()]
        eps = max(*(backward.eps for backward in passes), *(held.any.eps for held in base.steps[0].parameters))
        self._precision = _Precision.of(eps, max(backward.loss_eps for backward in passes))
        self._size = max(sum(map(abs, self._objectives[step.number].terms(step))) for step in base.steps)
        self._slopes = {step.number: _slopes(step) for step in base.steps}
        self._first_live: dict[Piece, int] = {}
        """The first step in which each piece can be moved."""
        for step in base.steps:
            self._first_live = dict.fromkeys(self._live(step.number), step.number) | self._first_live
        self.measurements = self._survey()
        self.detailed: list[list[SlopeRatio]] = []
        """After `look_closer`: for each group, its measurement in each step."""

    @property
    def factors(self) -> dict[int, float] | None:
        """For each step that has one, the ratio that all groups share. None if they differ."""
        if not self.detailed:
            common = _common_factor(self.measurements)
            return None if common is None else dict.fromkeys(self._objectives, common)
        by_step: dict[int, list[SlopeRatio]] = defaultdict(list)
        for measurement in self.measurements:
            by_step[measurement.step].append(measurement)
        found = {step: _common_factor(measurements) for step, measurements in by_step.items()}
        return None if None in found.values() else {step: factor for step, factor in found.items() if factor}

    @property
    def measured(self) -> frozenset[str]:
        """The parameters of which every piece that has a gradient was moved."""
        moved = {piece for measurement in self.measurements for piece in measurement.group}
        return frozenset(name for name, _ in moved) - {name for name, _ in self._first_live.keys() - moved}

    @property
    def is_exact(self) -> bool:
        """Whether the gradient is the derivative throughout, up to a factor that is unknown anyway."""
        if self.is_fitted:
            return all(measurement.agrees_with(1) for measurement in self.measurements)
        return self.factors is not None

    @property
    def averages(self) -> bool:
        """Whether the gradient is that of the mean of the ranks' losses."""
        for number, factor in (self.factors or {}).items():
            objective = self._objectives[number]
            depth = 1 + max(batch.number for batch in objective.microbatches)
            if not math.isclose(factor * sum(objective.shares), depth, rel_tol=self._tolerance):
                return False
        return bool(self.factors)

    def look_closer(self) -> None:
        """Give each of a few groups a run, so that a factor which changes by step can be told from one by group."""
        steps = [step.number for step in self.base.steps[1:]]
        runs = (self._measure(dict.fromkeys(steps, group)) for group in self._groups(_DETAILED_GROUPS))
        detailed = [measurements for measurements in runs if measurements]
        if len(detailed) > 1:
            self.detailed = detailed
            self.measurements = [measurement for measurements in detailed for measurement in measurements]

    def weighings(self) -> list[MeasuredShares]:
        """The microbatches' true shares, which hold for all the parameters. Empty if the ratios differ."""
        found = []
        for number, factor in (self.factors or {}).items():
            objective = self._objectives[number]
            system = System(self.base.steps[number - 1], objective.microbatches, [], [])
            tolerance = 1e-3 if _round_factor(factor, self._tolerance) else self._tolerance
            shares = ShareFit(np.array(objective.shares) * factor, np.zeros(0), np.zeros(0), tolerance)
            found.append(MeasuredShares(system, "final", shares, read_shares(self.base, system, shares)))
        return found

    @property
    def _tolerance(self) -> float:
        return min(measurement.error for measurement in self.measurements) * 2

    def _survey(self) -> list[SlopeRatio]:
        """One run with a group for each step, and a second for whatever its step could not measure."""
        steps = [step.number for step in self.base.steps[1:]]
        groups = self._groups(max(len(steps), 2))
        if not groups:
            raise NotApplicable("every gradient is zero")
        found = self._measure({step: groups[at % len(groups)] for at, step in enumerate(steps)})
        measured = {piece for measurement in found for piece in measurement.group}
        if missed := [rest for group in reversed(groups) if (rest := tuple(p for p in group if p not in measured))]:
            found += self._measure({step: missed[at % len(missed)] for at, step in enumerate(steps[: len(missed) + 1])})
        if len(found) < (1 if self.is_fitted else 2):
            is_coarse = self._precision.noise > 4 * FLOAT32_EPS
            raise NotApplicable(
                "16-bit arithmetic hides a small change in the loss: run the script in float32 for this check"
                if is_coarse
                else "the loss does not follow a small change in the weights smoothly, or the data depend on them"
            )
        return found

    def _groups(self, count: int) -> list[Group]:
        """At most `count` groups. A fault strikes parameters that are held and reduced alike, so they stay together."""
        first = self.base.steps[0]
        reduced_at = {name: call.site for trace in self.base.traces for call in trace.calls for name in call.slots}
        kinds: dict[object, list[Piece]] = defaultdict(list)
        for held in first.parameters:
            passes = [first.backwards[rank].get(index) for rank, copy in held.holders.items() for index in copy.local]
            has_loss = any(backward.objective is not None for backward in passes if backward)
            kind = (
                len(held.holders),
                bool(held.any.value.part),
                held.any.managed,
                reduced_at.get(held.any.name),
                has_loss,
            )
            for piece in ((held.name, at) for at in range(_piece_count(held))):
                if piece in self._first_live:
                    kinds[kind, self._first_live[piece]].append(piece)
        groups = sorted(kinds.values(), key=len)
        while len(groups) > count:
            groups = sorted([groups[0] + groups[1], *groups[2:]], key=len)
        while groups and len(groups) < count and len(groups[-1]) > 1:
            half = len(groups[-1]) // 2
            groups = sorted([*groups[:-1], groups[-1][:half], groups[-1][half:]], key=len)
        return sorted(map(tuple, groups), key=lambda group: max(map(self._first_live.__getitem__, group)))

    def _live(self, step: int) -> dict[Piece, Slope]:
        """The pieces whose gradient is more than rounding."""
        slopes = self._slopes[step]
        largest = max((slope.gradient for slope in slopes.values() if math.isfinite(slope.gradient)), default=0.0)
        floor = largest * self._precision.least_gradient**2
        return {piece: slope for piece, slope in slopes.items() if floor < slope.gradient < math.inf and slope.product}

    def _plan(self, step: int, group: Group) -> dict[Piece, float]:
        """How far to move each piece. All raise the loss, and most those that lie along this step's gradient."""
        precision, live = self._precision, self._live(step)
        slopes = {piece: live[piece] for piece in group if piece in live}
        cosines = {piece: abs(s.product) / math.sqrt(s.gradient * s.direction) for piece, s in slopes.items()}
        # Unless the shares are known, the slopes are taken to be those of the microbatches' mean.
        objective = self._objectives[step]
        unit = 1 if self.is_fitted else len({batch.ranks for batch in objective.microbatches})
        change = precision.signal * precision.noise * self._size / unit
        sizes = {}
        for piece, slope in slopes.items():
            weights = math.sqrt(slope.weights / slope.direction)
            most = precision.most_move * max(weights, _LEAST_WEIGHT * math.sqrt(slope.elements / slope.direction))
            wanted = change * cosines[piece] / sum(cosines.values()) / abs(slope.product)
            sizes[piece] = math.copysign(min(max(wanted, precision.least_move * weights), most), slope.product)
        return sizes

    def _measure(self, groups: dict[int, Group]) -> list[SlopeRatio]:
        """One probe run, with these groups moved in these steps. Leaves out what is too uncertain to use."""
        plans = {step: self._plan(step, group) for step, group in groups.items()}
        moved = self._probe(
            [move for step, sizes in plans.items() for move in _moves(self.base.steps[step - 1], sizes)]
        )
        first = self._change(moved.steps[0])
        if first is None or abs(first) > _MOST_DISAGREEMENT * self._precision.noise * self._size:
            raise NotApplicable("two runs with the same seeds give different losses: seed the script's own generators")
        noise = max(self._precision.noise * self._size, 2 * abs(first))
        found = (self._compare(step, plans[step.number], noise) for step in moved.steps if plans.get(step.number))
        return [measurement for measurement in found if measurement and measurement.error < _MOST_ERROR]

    def _change(self, moved: TrainingStep) -> float | None:
        """The change in a step's loss. None if it had other data than in the base run."""
        base, objective = self.base.steps[moved.number - 1], self._objectives[moved.number]
        if _data(moved) != _data(base):
            return None
        return sum(objective.terms(moved)) - sum(objective.terms(base))

    def _compare(self, moved: TrainingStep, sizes: dict[Piece, float], noise: float) -> SlopeRatio | None:
        change, ends = self._change(moved), (self._slopes[moved.number], _slopes(moved))
        if not change or not sizes.keys() <= ends[1].keys():
            return None
        before, after = (sum(size * slopes[piece].product for piece, size in sizes.items()) for slopes in ends)
        predicted = (before + after) / 2
        if not predicted or not math.isfinite(predicted / change):
            return None
        error = _LEAST_ERROR + noise / abs(change) + self._precision.bend * abs((after - before) / predicted)
        return SlopeRatio(moved.number, tuple(sizes), predicted / change, error)


def _objective(step: TrainingStep) -> _Objective:
    with np.errstate(all="ignore"):
        fits = [(system, solve(system, "final")) for system in systems(step)]
    if not fits or not all(found and found.holds for _, found in fits):
        return _equal_shares(step)
    microbatches = [batch for system, _ in fits for batch in system.microbatches]
    return _Objective(microbatches, [float(share) for _, found in fits if found for share in found.shares], True)


def _equal_shares(step: TrainingStep) -> _Objective:
    passes = {rank: [done.index for done in step.passes(rank) if done.objective is not None] for rank in step.updates}
    microbatches = microbatches_of(step, {rank: indices for rank, indices in passes.items() if indices})
    if not microbatches:
        raise NotApplicable("no backward pass starts from a single number: call backward() on the reduced loss")
    return _Objective(microbatches, [1.0] * len(microbatches), False)


def _data(step: TrainingStep) -> list[tuple[int, int, int]]:
    return [(rank, done.index, done.inputs * done.is_fed_data) for rank in step.updates for done in step.passes(rank)]


def _piece_count(held: ParameterCopies) -> int:
    return min((len(copy.slopes) for copy in held.holders.values() if copy.slopes), default=0)


def _slopes(step: TrainingStep) -> dict[Piece, Slope]:
    """Each piece's slope, with the shards added up and a replica counted once."""
    found = {}
    for held in step.parameters:
        count = _piece_count(held)
        parts = {copy.value.part: copy.slopes for copy in held.holders.values() if len(copy.slopes) == count}
        for at in range(count):
            shards = [slopes[at] for slopes in parts.values()]
            found[held.name, at] = Slope(*map(sum, zip(*map(astuple, shards), strict=True)))
    return found


def _moves(step: TrainingStep, sizes: dict[Piece, float]) -> Iterator[Move]:
    for held in step.parameters:
        own = tuple(sizes.get((held.name, at), 0.0) for at in range(_piece_count(held)))
        if any(own):
            for rank, copy in held.holders.items():
                yield Move(rank, copy.name, step.number, own * (len(copy.slopes) // len(own)))


def _round_factor(factor: float, tolerance: float) -> float | None:
    """The whole number, or the inverse of one, that a factor is, if the tolerance leaves only one."""
    size = max(factor, 1 / factor)
    if factor < 0 or abs(size - round(size)) > tolerance * size or 2 * tolerance * size > 1:
        return None
    return float(round(size) if factor >= 1 else 1 / round(size))


def _common_factor(measurements: Sequence[SlopeRatio]) -> float | None:
    best = min(measurements, key=lambda measurement: measurement.error)
    middle = median(measurement.ratio for measurement in measurements)
    for factor in (_round_factor(best.ratio, best.error), middle, best.ratio):
        if factor and all(measurement.agrees_with(factor) for measurement in measurements):
            return factor
    return None
