"""The rank where a NaN first entered: the one that gave it to a call before it had got any from one."""

from collections.abc import Mapping, Sequence

from rankproof.model.culprit import undecided
from rankproof.model.guard import GuardFinding
from rankproof.model.hosts import Hosts
from rankproof.text import some
from rankproof.traffic.checks.tallies import NonFiniteValue
from rankproof.traffic.explain.roll import NonFiniteCall
from rankproof.traffic.explain.words import describe_moment, distinct, guard_finding
from rankproof.units import name_ranks

_NAMES: dict[NonFiniteValue, str] = {"nan": "a NaN", "infinity": "an infinity"}


def entry_of(non_finite: Sequence[NonFiniteCall], value: NonFiniteValue = "nan") -> NonFiniteCall | None:
    """The call by which this rank brought such a value in, if it did."""
    gave = [seen for seen in non_finite if value in seen.values.gave]
    first = min(gave, key=lambda seen: seen.started, default=None)
    if first and any(value in seen.values.got and seen.ended < first.started for seen in non_finite):
        return None
    return first


def of_one_track(non_finite: Sequence[NonFiniteCall], in_figures: bool) -> list[NonFiniteCall]:
    """Without an optimizer, a NaN in a metric is taken to be unrelated to one in larger data."""
    return [seen for seen in non_finite if seen.step or seen.is_figures == in_figures]


def explain_non_finite(
    non_finite: Mapping[int, Sequence[NonFiniteCall]], hosts: Hosts, parameters: Sequence[str], every: int
) -> GuardFinding | None:
    """Say where a NaN entered, given each answering rank's records and the weights that hold one by now."""
    tracks = [
        (value, entries)
        for value in _NAMES
        if (entries := {rank: entry for rank, seen in non_finite.items() if (entry := entry_of(seen, value))})
    ]
    if not tracks and not parameters:
        return None
    harm = [f"the weights of {some(parameters)} are no longer finite"] if parameters else []
    if not tracks:
        blame = undecided("no rank was seen to give one to a call")
        got = {value for records in non_finite.values() for seen in records for value in seen.values.got}
        name = _NAMES["nan" if "nan" in got else "infinity"]
        return guard_finding(
            "not-finite", name, f"{name} came out of a call", blame, *harm, parameters=tuple(parameters)
        )
    # Where every rank has a NaN at once, an infinity from one of them may have come before it.
    value, entries = next((track for track in tracks if len(track[1]) < len(non_finite)), tracks[0])
    first = min(entries.values(), key=lambda entry: entry.step)
    ranks = tuple(sorted(rank for rank, entry in entries.items() if entry.step == first.step))
    if len(ranks) == len(non_finite):
        blame = undecided("every rank has it at once, which points to the model, the learning rate or shared data")
    else:
        line = f"at fault: {name_ranks(ranks)}, which had got none from any call: look at its batch, and at its device"
        blame = hosts.blame("rank", ranks, f"{hosts.lead(*ranks)} brings in {_NAMES[value]}", line)
    if every > 1:
        harm.append(f"only one call in {every} is checked, so it may have entered earlier, from another rank")
    return guard_finding(
        "not-finite",
        f"{_NAMES[value]} on every rank",
        f"{_NAMES[value]} first entered {first.op} from {name_ranks(ranks)}, at {first.site}, "
        f"{describe_moment(first.step, first.number)}",
        blame,
        *harm,
        op=first.op,
        step=first.step or None,
        call=first.number + 1,
        sites=distinct(entries[rank].site for rank in ranks),
        ranks=ranks,
        parameters=tuple(parameters),
    )
