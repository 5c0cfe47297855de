"""The part of a script that makes each rank's data. Like the sweep's own, its reductions are exact in any order."""

from math import isqrt
from typing import Any

import numpy as np

from rankproof.backends.dialect import carrier
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.values import has_one_sign
from rankproof.model import meaning
from rankproof.model.cases import DTYPES, Case
from rankproof.model.sweep import SweepFinding

Planted = dict[int, list[str]]
"""For some elements of a piece, each sender's value."""

_UFUNCS = {"sum": "add", "avg": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_MOST_PLANTED = 2


def write_piece(case: Case, size: int, planted: Planted) -> str:
    """The script's function `piece`, which makes what one rank contributes to another."""
    count = "COUNTS[sender][receiver]" if case.uneven else "COUNT"
    seed = "[sender, receiver, call]" if meaning.send_counts(case, size, case.root) else "[sender, call]"
    lines = [
        "def piece(sender, receiver, call):",
        '    """What one rank contributes to another\'s output."""',
        f"    rng, n = np.random.default_rng({seed}), {count}",
        *(f"    {line}" for line in _draw(case, size)),
    ]
    for index, values in planted.items():
        chosen = values[0] if len(set(values)) == 1 else f"[{', '.join(values)}][sender]"
        lines.append(f"    values[{index}:{index + 1}] = {chosen}  # These went wrong in the sweep.")
    return "\n".join([*lines, "    return values"])


def write_counts(case: Case, size: int) -> str:
    """The line that sets COUNT, or COUNTS for uneven pieces."""
    if not case.uneven:
        return f"COUNT = {case.count}"
    counts = [[meaning.piece(case, sender, receiver) for receiver in range(size)] for sender in range(size)]
    return f"COUNTS = {counts}  # By sender, then receiver."


def write_input(case: Case, size: int) -> str:
    """An expression for this rank's input."""
    if meaning.send_counts(case, size, case.root):
        whole = "np.concatenate([piece(rank, other, call) for other in range(SIZE)])"
    else:
        whole = "piece(rank, rank, call)"
    return f"{whole} if rank == {case.root} else NOTHING" if case.op in ("broadcast", "scatter") else whole


def write_output(case: Case, size: int) -> str:
    """An expression for this rank's right output."""
    pieces = "[piece(other, rank, call) for other in range(SIZE)]"
    if case.reduce is not None:
        logic = {"b": "bitwise", "l": "logical"}.get(case.reduce[0])
        ufunc = f"{logic}_{case.reduce[1:]}" if logic else _UFUNCS[case.reduce]
        right = f"np.{ufunc}.reduce({pieces}).astype(DTYPE)"
        if case.reduce == "avg":
            right += " / SIZE"
    elif meaning.receive_counts(case, size, case.root):
        right = f"np.concatenate({pieces})"
    else:
        right = f"piece({f'(rank - {case.root + 1}) % SIZE' if case.op == 'send_recv' else case.root}, rank, call)"
    if case.op == "broadcast":
        return f"{right} if rank != {case.root} else NOTHING"
    return f"{right} if rank == {case.root} else NOTHING" if case.op in ("reduce", "gather") else right


def inputs_behind(finding: SweepFinding, case: Case, seed: int, world: int) -> Planted:
    """The inputs behind the first wrong elements, since a fault may need one value in a million."""
    rank, serial = finding.particulars.get("rank"), finding.particulars.get("serial")
    place = case.place_of(rank) if isinstance(rank, int) else None
    if place is None or not isinstance(serial, int) or case.values in ("nan", "overflow"):
        return {}
    payload, item = Payload(case, seed, world), case.itemsize
    planted: Planted = {}
    for example in finding.examples[:_MOST_PLANTED]:
        for flow in meaning.flows(case, payload.group_size, place):
            if flow.at <= example.index < flow.at + flow.count and (case.reduce or case.values != "whole"):
                at = (flow.start + example.index - flow.at) * item
                senders = range(payload.group_size) if flow.source is None else [flow.source]
                values = (payload.input(serial, sender).read(at, at + item) for sender in senders)
                planted[example.index - flow.at] = [_literal(value, case) for value in values]
    return planted


def _literal(raw: Any, case: Case) -> str:
    value = raw.view(DTYPES[case.dtype].numpy).astype(carrier(case))[0].item()
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})".replace("inf", "np.inf")
    return repr(value).replace("inf", "np.inf")


def _draw(case: Case, size: int) -> list[str]:
    """Lines that set `values` to random numbers which no order of reduction can round or overflow."""
    dtype, reduction = DTYPES[case.dtype], case.reduce
    limit = 2**dtype.digits - 1
    wraps = dtype.family == "unsigned" and case.values == "full"
    turn = "(np.arange(n) + sender) % SIZE"
    after = []
    if reduction in ("sum", "avg") and not wraps:
        factor = size if reduction == "avg" else 1
        active = max(1, min(size, limit // factor))
        limit = limit // factor // active
        if active < size:
            after.append(f"values[{turn} >= {active}] = 0  # The type has no room for more.")
        if reduction == "avg":
            after.append("values *= SIZE")
    elif reduction == "prod" and not wraps and dtype.family != "bool":
        limit = isqrt(limit)
        if size > 2:
            after.append(f"values[{turn} >= 2] = 1  # The type has no room for more.")
    elif reduction in ("land", "lor", "lxor"):
        limit = min(limit, 2)
    elif reduction in ("max", "min") and dtype.family == "unsigned" and not wraps:
        limit //= 2
    never_negative = dtype.family in ("unsigned", "bool") or has_one_sign(reduction, size)
    low = 0 if never_negative else 1 if reduction == "prod" else -limit
    wide = ", np.uint64" if limit >= np.iinfo(np.int64).max and not low else ""
    lines = [f"values = rng.integers({low}, {limit + 1}, n{wide}).astype(DTYPE)"]
    if dtype.family == "complex" and reduction != "prod":
        lines.append("values.imag = values.real[::-1]")
    return lines + after
