"""The names check: gradients that are reduced together must belong to the same parameters, in one order."""

from collections.abc import Iterator
from itertools import zip_longest

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.matching import Matched
from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.records import CollectiveCall
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, GradKind
from rankproof.text import some
from rankproof.units import plural

_SAME_ORDER = "repair: build the modules in one order on every rank; iterating over a set is the usual cause"
_UNUSED = {
    "FSDP": "repair: call `set_reduce_scatter_unused_params(True)` on the model, or use every parameter on every rank",
    "DDP": "repair: give every rank's DDP the same parameters, and leave experts out of it",
    "": "repair: reduce zeros for a parameter that has no gradient on this rank, and leave experts out",
}


def check_names(evidence: Evidence) -> CheckOutcome:
    run, matched = evidence.run, evidence.matched
    lists = list(_lists(run, matched))
    if not lists:
        return not_applied("names", "no reduction could be traced to its parameters")
    held = [{run.label(each.name) for update in trace.updates for each in update.gradients} for trace in run.traces]
    for via, names, sites in lists:
        (a, first), *rest = names.items()
        for b, second in rest:
            pairs = [(x, y) for x, y in zip_longest(first, second, fillvalue="nothing") if x != y]
            # Pipeline stages sum a tied weight, which each of them knows by a name of its own.
            if pairs and (via or any(x in held[b] or y in held[a] or not held[a] for x, y in pairs)):
                finding = _explain(via, (a, b), pairs, sorted(first) == sorted(second), sites)
                return CheckOutcome("names", "the parameters in each reduction", findings=(finding,))
    return CheckOutcome("names", f"the parameters in {plural(len(lists), 'reduction')}, in order")


def _lists(run: TrainingRun, matched: Matched) -> Iterator[tuple[str, dict[int, list[str]], tuple[str, ...]]]:
    models: dict[tuple[tuple[int, ...], int], dict[int, list[str]]] = {}
    for trace in run.traces:
        for members in {each.members for each in trace.wrapped}:
            ordered = sorted((each.names for each in trace.wrapped if each.members == members), key=sorted)
            for index, names in enumerate(ordered):
                models.setdefault((members, index), {})[trace.rank] = [name.path for name in names]
    yield from (("DDP", names, ()) for names in models.values() if len(names) > 1)
    met: list[dict[int, CollectiveCall]] = [calls for group in matched.groups for calls in group]
    if matched.mismatch:
        met.append(dict(zip(matched.mismatch.ranks, matched.mismatch.calls, strict=True)))
    for calls in met:
        named = {rank: call for rank, call in calls.items() if call.slots and call.via != "DDP"}
        if len(named) > 1:
            via = "FSDP" if any(call.via == "FSDP" for call in named.values()) else ""
            slots = {rank: [run.label(name) for name in call.slots] for rank, call in named.items()}
            yield via, slots, distinct(call.site for call in named.values())


def _explain(
    via: str, ranks: tuple[int, int], pairs: list[tuple[str, str]], reordered: bool, sites: tuple[str, ...]
) -> GradFinding:
    (a, b), (x, y) = ranks, pairs[0]
    kind: GradKind
    if reordered:
        kind, cause, repair = "parameter-order", "the ranks list their parameters in different orders", _SAME_ORDER
    elif via:
        kind, cause, repair = "different-parameters", "the ranks have gradients for different parameters", _UNUSED[via]
    else:
        kind, cause = "different-parameters", "the ranks order their parameters differently, or skip unused ones"
        repair = f"{_SAME_ORDER}; {_UNUSED[via].removeprefix('repair: ')}"
    names = distinct(name for pair in pairs for name in pair if name != "nothing")
    return GradFinding(
        kind=kind,
        check="names",
        title=f"names  {plural(len(names), 'parameter')}",
        summary=f"{via or 'the script'} sums gradients by position, "
        f"and adds {x} on rank {a} to {y} on rank {b}: {cause}",
        details=(f"parameters: {some(names, 8)}", *([f"reduced at {some(sites)}"] if sites else []), repair),
        ranks=ranks,
        parameters=names,
        sites=sites,
    )
