"""Ways to get assemble-shards wrong, and the repair."""

# A case record prints these functions, so each that it shows runs as it stands, with no import.
# mypy: disable-error-code="type-arg"

from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from operator import itemgetter
from typing import Any

from rankproof.contracts.contract import Mistake


def check_each_start(shards: list, total: int) -> list | None:
    joined: list = []
    for start, values in sorted(shards, key=lambda shard: shard[0]):
        if values and start != len(joined):
            return None
        joined += values
    return joined if len(joined) == total else None


def sort_and_join(shards: list, total: int) -> list | None:
    return [value for _start, values in sorted(shards) for value in values]


def check_overlaps_and_end(shards: list, total: int) -> list | None:
    joined: list = []
    end = 0
    for start, values in sorted(shards):
        if start < end:
            return None
        joined += values
        end = start + len(values)
    return joined if end == total else None


def _join_if(*tests: Callable[[list, int], bool]) -> tuple[Callable[..., Any], ...]:
    """Joins the sorted shards if their (start, stop) spans pass a test. People break ties in two ways."""

    def join(test: Callable[[list, int], bool], key: Any, shards: list, total: int) -> list | None:
        ordered = sorted(shards, key=key)
        spans = [(start, start + len(values)) for start, values in ordered]
        return [value for _, values in ordered for value in values] if test(spans, total) else None

    return tuple(partial(join, test, key) for test, key in product(tests, (None, itemgetter(0))))


def _apart(spans: list) -> bool:
    return all(before[1] <= after[0] for before, after in pairwise(spans))


def _touching(spans: list) -> bool:
    return all(before[1] == after[0] for before, after in pairwise(spans))


def _end(spans: list) -> Any:
    return spans[-1][1] if spans else 0


def _length(spans: list) -> Any:
    return sum(stop - start for start, stop in spans)


def _placed(shards: list) -> list:
    """Each value with the position that its shard gives it."""
    return [(start + offset, value) for start, values in shards for offset, value in enumerate(values)]


def _overwrite(order: Callable[[list], Any], clip: bool, shards: list, total: int) -> list | None:
    cells = {at: value for at, value in _placed(order(shards)) if not clip or 0 <= at < total}
    return [cells[at] for at in range(total)] if sorted(cells) == list(range(total)) else None


def _fill_once(move: Callable[[int, int], int | None], shards: list, total: int) -> list | None:
    """Assemble with each value written where `move` puts it, or dropped if that gives None."""
    moved = [[move(at, total), [value]] for at, value in _placed(shards)]
    return check_each_start([shard for shard in moved if shard[0] is not None], total)


def _fill_gaps(filler: Any, shards: list, total: int) -> list | None:
    cells = dict(_placed(shards))
    whole = len(cells) == len(_placed(shards)) and all(0 <= at < total for at in cells)
    return [cells.get(at, filler) for at in range(total)] if whole else None


def _in_arrival_order(shards: list, total: int) -> list | None:
    return None if check_each_start(shards, total) is None else [value for _, value in _placed(shards)]


def _only_if(test: Callable[[list], bool], shards: list, total: int) -> list | None:
    """The right answer for shards that pass `test`, and None for any others."""
    return check_each_start(shards, total) if test(shards) else None


_WRITE_ORDERS: tuple[Callable[[list], Any], ...] = (list, sorted, partial(sorted, key=itemgetter(0)), reversed)

MISTAKES = (
    Mistake(
        "no-check",
        "Shards are sorted and joined, with no check.",
        (sort_and_join, *_join_if(lambda spans, total: True)),
    ),
    Mistake(
        "gaps-unchecked",
        "Overlaps and the final end are checked, but gaps are not.",
        (
            check_overlaps_and_end,
            *_join_if(
                lambda spans, total: _apart([(0, 0), *spans]) and _end(spans) == total,
                lambda spans, total: _apart(spans) and _end(spans) == total,
            ),
        ),
    ),
    Mistake(
        "length-only",
        "Only the number of values is checked, so a gap hides behind an equal overlap.",
        _join_if(lambda spans, total: _length(spans) == total),
    ),
    Mistake(
        "total-unchecked",
        "The shards must follow each other from 0, but need not end at the total.",
        _join_if(lambda spans, total: _touching([(0, 0), *spans])),
    ),
    Mistake(
        "end-may-overrun",
        "The shards must reach the total, but may run past it.",
        _join_if(lambda spans, total: _touching([(0, 0), *spans]) and _end(spans) >= total),
    ),
    Mistake(
        "first-start-unchecked",
        "The shards must follow each other, but need not start at 0.",
        _join_if(
            lambda spans, total: _touching(spans) and _length(spans) == total,
            lambda spans, total: _touching(spans) and _end(spans) == total,
        ),
    ),
    Mistake(
        "overlaps-joined",
        "Gaps and the final end are checked, but overlaps are not.",
        _join_if(
            lambda spans, total: (
                all(after[0] <= before[1] for before, after in pairwise([(0, 0), *spans])) and _end(spans) == total
            )
        ),
    ),
    Mistake(
        "overlaps-overwrite",
        "Every position must be filled, but one shard may overwrite another.",
        tuple(partial(_overwrite, order, clip) for order, clip in product(_WRITE_ORDERS, (False, True))),
    ),
    Mistake(
        "same-start-merged",
        "Shards are kept by their start, so one that is sent twice counts once.",
        (
            lambda shards, total: check_each_start(list(dict(shards).items()), total),
            lambda shards, total: check_each_start(list({(start, tuple(values)) for start, values in shards}), total),
        ),
    ),
    Mistake(
        "gaps-filled",
        "Positions that no shard covers keep the buffer's filler.",
        (partial(_fill_gaps, 0), partial(_fill_gaps, None)),
    ),
    Mistake(
        "negative-start-wraps",
        "A negative start counts from the end, as a Python index does.",
        (partial(_fill_once, lambda at, total: at + total if at < 0 else at),),
    ),
    Mistake(
        "overruns-clipped",
        "Values outside 0..total are dropped without a word.",
        (
            partial(_fill_once, lambda at, total: at if 0 <= at < total else None),
            partial(_fill_once, lambda at, total: at if at < total else None),
        ),
    ),
    Mistake(
        "arrival-order",
        "The cover is checked, but the shards are joined in the order that they arrived.",
        (_in_arrival_order,),
    ),
    Mistake(
        "never-sorted",
        "Shards that arrive out of order are refused.",
        (partial(_only_if, lambda shards: _touching([(start, start + len(values)) for start, values in shards])),),
    ),
    Mistake(
        "text-order",
        "Starts are sorted as text, so 10 comes before 2.",
        (partial(_only_if, lambda shards: sorted(dict(shards)) == sorted(dict(shards), key=str)),),
    ),
    Mistake(
        "zero-as-gap",
        "A value of zero is taken for a position that was never filled.",
        (partial(_only_if, lambda shards: all(value for _, value in _placed(shards))),),
    ),
    Mistake(
        "empty-shard-refused",
        "A shard with no values is refused, although it covers nothing.",
        (partial(_only_if, lambda shards: all(values for _, values in shards)),),
    ),
    Mistake(
        "empty-result-as-none",
        "An empty result is taken for a failure.",
        (lambda shards, total: check_each_start(shards, total) or None,),
    ),
)
