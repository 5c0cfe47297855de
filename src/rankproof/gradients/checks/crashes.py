"""Which rank's failure to report, when the script has crashed."""

from collections.abc import Sequence

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.records import Trace
from rankproof.model.grad import GradFinding
from rankproof.units import name_ranks, plural


def find_crashes(evidence: Evidence) -> tuple[GradFinding, ...]:
    """A rank that a mismatch or a finished partner brings down has not crashed by itself."""
    traces, mismatch = evidence.run.traces, evidence.matched.mismatch
    if mismatch:
        # A call in a `finally` block does not match because its rank is on the way out.
        pairs = zip(mismatch.ranks, mismatch.calls, strict=True)
        return tuple(_failure(traces, [rank], call.raising) for rank, call in pairs if call.raising)[:1]
    is_stranded = any(finding.kind == "hang" for finding in evidence.outcomes["collectives"].findings)
    return () if is_stranded else _crash(traces)


def _crash(traces: Sequence[Trace]) -> tuple[GradFinding, ...]:
    """The first crash: the others usually follow from it."""
    ends = sorted((t.end.time, t.rank, t.end.text) for t in traces if t.end and t.ending == "crashed")
    if not ends:
        return ()
    # A death without a traceback is noticed late, but is what broke the others' connections.
    _, _, text = next((end for end in ends if end[2].startswith(("it was killed", "it exited"))), ends[0])
    return (_failure(traces, sorted(other for _, other, same in ends if same == text), text),)


def _failure(traces: Sequence[Trace], ranks: list[int], text: str) -> GradFinding:
    lines = text.splitlines() or ["it gave no reason"]
    return GradFinding(
        kind="crash",
        check="script",
        title=f"the script failed on {name_ranks(ranks)}",
        summary=f"the script failed after {plural(traces[ranks[0]].steps, 'optimizer step')}: {lines[-1][:300]}",
        details=(text,) if len(lines) > 1 else (),
        ranks=tuple(ranks),
    )
