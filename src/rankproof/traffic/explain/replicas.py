"""Which parameters are replicas, and whose copy of them has changed.

DDP and DTensor declare their replicas. Any other parameter counts as one once training has changed it several times and
left it equal on every rank.
"""

from collections.abc import Mapping, Sequence

from rankproof.model.culprit import undecided
from rankproof.model.guard import GuardFinding
from rankproof.model.hosts import Hosts
from rankproof.text import some
from rankproof.traffic.checks.calls import ReplicaComparison, WatchedCall
from rankproof.traffic.explain.evidence import CallEvidence
from rankproof.traffic.explain.words import distinct, guard_finding
from rankproof.traffic.explain.wrong_calls import outvoted
from rankproof.units import name_ranks, plural

# Fewer can be chance: behind a layer that starts at zero only weight decay acts, and Adam's first update is a sign.
CHANGES_OF_A_REPLICA = 3
# A parameter that is averaged only now and then can be equal in several comparisons running.
_CHANGES_TO_REJOIN = 30


class ReplicaHistory:
    """What the first rank has learnt from one series of comparisons. A parameter is its index in a comparison."""

    def __init__(self) -> None:
        self.parted: set[int] = set()
        """The former replicas that still differ."""
        self._names: tuple[str, ...] = ()
        self._checksums: Sequence[int] = ()
        self._changes_needed: list[int] = []
        """How many more times each must change and stay equal, before it counts as a replica."""

    @property
    def replicas(self) -> list[int]:
        return [index for index, needed in enumerate(self._changes_needed) if not needed]

    def learn(self, comparison: ReplicaComparison, checksums: Sequence[int], differing: set[int]) -> list[int]:
        """Take in a comparison, with this rank's own checksums. Returns the replicas that have parted in it."""
        if comparison.names != self._names:
            self.parted, self._names, self._checksums = set(), comparison.names, checksums
            self._changes_needed = [CHANGES_OF_A_REPLICA if comparison.basis == "inferred" else 0] * len(checksums)
        newly_parted = differing.intersection(self.replicas)
        for index, (old, new) in enumerate(zip(self._checksums, checksums, strict=True)):
            if index in differing:
                self._changes_needed[index] = _CHANGES_TO_REJOIN
            elif old != new and self._changes_needed[index]:
                self._changes_needed[index] -= 1
        self.parted, self._checksums = (self.parted & differing) | newly_parted, checksums
        return sorted(newly_parted)

    def distrust(self) -> None:
        """Call when the ranks train apart. A parameter that is still equal may only have been idle."""
        self._changes_needed = [_CHANGES_TO_REJOIN] * len(self._changes_needed)


def explain_replicas(
    call: WatchedCall,
    comparison: ReplicaComparison,
    evidence: Mapping[int, CallEvidence],
    differing: list[int],
    replicas: int,
    hosts: Hosts,
) -> GuardFinding | None:
    """The finding for the parameters at these indices, out of so many replicas. None if the ranks train apart."""
    members = call.series.members
    copies = {members[place]: tuple(said.checksums[index] for index in differing) for place, said in evidence.items()}
    odd = outvoted(copies) if len(copies) == len(members) else ()
    names = [comparison.names[index] for index in differing]
    if not odd and comparison.basis == "inferred" and 2 * len(differing) > replicas:
        return None
    blame = undecided("no copy is the majority's" if len(members) > 2 else "of two copies, either may be right")
    where = f"between {name_ranks(members)}"
    if odd:
        line = f"at fault: {name_ranks(odd)}, since the other {len(members) - len(odd)} agree bit for bit"
        blame = hosts.blame("rank", odd, f"{hosts.lead(*odd)} holds other weights than its replicas", line)
        where = f"on {name_ranks(odd)}"
    steps = {members[place]: said.step for place, said in evidence.items()}
    if behind := [rank for rank, step in steps.items() if step < max(steps.values())]:
        advice = f"{name_ranks(behind)} made fewer optimizer steps than the rest"
    elif comparison.is_idle:
        advice = "no gradient went through DDP in this step: call the wrapper, or its no_sync() to train apart"
    elif comparison.may_drift:
        advice = "kernels that are not deterministic can do that too, unless torch.use_deterministic_algorithms is on"
    elif len(names) == 1:
        advice = "one parameter alone points to a rank's memory, or to a write in place, as by an embedding's max_norm"
    else:
        advice = "`rankproof grad` tells whether the script itself gives the ranks different gradients or settings"
    return guard_finding(
        "weights-differ",
        "the replicas' weights differ",
        f"the copies of {some(names)} differ {where}, before the update of step {call.step}",
        blame,
        f"{plural(len(names), 'parameter')} of {len(comparison.names):,} compared at {call.site}",
        advice,
        "if each rank is meant to have its own, name them with --private PATTERN",
        step=call.step,
        sites=distinct([call.site]),
        ranks=odd or tuple(sorted(members)),
        parameters=tuple(names),
    )
