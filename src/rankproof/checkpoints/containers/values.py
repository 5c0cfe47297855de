"""Takes values of a known type out of untrusted JSON and pickles."""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from math import prod
from typing import Any, TypeVar

from rankproof.checkpoints import limits
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import Damage

_T = TypeVar("_T")


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    return parse_json(folder.read(name, limits.JSON_BYTES))


def parse_json(content: bytes | str, what: str = "JSON") -> dict[str, Any]:
    try:
        return expect(json.loads(content, object_pairs_hook=_without_repeats), dict, "top level")
    except ValueError as error:
        raise Damage(f"has unreadable {what} ({error})") from None
    except RecursionError:
        raise Damage(f"has {what} that is nested beyond the limit") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise Damage(f"lists {name[:200]} twice, and a loader would keep only one", "duplicate")
    return entries


def check_spelling(words: Iterable[object], known: Collection[str]) -> None:
    """A new version may bring new words, but hardly one that is a single letter away from an old one."""
    for word in words:
        for right in known if isinstance(word, str) and word not in known else ():
            if len(str(word)) == len(right) and sum(a != b for a, b in zip(str(word), right, strict=True)) == 1:
                raise Damage(f"has {word!r} in place of {right!r}")


def expect(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise Damage(f"has no valid {what}")
    return value


def take(entries: object, key: str, kind: type[_T]) -> _T:
    return expect(entries.get(key) if isinstance(entries, dict) else None, kind, key)


def named(value: object, what: str) -> dict[str, Any]:
    entries = expect(value, dict, what)
    if not all(type(name) is str for name in entries):
        raise Damage(f"has no valid {what}")
    return entries


def sequence(value: object, what: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise Damage(f"has no valid {what}")
    return value


def whole(value: object, what: str, limit: int = 1 << 62) -> int:
    if type(value) is not int or value < 0:
        raise Damage(f"has no valid {what}")
    if value > limit:
        raise Damage(f"claims a {what} above the limit of {limit:,}")
    return value


def point(value: object, what: str) -> tuple[int, ...]:
    numbers = sequence(value, what)
    if len(numbers) > limits.DIMENSIONS:
        raise Damage(f"claims a {what} of more than the limit of {limits.DIMENSIONS} dimensions")
    for number in numbers:
        whole(number, what, limits.ELEMENTS)
    return tuple(numbers)


def shape(value: object, what: str = "shape") -> tuple[int, ...]:
    sizes = point(value, what)
    if prod(size for size in sizes if size) > limits.ELEMENTS:
        raise Damage(f"claims a {what} of more than the limit of {limits.ELEMENTS:,} elements")
    return sizes
