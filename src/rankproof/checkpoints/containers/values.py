"""Takes values of a known type out of untrusted JSON and pickles.

Each function raises `DamageError` for anything else. `what` names the value in that error.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from math import prod
from typing import Any, TypeVar

from rankproof.checkpoints import limits
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import BeyondLimit, DamageError

_T = TypeVar("_T")
_LARGEST_COUNT = (1 << 63) - 1
"""Every framework counts elements and bytes in an int64, so none can have written more."""


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    return parse_json(folder.read(name, limits.JSON_BYTES))


def read_any_json(folder: Folder, name: str) -> object:
    """Read JSON as loaders read a config or a vocabulary: of any type, and with keys that may repeat."""
    return _parse(folder.read(name, limits.JSON_BYTES), "JSON", None)


def peek_object(folder: Folder, name: str) -> dict[str, Any]:
    """The object in a JSON file, as evidence about other files. Empty if there is none, which is reported elsewhere."""
    with suppress(DamageError, BeyondLimit):
        if folder.has(name) and isinstance(content := read_any_json(folder, name), dict):
            return content
    return {}


def parse_json(content: bytes | str, what: str = "JSON") -> dict[str, Any]:
    """Parse a JSON object. A repeated key is damage, since loaders would silently keep only one."""
    return expect(_parse(content, what, _without_repeats), dict, "top level")


def _parse(content: bytes | str, what: str, make_object: Callable[[list[tuple[str, Any]]], object] | None) -> object:
    try:
        return json.loads(content, object_pairs_hook=make_object, parse_int=_parse_integer)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise DamageError(f"has unreadable {what} ({error})") from None
    except RecursionError:
        if content.rstrip()[-1:] not in ("}", b"}"):
            raise DamageError(f"has unreadable {what} (it does not end as an object does)") from None
        raise BeyondLimit(f"has {what} that is nested beyond Python's recursion limit") from None


def _parse_integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise BeyondLimit(f"has a number of {len(digits):,} digits, above Python's limit") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise DamageError(f"lists {name[:200]} twice, and a loader would keep only one", "duplicate")
    return entries


def check_spelling(words: Iterable[object], known: Collection[str]) -> None:
    """Take a word that is one letter away from a known one for damage.

    A new version of a format may bring new words, but hardly one so close to an old one.
    """
    for word in words:
        if not isinstance(word, str) or word in known:
            continue
        for right in known:
            if len(word) == len(right) and sum(1 for a, b in zip(word, right, strict=True) if a != b) == 1:
                raise DamageError(f"has {word!r} in place of {right!r}")


def expect(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise DamageError(f"has no valid {what}")
    return value


def take(entries: object, key: str, kind: type[_T]) -> _T:
    """The value of a type under `key` in a dict."""
    return expect(entries.get(key) if isinstance(entries, dict) else None, kind, key)


def named(value: object, what: str) -> dict[str, Any]:
    """A dict whose keys are all strings."""
    entries = expect(value, dict, what)
    if not all(type(name) is str for name in entries):
        raise DamageError(f"has no valid {what}")
    return entries


def sequence(value: object, what: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise DamageError(f"has no valid {what}")
    return value


def whole(value: object, what: str, largest: int = _LARGEST_COUNT) -> int:
    """An integer from 0 to `largest`."""
    if type(value) is not int or not 0 <= value <= largest:
        raise DamageError(f"has no valid {what}")
    return value


def point(value: object, what: str) -> tuple[int, ...]:
    """One whole number for each dimension, such as offsets or strides."""
    numbers = sequence(value, what)
    for number in numbers:
        whole(number, what)
    if len(numbers) > limits.DIMENSIONS:
        raise BeyondLimit(
            f"has a {what} of {len(numbers):,} dimensions, above rankproof's limit of {limits.DIMENSIONS}"
        )
    return tuple(numbers)


def shape(value: object, what: str = "shape") -> tuple[int, ...]:
    """The sizes of a tensor whose elements 64 bits can count."""
    sizes = point(value, what)
    if prod(size for size in sizes if size) > _LARGEST_COUNT:
        raise DamageError(f"claims a {what} of more elements than 64 bits can count")
    return sizes
