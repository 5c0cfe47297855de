"""Runs one case and judges it."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from rankproof.contracts.calling.outcome import Caller, Opaque, Outcome
from rankproof.contracts.contract import Args, Contract
from rankproof.model.contract import CaseResult

_CELL = 60
"""The most characters in a cell of the table."""
_MOST_PERMUTED = 3
"""Up to this many items are tried in every order."""


@dataclass(frozen=True)
class ContractCase:
    """An input and its right answer. `check` names the case or its family."""

    check: str
    args: Args
    expected: Any
    reordered: bool = False


@dataclass(frozen=True)
class JudgedCase:
    """A case, what came of calling the function on it, and what is wrong with that."""

    case: ContractCase
    outcome: Outcome
    faults: tuple[str, ...]
    """The kinds of finding that it shows."""
    other_order: tuple[Args, Outcome] | None = None
    """For an order-dependent function, the same input in another order and what came of that."""

    @property
    def observation(self) -> CaseResult:
        """The case as the JSON report stores it."""
        actual = _storable(self.outcome.value) if self.outcome.ending == "returned" else self.outcome.trouble
        return CaseResult(self.case.check, self.case.args, actual, self.case.expected, not self.faults)

    @property
    def row(self) -> tuple[str, ...]:
        """The case as a row of the table: check, actual, expected and outcome."""
        actual = repr(self.outcome.value) if self.outcome.ending == "returned" else self.outcome.trouble
        others = [fault for fault in self.faults if fault != "wrong-result"]
        outcome = f"FAIL{''.join(f', {fault}' for fault in others)}" if self.faults else "pass"
        return self.case.check, clip(actual, _CELL), clip(repr(self.case.expected), _CELL), outcome


def run_case(contract: Contract, caller: Caller, case: ContractCase, timeout: float) -> JudgedCase:
    """Call the function on a case, and in other orders too if the case asks for the same bits in any."""
    outcome = caller.call(case.args, timeout)
    faults = judge(contract, case, outcome)
    if case.reordered and not faults:
        for args in _orders(case.args):
            other = caller.call(args, timeout)
            if other.ending != "returned":
                moved = ContractCase(case.check, args, case.expected)
                return JudgedCase(moved, other, judge(contract, moved, other))
            if other.value != outcome.value:
                return JudgedCase(case, outcome, ("order-dependent",), (args, other))
    return JudgedCase(case, outcome, faults)


def judge(contract: Contract, case: ContractCase, outcome: Outcome) -> tuple[str, ...]:
    """The kinds of finding that an outcome shows, which are none if it is right."""
    if outcome.ending != "returned":
        return ("error" if outcome.ending == "raised" else outcome.ending,)
    faults = []
    if not contract.agree(case.args, outcome.value, case.expected):
        faults.append("wrong-result")
    if outcome.changed is not None:
        faults.append("input-changed")
    return tuple(faults)


def same_outcome(contract: Contract, args: Args, one: Outcome, other: Outcome) -> bool:
    """Whether two calls on one input ended alike, allowing for rounding."""
    if one.ending != other.ending:
        return False
    return repr(one.value) == repr(other.value) or contract.agree(args, one.value, other.value)


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _orders(args: Args) -> list[Args]:
    """The input with its first argument in other orders: all of them, or each rotation and its reverse."""
    items, *rest = args
    if len(items) <= _MOST_PERMUTED:
        return [[list(order), *rest] for order in permutations(items)][1:]
    turns = (items[at:] + items[:at] for at in range(len(items)))
    return [[order, *rest] for turn in turns for order in (turn, turn[::-1])][1:]


def _storable(value: Any) -> Any:
    """A result with what JSON cannot hold turned into text."""
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, Opaque) or (isinstance(value, float) and not math.isfinite(value)):
        return repr(value)
    return value
