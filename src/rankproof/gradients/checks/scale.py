"""Decides whether weights that do not total 1 are a fault, or a constant that the script means.

A constant stays the same on one rank, and a miscount of the ranks does not. So the script is run on one rank, the
control. A miscount of the microbatches stays too, and is known by being equal to their number.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from rankproof.gradients.checks.tokens import Reading, mechanism
from rankproof.gradients.checks.weighing import MeasuredShares
from rankproof.gradients.results import NotApplicable

_EXACT = 0.02
# A sum's total moves with the numbers of tokens, which differ between the runs' batches.
_ROUGH = 0.2
_BY_RANKS = ("ranks twice", "ranks never")


def settle_scales(
    weighings: Sequence[MeasuredShares], ranks: int, control: Callable[[], Sequence[MeasuredShares]]
) -> list[MeasuredShares]:
    """The weighings, with each doubtful total judged by the control, which is run only if there is one."""
    # A sum's divisor can look like a known mistake in one step by chance.
    if any(weighing.reading.status == "summed" and weighing.reading.total != 1 for weighing in weighings):
        weighings = [_excuse_sum(weighing) for weighing in weighings]
    if ranks == 1 or not any(_is_doubtful(weighing.reading) for weighing in weighings):
        return list(weighings)
    try:
        alone = control()
    except NotApplicable:
        return list(weighings)
    return [
        replace(weighing, reading=_settle(weighing, weighings, alone, ranks))
        if _is_doubtful(weighing.reading)
        else weighing
        for weighing in weighings
    ]


def _is_doubtful(reading: Reading) -> bool:
    if reading.status == "scaled":
        return reading.cause not in ("join", "loss scale")
    return reading.status == "open" or (reading.status == "summed" and reading.total != 1)


def _excuse_sum(weighing: MeasuredShares) -> MeasuredShares:
    reading = weighing.reading
    if reading.status != "scaled" or reading.counted[0].term.form == "mean":
        return weighing
    cause = f"the loss is a sum over a divisor that is not its token count: the weights total {reading.total:.3g}"
    return replace(weighing, reading=replace(reading, status="summed", cause=cause))


def _of_same_loss(weighings: Sequence[MeasuredShares], reading: Reading) -> list[Reading]:
    def sites(of: Reading) -> set[str]:
        return {counted.microbatch.backward.site for counted in of.counted}

    return [weighing.reading for weighing in weighings if sites(weighing.reading) & sites(reading)]


def _settle(
    weighing: MeasuredShares, together: Sequence[MeasuredShares], alone: Sequence[MeasuredShares], ranks: int
) -> Reading:
    reading = weighing.reading
    controls = _of_same_loss(alone, reading)
    if not controls or weighing.fit is None:
        return reading
    if reading.status != "scaled":
        ratio = fmean(own.mass for own in _of_same_loss(together, reading)) / fmean(own.mass for own in controls)
        return _settle_rough(reading, ratio, ranks)
    # A step with fewer microbatches than the others, as at an epoch's end, must be held against its like.
    tolerance = max(_EXACT, 2 * weighing.fit.tolerance)
    control = min(controls, key=lambda own: abs(own.mass / reading.mass - 1))
    if abs(control.mass / reading.mass - 1) <= tolerance:
        if control.status == "scaled" and control.cause:
            return replace(reading, cause=control.cause)
        if reading.cause in _BY_RANKS and not reading.may_be_half_square:
            return replace(reading, is_constant=True)  # The number of ranks may be written into the script.
        return _constant(reading, reading.total)
    is_constant = controls[0].status == "scaled" and not controls[0].cause
    total = reading.total / controls[0].total if is_constant else reading.total
    cause = mechanism(total, {reading.replicas, ranks}, 0, reading.depth, tolerance)
    return replace(reading, total=total, cause=cause or "control")


def _settle_rough(reading: Reading, ratio: float, ranks: int) -> Reading:
    """Judge a total that is no round number by its `ratio` to the control's."""
    for size in {reading.replicas, ranks} - {1}:
        # A fixed divisor rightly gives the larger batch of more ranks a larger total.
        for cause, factor in zip(_BY_RANKS[: 1 if reading.status == "summed" else 2], (1 / size, size), strict=False):
            if ratio > 0 and abs(math.log(ratio / factor)) < _ROUGH:
                return replace(reading, status="scaled", total=factor, cause=cause)
    if reading.status == "open" and abs(ratio - 1) < _ROUGH:
        return _constant(reading, reading.mass)
    return reading


def _constant(reading: Reading, total: float) -> Reading:
    cause = f"the weights total {total:.3g} on one rank too, so that is taken for a constant; --loss-scale 1 denies it"
    return replace(reading, status="summed", total=1.0, cause=cause)
