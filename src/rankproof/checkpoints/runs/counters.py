"""Finds the number that counts steps in names where no word says so, such as `model_500.pt`."""

import re
from collections.abc import Collection

_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_WHOLE = re.compile(r"[0-9]{1,18}")
_SCORE = re.compile(r"[0-9]\.[0-9]")
_ENDING = re.compile(r"(\.[a-z][a-z.]*)?", re.IGNORECASE)
_DATE = re.compile(r"(?<![0-9])20[0-9]{2}[_-]?(0[1-9]|1[0-2])[_-]?[0-3][0-9]")
"""One that starts with its year, and so sorts rightly."""
_SPARSE = 2
"""Steps lie this far apart on average. Ranks, models, layers and encoders count by ones."""

Column = tuple[re.Match[str], ...]
"""The numbers at one place in names that are alike."""


def find_counter(names: Collection[str], *, is_run: bool) -> list[int]:
    """The step of each of some names that differ only in numbers, or nothing if none of their numbers may be one.

    `is_run` says that the user takes their folder for a run, so that less evidence will do.
    """
    columns = zip(*map(_NUMBER.finditer, names), strict=False)
    whole = [column for column in columns if all(_WHOLE.fullmatch(number[0]) for number in column)]
    varying = [column for column in whole if len({*_values(column)}) > 1]
    at_end = [column for column in whole if _is_at_end(column[0])]
    if all(map(_DATE.search, names)):
        choices = varying[:1] or at_end
    else:
        has_score = all(map(_SCORE.search, names))
        inner = [column for column in varying if _stands_apart(column[0]) and (has_score or is_sparse(_values(column)))]
        choices = at_end or inner
    if not is_run:
        choices = [column for column in choices if column in at_end and _stands_apart(column[0])]
    return _values(choices[0]) if choices else []


def is_sparse(numbers: Collection[int]) -> bool:
    distinct = set(numbers)
    return len(distinct) > 1 and max(distinct) - min(distinct) >= _SPARSE * len(distinct)


def _values(column: Column) -> list[int]:
    return [int(number[0]) for number in column]


def _is_at_end(number: re.Match[str]) -> bool:
    return bool(_ENDING.fullmatch(number.string, number.end()))


def _stands_apart(number: re.Match[str]) -> bool:
    """Whether no letter touches it, as one does in `resnet50.pt` and `llama-7b`."""
    before, after = number.string[: number.start()][-1:], number.string[number.end() :][:1]
    return not before.isalpha() and not after.isalpha()
