"""The report on a comparison."""

from collections import defaultdict
from collections.abc import Iterator
from shlex import quote
from typing import get_args

from rankproof.checkpoints.diff.diffing import Comparison
from rankproof.checkpoints.diff.explain.explanation import SideName
from rankproof.checkpoints.diff.explain.tensors import TensorDifference
from rankproof.checkpoints.diff.sides import Side
from rankproof.model.audit import ShardFinding
from rankproof.model.diff import DiffFinding, DiffKind, DiffReport
from rankproof.model.report import Counts, Table, Verdict
from rankproof.text import natural_order, some
from rankproof.units import plural, rough_size

_KINDS = get_args(DiffKind)
_NAMES_SHOWN = 3
_TABLE_FROM = 4
"""Fewer findings are taken in at a glance."""


def conclude(comparison: Comparison, *, allow_cast: bool) -> DiffReport:
    a, b = comparison.a, comparison.b
    sides: dict[SideName, Side] = {"a": a, "b": b}
    findings: list[DiffFinding] = []
    warnings: list[DiffFinding] = []
    if stop := _why_stopped(comparison):
        verdict: Verdict = "inconclusive"
        summary, notes, counts = stop, [], Counts(unsupported=len(a.tensors.keys() | b.tensors.keys()) or 1)
    else:
        for name in sorted(comparison.differences, key=natural_order):
            found = _finding(comparison, name, comparison.differences[name])
            (warnings if allow_cast and found.kind == "cast" else findings).append(found)
        skipped = len(a.unreadable | b.unreadable) + a.unsupported + b.unsupported
        counts = Counts(len(comparison.equal) + len(warnings), len(findings), skipped)
        size = sum(map(a.size, [*comparison.equal, *(found.tensor for found in warnings)]))
        findings += [_from_audit("damaged", label, found) for label, side in sides.items() for found in side.damage]
        findings.sort(key=lambda found: _KINDS.index(found.kind))
        verdict, summary = _judge(findings, counts, size, casts=len(warnings))
        for label, side in sides.items():
            warnings += [_from_audit("audit", label, found) for found in side.audit.checkpoint.warnings]
        notes = [*_notes(comparison, sides), *_hints(comparison, findings)]
    described = [f"{label.upper()} is {side.audit.path} ({_kind_of(side)})" for label, side in sides.items()]
    return DiffReport(
        command="diff",
        verdict=verdict,
        title="; ".join(described),
        summary=summary,
        counts=counts,
        findings=tuple(findings),
        warnings=tuple(warnings),
        notes=tuple(notes),
        tables=(_table(findings),) if len(findings) >= _TABLE_FROM else (),
        a=a.describe(),
        b=b.describe(),
        allow_cast=allow_cast,
    )


def _kind_of(side: Side) -> str:
    return side.audit.checkpoint.format_name or "folder"


def _why_stopped(comparison: Comparison) -> str:
    for side in comparison.sides:
        if side.audit.changed_files:
            return f"{some(side.audit.changed_files)} of {side.audit.path} changed while it was being read"
    for side in comparison.sides:
        if limit := side.audit.result().beyond_limit:
            return f"nothing was compared, since in {side.audit.path} {limit}"
    return ""


def _judge(findings: list[DiffFinding], counts: Counts, size: int, *, casts: int) -> tuple[Verdict, str]:
    same = f"{plural(counts.passed, 'tensor')} ({rough_size(size)}) equal"
    same += f", {casts:,} of them only after a cast" if casts else " bit for bit"
    same += f"; {counts.unsupported:,} could not be compared" if counts.unsupported else ""
    if findings:
        kinds = ", ".join(f"{len(names):,} {kind}" for kind, names in _by_kind(findings).items())
        return "fail", f"{plural(len(findings), 'finding')} ({kinds}); {same}"
    if counts.unsupported:
        return "inconclusive", same
    return ("pass", same) if size else ("inconclusive", "there are no values to compare")


def _finding(comparison: Comparison, name: str, difference: TensorDifference) -> DiffFinding:
    explanation = difference.explanation
    a = comparison.a.tensors.get(name)
    b = comparison.b.tensors.get(explanation.other if explanation.kind == "renamed" else name)
    forms = [f"{tensor.dtype.name} {list(tensor.shape)}" for tensor in (a, b) if tensor is not None]
    return DiffFinding(
        kind=explanation.kind,
        title=f"{name}  {forms[0]}" + (f" in A, {forms[1]} in B" if len({*forms}) > 1 else ""),
        summary=explanation.summary,
        details=(*difference.evidence, *explanation.details),
        tensor=name,
        other=explanation.other,
        side=explanation.side,
        files=explanation.files,
        dtype_a=a.dtype.name if a else None,
        dtype_b=b.dtype.name if b else None,
        shape_a=a.shape if a else None,
        shape_b=b.shape if b else None,
        deviation=difference.deviation,
    )


def _from_audit(kind: DiffKind, side: SideName, found: ShardFinding) -> DiffFinding:
    return DiffFinding(
        kind=kind,
        title=f"{side.upper()}  {found.title}".strip(),
        summary=f"in {side.upper()}, {found.summary} ({found.kind})",
        details=found.details,
        tensor=found.tensor,
        side=side,
        files=(found.file,) if found.file else (),
    )


def _by_kind(findings: list[DiffFinding]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = defaultdict(list)
    for found in findings:
        names[found.kind].append(found.tensor or some(found.files))
    return names


def _table(findings: list[DiffFinding]) -> Table:
    rows = tuple((kind, f"{len(names):,}", some(names, _NAMES_SHOWN)) for kind, names in _by_kind(findings).items())
    return Table("", ("kind", "findings", "in"), rows)


def _notes(comparison: Comparison, sides: dict[SideName, Side]) -> Iterator[str]:
    """What was not compared."""
    for label, side in sides.items():
        checkpoint = side.audit.checkpoint
        yield from (f"{label.upper()}: {note}" for note in checkpoint.notes)
        if left_out := len(side.all_tensors()) - len(side.tensors):
            yield f"{label.upper()}: {plural(left_out, 'tensor')} not selected, and so not compared"
        if checkpoint.beside:
            what = "other ranks' copies, or weights beside the shards"
            yield f"{label.upper()}: {plural(len(checkpoint.beside), 'tensor')} not compared: {what}"
        if others := side.other_tensor_files():
            yield f"{label.upper()}: not compared, unless given by their own paths: the tensors in {some(others)}"
        if side.unreadable:
            yield f"{label.upper()}: too damaged to compare: {some(sorted(side.unreadable, key=natural_order))}"


def _hints(comparison: Comparison, findings: list[DiffFinding]) -> Iterator[str]:
    """What the findings have in common."""
    if any(found.kind == "cast" for found in findings):
        yield "--allow-cast counts a cast as equal"
    if prefix := _prefix_of_one_side(comparison):
        yield f"the names match once a prefix is cut off: give --select {quote(prefix)}"


def _prefix_of_one_side(comparison: Comparison) -> str:
    """A prefix which, cut off, makes most of the other side's names, if no name is shared without it."""
    a, b = comparison.a.tensors, comparison.b.tensors
    if comparison.selection.prefix or a.keys() & b.keys():
        return ""
    for longer, shorter in ((a, b), (b, a)):
        ending = max(shorter, key=len, default="")
        for prefix in [name.removesuffix(ending) for name in longer if ending and name.endswith(ending)]:
            # It would be cut from both sides if both had it.
            is_own = not any(name.startswith(prefix) for name in shorter)
            if is_own and 2 * sum(prefix + name in longer for name in shorter) > len(shorter):
                return prefix
    return ""
