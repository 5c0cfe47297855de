"""From each microbatch's share and loss to the weight of its tokens, and whether those weights are right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rankproof.gradients.checks.likeness import cluster
from rankproof.gradients.checks.shares import Microbatch
from rankproof.gradients.records import Term

_DISCARDED = 0.01


@dataclass(frozen=True)
class Counted:
    microbatch: Microbatch
    share: float
    term: Term
    """The loss's main summand."""

    @property
    def mass(self) -> float:
        return self.share * self.term.mass

    @property
    def weight(self) -> float:
        return self.mass / self.term.tokens


@dataclass(frozen=True)
class Reading:
    status: Literal["right", "summed", "uneven", "scaled", "dropped", "open", "unknown"]
    """`open` has even weights, and a total that only a run on another number of ranks can judge."""
    counted: tuple[Counted, ...] = ()
    total: float = 1.0
    """The weights' sum, over what it should be."""
    cause: str = ""
    """A key of the mechanisms, for `scaled`; otherwise a sentence."""
    is_constant: bool = False
    """Whether a `scaled` total is the same on one rank."""

    @property
    def may_be_half_square(self) -> bool:
        """Whether this could be half a squared error, which is a convention."""
        return abs(self.total - 0.5) < 0.01 and all(counted.term.is_square for counted in self.counted)

    @property
    def depth(self) -> int:
        return max(len(each) for each in cluster(self.counted, lambda a, b: a.microbatch.ranks == b.microbatch.ranks))

    @property
    def replicas(self) -> int:
        return len({each.microbatch.ranks for each in self.counted})

    @property
    def mass(self) -> float:
        """The sum of the main term's weights."""
        return sum(counted.mass for counted in self.counted)

    def relative(self, each: Counted) -> float:
        """A token's weight over the right one."""
        tokens, mass = sum(c.term.tokens for c in self.counted), sum(c.mass for c in self.counted)
        if not mass:
            return 0.0
        share = each.mass * len(self.counted) if each.term.form == "weighted" else each.weight * tokens
        return share / mass * (self.total if self.status in ("scaled", "uneven", "dropped") else 1)


def _form(microbatch: Microbatch) -> tuple[str, ...]:
    return tuple(term.op for term in microbatch.backward.terms)


def _main_term(microbatch: Microbatch, microbatches: Sequence[Microbatch]) -> Term | None:
    """The same summand in every microbatch whose loss has this form."""
    terms = microbatch.backward.terms
    peers = [each.backward.terms for each in microbatches if _form(each) == _form(microbatch)]

    def importance(index: int) -> tuple[bool, bool, bool, float]:
        mass = sum(peer[index].mass for peer in peers)
        return mass > 0, terms[index].standard, terms[index].form == "mean", round(mass, 6)

    readable = [index for index, term in enumerate(terms) if term.form != "opaque"]
    return terms[max(readable, key=importance)] if readable else None


def _has_own_means(each: Counted) -> bool:
    """Several losses of one kind with weights of their own, such as one mean for each sequence or task."""
    alike = [t.mass / t.tokens for t in each.microbatch.backward.terms if t.op == each.term.op and t.mass and t.tokens]
    return max(alike) > 1.001 * min(alike)


def read(microbatches: Sequence[Microbatch], shares: Sequence[float], ranks: int, absent: int, noise: float) -> Reading:
    """`absent` ranks took no part in this step."""
    tolerance = max(noise, *(2 * each.backward.loss_eps for each in microbatches))
    largest = max(map(abs, shares))
    live = {each.number for each, share in zip(microbatches, shares, strict=True) if abs(share) > _DISCARDED * largest}
    counted: list[Counted] = []
    cleared: list[Counted] = []
    for microbatch, share in zip(microbatches, shares, strict=True):
        term = _main_term(microbatch, microbatches)
        if term is None and microbatch.number in live:
            found = microbatch.backward.terms
            what = f"it ends in {found[0].op}, not in a mean or a sum" if found else "it has no graph"
            return Reading("unknown", cause=f"the loss at {microbatch.backward.site} cannot be read: {what}")
        if term and term.tokens and term.mass > 0 and math.isfinite(microbatch.backward.loss or 0):
            (counted if microbatch.number in live else cleared).append(Counted(microbatch, share, term))
    if not counted:
        return Reading("unknown", cause="no token has any weight")
    reading = _judge(tuple(counted), ranks, absent, tolerance)
    sites = {each.microbatch.backward.site for each in counted}
    lost = tuple(each for each in cleared if each.microbatch.backward.site in sites)
    if reading.status in ("scaled", "summed") and lost and reading.total < 1:
        return replace(reading, status="dropped", counted=(*lost, *counted))
    if reading.status in ("scaled", "uneven") and len(sites) > 1 and _are_separate_losses(counted):
        parts = cluster(counted, lambda a, b: a.microbatch.backward.site == b.microbatch.backward.site)
        readings = [_judge(tuple(part), ranks, absent, tolerance) for part in parts]
        if any(each.status in ("right", "summed") for each in readings):
            return next(each for each in readings if each.status in ("right", "summed"))
    if reading.status in ("scaled", "uneven") and len({bool(c.microbatch.backward.forward_site) for c in counted}) > 1:
        return Reading("unknown", reading.counted, cause="one forward pass has several losses, each with its backward")
    return reading


def _are_separate_losses(counted: Sequence[Counted]) -> bool:
    """Such as a discriminator's on real and fake data: not microbatches, which each draw a batch or skip the sync."""
    passes = [each.microbatch.backward for each in counted if each.microbatch.ranks == counted[0].microbatch.ranks]
    return len({each.batches for each in passes}) < len(passes) and not any(each.ddp == "no_sync" for each in passes)


def _judge(counted: tuple[Counted, ...], ranks: int, absent: int, tolerance: float) -> Reading:
    def near(value: float, goal: float) -> bool:
        return abs(value - goal) <= tolerance * goal

    if len({(each.term.op, each.term.form == "mean") for each in counted}) > 1:
        return Reading("unknown", counted, cause="the microbatches have losses of different kinds")
    reading = Reading("right", counted)
    forms = {each.term.form for each in counted}
    total, depth = sum(each.mass for each in counted), reading.depth
    several = any(sum(t.mass > 0 or t.form == "opaque" for t in c.microbatch.backward.terms) > 1 for c in counted)
    sizes = {reading.replicas + absent, ranks}
    weights = [each.weight for each in counted]
    if "weighted" not in forms and not near(min(weights), max(weights)):
        if several and (len({_form(each.microbatch) for each in counted}) > 1 or any(map(_has_own_means, counted))):
            return Reading("unknown", counted, cause="the loss adds up several means, which the script weighs itself")
        plain = forms == {"mean"} and not several
        return Reading("uneven", counted, total if plain else 1.0)
    totals = [total]
    if forms == {"sum"}:
        totals += [sum(rows) * weights[0] for rows in zip(*(each.term.rows for each in counted), strict=False)]
    if any(near(each, 1) for each in totals):
        return reading
    undivided = {factor / by for size in sizes for factor in (1, size, 1 / size) for by in (1, depth)}
    own = counted[0].term.mass / counted[0].term.tokens
    by_ranks = any(near(own, 1 / size) and near(counted[0].share, 1 / size) for size in sizes)
    if forms == {"sum"} and (by_ranks or any(near(weights[0], each) for each in undivided)):
        return Reading("summed", counted, cause=f"the loss is a sum: every token weighs {weights[0]:.3g}")
    causes = [(each, cause) for each in totals if (cause := mechanism(each, sizes, absent, depth, tolerance))]
    if several:
        bare = forms == {"mean"} and all(near(each.term.mass, 1) or near(each.term.mass * depth, 1) for each in counted)
        if not (causes and (bare or causes[0][1] in ("join", "loss scale"))):
            columns = zip(*([c.share * t.mass for t in c.microbatch.backward.terms] for c in counted), strict=False)
            sums = [sum(column) for column in columns]
            if any(near(each, 1) for each in (*sums, sum(sums))):
                return reading
            return Reading(
                "open",
                counted,
                cause=f"the loss has several terms, and the main one's coefficient, {total:.3g}, may be meant",
            )
    if causes:
        return Reading("scaled", counted, *causes[0])
    if forms == {"mean"}:
        return Reading("scaled", counted, total)
    if forms == {"sum"}:
        cause = f"the loss is a sum over a divisor that is not its token count: the weights total {total:.3g}"
        return Reading("summed", counted, total, cause)
    return Reading("open", counted, cause=f"the script weighs its tokens itself, and the weights total {total:.3g}")


def mechanism(total: float, sizes: set[int], absent: int, depth: int, tolerance: float) -> str:
    """Which of the job's own counts a total follows, if any. `sizes` are the numbers of ranks that it may follow."""
    known = [("join", (size - absent) / size) for size in sizes if absent]
    for size in sorted(sizes - {1}):
        known += [("ranks twice", 1 / size), ("ranks never", size)]
    if depth > 1:
        known += [("depth never", depth), ("depth twice", 1 / depth)]
        known += [
            (cause, f) for s in sizes - {1} for cause, f in (("both never", s * depth), ("both twice", 1 / s / depth))
        ]
    if total >= 100:
        known.append(("loss scale", 2.0 ** round(math.log2(total))))
    return next((cause for cause, factor in known if abs(total - factor) <= tolerance * factor), "")
