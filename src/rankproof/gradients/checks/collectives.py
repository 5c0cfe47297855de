"""The collectives check: the ranks of a group must make the same calls, on the same kind of tensor, in one order."""

import re
from collections.abc import Iterator, Sequence

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.matching import Matched, Mismatch, Wait
from rankproof.gradients.records import CollectiveCall, StopReason, Trace
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding
from rankproof.units import name_ranks, plural

_NEARBY = 16
_REPAIRS = {
    "op": "make every rank of the group call the same collectives in the same order, outside any `if rank` branch",
    "order": "reduce in one order on every rank: sort the keys, and keep the calls out of `if rank` branches",
    "dtype": "give the tensor one dtype on every rank; an int on one rank and a float on another is the usual cause",
    "reduction": "pass the same ReduceOp on every rank",
    "root": "pass the same source or destination rank on every rank",
    "size": "pad to one size, or exchange the sizes first",
    "split sizes": "exchange the sizes first, so that each rank expects what the other sends",
    "shape": "give the tensor one shape on every rank",
    "layout": "call `.contiguous()` first: the elements are paired by their place in memory",
}


def spell(call: CollectiveCall) -> str:
    parts = [f"{call.dtype} {list(call.shapes[0])}" if call.shapes else "", call.reduction]
    parts += [f"of {len(call.shapes)} tensors"] * (len(call.shapes) > 1)
    parts += [call.layout] * (call.layout != "contiguous") + [f"rank {call.root}"] * (call.root is not None)
    name = f" of `{call.variables[0]}`" if call.variables else ""
    by = f" by {call.via}" if call.via not in ("", "autograd") else ""
    return f"{call.op}({', '.join(filter(None, parts))}){name}{by} at {call.site}"


def check_collectives(evidence: Evidence) -> CheckOutcome:
    traces, matched, halt = evidence.run.traces, evidence.matched, evidence.halt
    if evidence.has_failed("names") and matched.mismatch and matched.mismatch.calls[0].slots:
        return not_applied("collectives", "the ranks reduce different parameters")
    findings = [*_gaps(traces)][:1]
    if mismatch := matched.mismatch or next(_swaps(matched), None):
        findings.insert(0, _mismatch(mismatch))
    elif stranded := _stranded(traces, matched.waits, halt):
        findings.insert(0, stranded)
    count = sum(map(len, matched.groups))
    if not findings and (not count or len(traces) == 1):
        return not_applied("collectives", "the ranks made no collective together")
    return CheckOutcome("collectives", f"{plural(count, 'call')} compared between ranks", findings=tuple(findings))


def _mismatch(mismatch: Mismatch) -> GradFinding:
    (a, b), (first, second) = mismatch.ranks, mismatch.calls
    sizes = [
        f"rank {r} sends {list(c.splits[0])} and expects {list(c.splits[1])} elements"
        for r, c in ((a, first), (b, second))
        if c.splits and mismatch.what == "split sizes"
    ]
    return GradFinding(
        kind="collective-mismatch",
        check="collectives",
        title=f"collectives  {mismatch.what}",
        summary=f"the ranks' calls differ in {mismatch.what}: rank {a} calls {spell(first)}, "
        f"where rank {b} calls {spell(second)}",
        details=(*sizes, f"repair: {_REPAIRS[mismatch.what]}"),
        ranks=tuple(sorted({a, b})),
        sites=(first.site, second.site),
    )


def _swaps(matched: Matched) -> Iterator[Mismatch]:
    """Calls of one size in a different order: each of two ranks passes, elsewhere, what the other passes here."""
    for met in matched.groups:
        for index, calls in enumerate(met):
            (a, first), *rest = calls.items()
            for b, second in rest:
                if first.op not in ("all_reduce", "reduce", "broadcast", "all_gather") or not _unlike(first, second):
                    continue
                later = [
                    each
                    for each in met[index + 1 : index + _NEARBY]
                    if (each[a].op, each[a].root) == (first.op, first.root) and _unlike(each[a], each[b])
                ]
                if any(_alike(first, each[b]) for each in later) and any(_alike(second, each[a]) for each in later):
                    yield Mismatch("order", (a, b), (first, second))


def _names(call: CollectiveCall) -> set[str]:
    """Not places in lists: ranks rightly pass their own, as in `parts[rank]`."""
    return {name for name in call.variables if not re.search(r"\[\d+\]$", name)}


def _alike(a: CollectiveCall, b: CollectiveCall) -> bool:
    return _names(a) == _names(b) if _names(a) and _names(b) else a.site == b.site


def _unlike(a: CollectiveCall, b: CollectiveCall) -> bool:
    # A rank with nothing to add passes zeros, under any name.
    idle = a.op != "broadcast" and (a.zeros or b.zeros)
    return not (a.via or b.via or (a.slots and b.slots) or idle or _alike(a, b))


def _gaps(traces: Sequence[Trace]) -> Iterator[GradFinding]:
    for trace in traces:
        for call in trace.calls:
            if call.layout.startswith("gapped") and call.op in ("all_reduce", "reduce", "broadcast", "scatter"):
                yield GradFinding(
                    kind="collective-layout",
                    check="collectives",
                    title="collectives  layout",
                    summary=f"rank {trace.rank} calls {spell(call)} on a view that is not contiguous",
                    details=(
                        "gloo then misses elements of the view and changes others outside it, with no error",
                        "repair: pass a contiguous copy, and copy the result back",
                    ),
                    ranks=(trace.rank,),
                    sites=(call.site,),
                )


def _stranded(traces: Sequence[Trace], waits: Sequence[Wait], halt: StopReason) -> GradFinding | None:
    """A call that its partners never make, unless we stopped them or they crashed first."""
    for wait in waits:
        gone = [rank for rank in wait.absent if traces[rank].ending == "finished"]
        stuck = halt == "timeout" or (halt == "stuck" and all(trace.ending == "cut" for trace in traces))
        if not gone and not (stuck and all(traces[rank].ending == "cut" for rank in wait.absent)):
            continue
        other = (gone or wait.absent)[0]
        last = traces[other].calls[-1] if traces[other].calls else None
        made = [traces[rank].steps for rank in (other, wait.rank)]
        why = f"it ended after {plural(made[0], 'step')}" if gone else "it is held up elsewhere"
        return GradFinding(
            kind="hang",
            check="collectives",
            title="collectives  a call with no partner",
            summary=f"rank {wait.rank} waits in {spell(wait.call)}, which {name_ranks(gone or wait.absent)} "
            f"never calls: {why}",
            details=(
                f"rank {other}'s last call was {spell(last)}" if last else f"rank {other} made no call",
                "repair: make the same calls on every rank; for uneven numbers of batches, use DDP's `join()` "
                "or give the ranks equal shares",
            ),
            ranks=tuple(sorted({wait.rank, other})),
            sites=(wait.call.site, *([last.site] if last else [])),
        )
    return None
