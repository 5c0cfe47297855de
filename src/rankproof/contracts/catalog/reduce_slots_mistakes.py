"""Ways to get reduce-slots wrong, and the repair."""

# A case record prints these functions, so each that it shows runs as it stands, with no import.
# mypy: disable-error-code="type-arg"

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from rankproof.contracts.contract import Mistake


def sum_by_declared_slot(rows: list) -> list:
    sums: dict = {}
    for slot, _worker, value in rows:
        sums[slot] = sums.get(slot, 0) + value
    return [[slot, sums[slot]] for slot in sorted(sums)]


def sum_slots_up_to_row_count(rows: list) -> list:
    slots = range(len(rows))
    return [[slot, sum(row[2] for row in rows if row[0] == slot)] for slot in slots]


def use_position_as_slot(rows: list) -> list:
    return [[position, row[2]] for position, row in enumerate(rows)]


def _fold(fold: Callable[[list], Any], rows: list) -> list:
    """Combine each slot's values with `fold` in place of a sum."""
    return [[slot, fold([row[2] for row in rows if row[0] == slot])] for slot in sorted({row[0] for row in rows})]


def _list_slots(choose: Callable[[list], Iterable[int]], rows: list) -> list:
    """The right sums, for the slots and in the order that `choose` gives."""
    sums = dict(sum_by_declared_slot(rows))
    return [[slot, sums.get(slot, 0)] for slot in choose([row[0] for row in rows])]


def _sum_only(keep: Callable[[list], Iterable], rows: list) -> list:
    """The right sums of only the rows that `keep` leaves."""
    return sum_by_declared_slot(list(keep(rows)))


def _runs(rows: list) -> list:
    return [[slot, sum(row[2] for row in run)] for slot, run in groupby(rows, lambda row: row[0])]


def _add_counters(rows: list) -> list:
    return sorted(map(list, sum((Counter({slot: value}) for slot, _, value in rows), Counter()).items()))


def _last_of_each_worker(rows: Iterable) -> Iterable:
    return {(row[0], row[1]): row for row in rows}.values()


MISTAKES = (
    Mistake(
        "slots-from-row-count",
        "Slots are taken to be 0 up to the number of rows, not those declared.",
        (sum_slots_up_to_row_count,),
    ),
    Mistake("position-as-slot", "A row's place in the list serves as its slot.", (use_position_as_slot,)),
    Mistake(
        "last-row-wins",
        "Each row overwrites its slot instead of adding to it.",
        (partial(_fold, lambda values: values[-1]),),
    ),
    Mistake("first-row-wins", "Only the first row of each slot is kept.", (partial(_fold, lambda values: values[0]),)),
    Mistake(
        "zero-sums-dropped",
        "Slots whose sum is zero are left out.",
        (lambda rows: [pair for pair in sum_by_declared_slot(rows) if pair[1]],),
    ),
    Mistake(
        "positive-sums-only",
        "Slots whose sum is zero or less are left out, as adding Counters does.",
        (lambda rows: [pair for pair in sum_by_declared_slot(rows) if pair[1] > 0], _add_counters),
    ),
    Mistake(
        "zero-rows-skipped",
        "Rows whose value is zero are skipped, so a slot with only those vanishes.",
        (partial(_sum_only, lambda rows: (row for row in rows if row[2])),),
    ),
    Mistake(
        "slot-zero-skipped",
        "Slot 0 is treated as no slot.",
        (partial(_sum_only, lambda rows: (row for row in rows if row[0])),),
    ),
    Mistake(
        "arrival-order",
        "Slots are listed in the order that they arrived, not in slot order.",
        (partial(_list_slots, dict.fromkeys),),
    ),
    Mistake("set-order", "Slots are listed in a set's order, not in slot order.", (partial(_list_slots, set),)),
    Mistake(
        "text-order",
        "Slots are sorted as text, so 10 comes before 2.",
        (partial(_list_slots, lambda slots: sorted(set(slots), key=str)),),
    ),
    Mistake(
        "undeclared-slots",
        "Every slot up to the largest is listed, declared or not.",
        (
            partial(_list_slots, lambda slots: range(max(slots, default=-1) + 1)),
            partial(_list_slots, lambda slots: range(max(slots) + 1)),
        ),
    ),
    Mistake(
        "slots-renumbered",
        "The sums are numbered from 0, and lose the slots that were declared.",
        (lambda rows: [[place, pair[1]] for place, pair in enumerate(sum_by_declared_slot(rows))],),
    ),
    Mistake(
        "neighbours-only",
        "Only rows that arrive side by side are added, as groupby does without a sort.",
        (_runs, lambda rows: sorted(_runs(rows)), lambda rows: sorted(map(list, dict(_runs(rows)).items()))),
    ),
    Mistake(
        "equal-values-merged", "Equal values in a slot count once.", (partial(_fold, lambda values: sum(set(values))),)
    ),
    Mistake(
        "equal-rows-merged", "Identical rows count once.", (partial(_sum_only, lambda rows: set(map(tuple, rows))),)
    ),
    Mistake(
        "one-row-a-worker",
        "Only one of a worker's rows in a slot counts.",
        (
            partial(_sum_only, _last_of_each_worker),
            partial(_sum_only, lambda rows: _last_of_each_worker(reversed(rows))),
        ),
    ),
    Mistake(
        "first-row-twice",
        "A slot starts from its first value, and then adds that value again.",
        (partial(_fold, lambda values: values[0] + sum(values)),),
    ),
    Mistake(
        "mean-not-sum",
        "The values of a slot are averaged, not added.",
        (partial(_fold, lambda values: sum(values) / len(values)),),
    ),
    Mistake("max-not-sum", "A slot keeps its largest value, not the sum.", (partial(_fold, max),)),
    Mistake(
        "integer-sums",
        "The sums are kept as integers, which drops their fractions.",
        (partial(_fold, lambda values: sum(map(int, values))), partial(_fold, lambda values: int(sum(values)))),
    ),
    Mistake(
        "dict-result",
        "The sums are right, but come as a dict and not as a list of [slot, sum].",
        (lambda rows: dict(sum_by_declared_slot(rows)),),
    ),
)
