"""Finds a smallest input that shows the same fault."""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from rankproof.contracts.contract import Args, Contract
from rankproof.contracts.trial import ContractCase, JudgedCase

_MOST_TRIES = 4000
_MOST_LOSSES = 6
"""Each hang or crash costs a wait and a new process."""
_MOST_SECONDS = 20


def simplicity(args: Args) -> tuple[Any, ...]:
    """The order in which inputs shrink: fewer numbers first, then fewer digits in fractions, then smaller numbers."""
    leaves = list(_leaves(args))
    numbers = [leaf for leaf in leaves if not isinstance(leaf, str)]
    digits = sum(len(repr(number)) for number in numbers if isinstance(number, float))
    sizes = [(abs(number), number < 0) for number in numbers]
    names = [(len(leaf), leaf.swapcase()) for leaf in leaves if isinstance(leaf, str)]
    # An empty shard makes a puzzling example, so it counts for more than a shard of one value.
    hollow = sum(1 for item in args[0] if isinstance(item, list) and [] in item)
    return len(leaves) + 2 * hollow, digits, sorted(sizes, reverse=True), sizes, names


def shrink(contract: Contract, start: JudgedCase, fault: str, run: Callable[[ContractCase], JudgedCase]) -> JudgedCase:
    """Search greedily for the simplest input on which the function still shows `fault`.

    Each step that is taken is strictly simpler, so the search ends. It never moves from an ordinary input to a
    borderline one, on which many right functions fail too.
    """
    best, bound, losses = start, simplicity(start.case.args), 0
    tried: set[str] = set()
    deadline = time.monotonic() + _MOST_SECONDS
    borderline = contract.is_borderline(start.case.args)
    # The tiny inputs go in order, so the first of them that fails is the smallest of them.
    candidates: Iterator[Args] = chain(sorted(contract.tiny(), key=simplicity), contract.simpler(start.case.args))
    while (args := next(candidates, None)) is not None:
        if len(tried) >= _MOST_TRIES or losses >= _MOST_LOSSES or time.monotonic() > deadline:
            break
        if simplicity(args) >= bound or repr(args) in tried or (contract.is_borderline(args) and not borderline):
            continue
        tried.add(repr(args))
        trial = run(ContractCase(start.case.check, args, contract.answer(*args), start.case.reordered))
        if trial.outcome.lost:
            losses += 1
        if fault in trial.faults:
            best, bound, candidates = trial, simplicity(args), contract.simpler(args)
    return best


def _leaves(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list):
            yield from _leaves(item)
        else:
            yield item
