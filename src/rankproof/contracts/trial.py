"""Runs one case and judges it."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from rankproof.contracts.calling.outcome import Caller, Foreign, Outcome
from rankproof.contracts.contract import Args, Contract
from rankproof.model.contract import CaseResult

_CELL = 60


@dataclass(frozen=True)
class Case:
    check: str
    args: Args
    expected: Any
    reordered: bool = False


@dataclass(frozen=True)
class Trial:
    case: Case
    outcome: Outcome
    faults: tuple[str, ...]
    """The kinds of finding that it shows."""
    other_order: tuple[Args, Outcome] | None = None

    @property
    def observation(self) -> CaseResult:
        actual = _storable(self.outcome.value) if self.outcome.ending == "returned" else self.outcome.trouble
        return CaseResult(self.case.check, self.case.args, actual, self.case.expected, not self.faults)

    @property
    def row(self) -> tuple[str, ...]:
        """Check, actual, expected and outcome."""
        actual = repr(self.outcome.value) if self.outcome.ending == "returned" else self.outcome.trouble
        others = [fault for fault in self.faults if fault != "wrong-result"]
        outcome = f"FAIL{''.join(f', {fault}' for fault in others)}" if self.faults else "pass"
        return self.case.check, clip(actual, _CELL), clip(repr(self.case.expected), _CELL), outcome


def run_case(contract: Contract, caller: Caller, case: Case, timeout: float) -> Trial:
    outcome = caller.call(case.args, timeout)
    faults = judge(contract, case, outcome)
    if case.reordered and not faults:
        for args in _orders(case.args):
            other = caller.call(args, timeout)
            if other.ending != "returned":
                moved = Case(case.check, args, case.expected)
                return Trial(moved, other, judge(contract, moved, other))
            if other.value != outcome.value:
                return Trial(case, outcome, ("order-dependent",), (args, other))
    return Trial(case, outcome, faults)


def judge(contract: Contract, case: Case, outcome: Outcome) -> tuple[str, ...]:
    if outcome.ending != "returned":
        return ("error" if outcome.ending == "raised" else outcome.ending,)
    wrong = not contract.agree(case.args, outcome.value, case.expected)
    return ("wrong-result",) * wrong + ("input-changed",) * (outcome.changed is not None)


def same_outcome(contract: Contract, args: Args, one: Outcome, other: Outcome) -> bool:
    if one.ending != other.ending:
        return False
    return repr(one.value) == repr(other.value) or contract.agree(args, one.value, other.value)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _orders(args: Args) -> list[Args]:
    items, *rest = args
    if len(items) <= 3:
        return [[list(order), *rest] for order in permutations(items)][1:]
    turns = (items[at:] + items[:at] for at in range(len(items)))
    return [[order, *rest] for turn in turns for order in (turn, turn[::-1])][1:]


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return [_storable(item) for item in value]
    return (
        repr(value) if isinstance(value, Foreign) or (isinstance(value, float) and not math.isfinite(value)) else value
    )
