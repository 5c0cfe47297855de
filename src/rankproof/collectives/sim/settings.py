"""The settings that place a fault, as in `bit-flip:rank=2,above=32KiB`, and how each is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rankproof.collectives.options import check_dtypes, check_ops, check_reductions
from rankproof.errors import UsageError, choose
from rankproof.model.cases import REDUCTIONS
from rankproof.units import parse_size

MAX_RANKS = 4096
DIRECT, RING, MESH = "direct", "jaccl-ring", "jaccl-mesh"


@dataclass(frozen=True)
class Offset:
    """Bytes, or a percentage of a buffer."""

    amount: int
    percent: bool = False

    def within(self, length: int, itemsize: int) -> int:
        if not self.percent:
            return self.amount
        whole = length // itemsize * abs(self.amount) // 100 * itemsize
        return whole if self.amount > 0 else -whole


@dataclass(frozen=True, kw_only=True)
class Settings:
    """When a fault strikes, on whom and where. `KEYS` describes each field; an empty tuple or None is no limit."""

    op: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    reduce: tuple[str, ...] = ()
    above: int | None = None
    upto: int | None = None
    count: str | None = None
    after: int = 0
    every: int = 1
    rate: float = 1.0

    rank: tuple[int, ...] = ()
    sender: tuple[int, ...] = ()
    receiver: tuple[int, ...] = ()
    link: tuple[int, ...] = ()
    host: tuple[int, ...] = ()
    between: str | None = None

    start: Offset = Offset(0)
    stop: Offset | None = None
    length: int | None = None
    past: int | None = None
    wire: int | None = None
    direction: str | None = None
    frame: int | None = None

    on: str = DIRECT
    wires: int = 1
    buffers: str = "poisoned"
    per_host: int | None = None

    bit: int = 0
    bits: int = 8
    by: Offset = Offset(0)
    ago: int = 1
    pool: str = "one"
    to: str = "sum"
    bytes: int = 1

    @property
    def names_links(self) -> bool:
        return bool(self.sender or self.receiver or self.link or self.host or self.between)

    @property
    def names_frames(self) -> bool:
        return (self.wire, self.direction, self.frame) != (None, None, None)


def _number(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,12}", text) and lowest <= int(text) <= highest):
            raise UsageError(f"give a whole number from {lowest:,} to {highest:,}")
        return int(text)

    return read


def _word(*choices: str) -> Callable[[str], str]:
    return lambda text: choose("value", text, choices)


def _names(check: Callable[[list[str]], tuple[str, ...] | None]) -> Callable[[str], tuple[str, ...]]:
    return lambda text: check(text.split("+")) or ()


def _ranks(text: str) -> tuple[int, ...]:
    return tuple(sorted({_number(0, MAX_RANKS - 1)(word.strip()) for word in text.split("+")}))


def _link(text: str) -> tuple[int, ...]:
    ends = re.fullmatch(r"([0-9]{1,4})\s*(?:->|-|>)\s*([0-9]{1,4})", text)
    if ends is None or int(ends[1]) == int(ends[2]):
        raise UsageError("give the sender and then another rank that receives, such as 1-2")
    return int(ends[1]), int(ends[2])


def _offset(text: str) -> Offset:
    sign, rest = (-1, text[1:]) if text.startswith("-") else (1, text)
    if rest.endswith("%"):
        return Offset(sign * _number(0, 100)(rest[:-1]), percent=True)
    return Offset(sign * parse_size(rest))


def _length(text: str) -> int:
    if not (size := parse_size(text)):
        raise UsageError("give at least one byte")
    return size


def _rate(text: str) -> float:
    match = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,12})(%?)", text)
    if match is None or not 0 < (rate := float(match[1]) / (100 if match[2] else 1)) <= 1:
        raise UsageError("give a share of the calls, above 0 and at most 1, such as 0.3 or 30%")
    return rate


@dataclass(frozen=True)
class Key:
    """How one setting is read, and how `--fault list` describes it."""

    read: Callable[[str], Any]
    example: str
    meaning: str


WHEN = {
    "op": Key(_names(check_ops), "all_reduce+reduce", "only in these ops"),
    "dtype": Key(_names(check_dtypes), "float32", "only in these dtypes"),
    "reduce": Key(_names(check_reductions), "sum", "only in these reductions"),
    "above": Key(parse_size, "32KiB", "only above this size"),
    "upto": Key(parse_size, "1MiB", "only up to this size"),
    "count": Key(_word("odd", "even"), "odd", "only when the count is odd, or even"),
    "after": Key(_number(0, 10**9), "5", "not in the first so many of those calls"),
    "every": Key(_number(1, 10**9), "1000", "only in every so-manyth of them"),
    "rate": Key(_rate, "30%", "only in this share of them, at random"),
}
WHO = {
    "rank": Key(_ranks, "2", "on these ranks"),
    "sender": Key(_ranks, "2", "in what these ranks send to others"),
    "receiver": Key(_ranks, "2", "in what these ranks receive from others"),
    "link": Key(_link, "1-2", "in what one rank sends to one other"),
    "host": Key(_ranks, "1", "in what the ranks of these hosts send or receive"),
    "between": Key(_word("hosts"), "hosts", "in what passes from one host to another"),
}
WHERE = {
    "start": Key(_offset, "50%", "from this byte of the buffer; a negative one counts from its end"),
    "stop": Key(_offset, "8KiB", "up to this byte"),
    "length": Key(_length, "4KiB", "for this many bytes"),
    "past": Key(_length, "128", "past the last multiple of this many bytes"),
    "wire": Key(_number(0, 3), "1", "JACCL: in the frames of this wire"),
    "direction": Key(_word("right", "left"), "left", "JACCL ring: in the frames that travel this way"),
    "frame": Key(_number(0, 10**6), "2", "JACCL: in this frame of each slice"),
}
CLUSTER = {
    "on": Key(_word(DIRECT, RING, MESH), RING, f"the transport: {DIRECT}, {RING} or {MESH}"),
    "wires": Key(_number(1, 4), "2", "JACCL: wires between two ranks"),
    "buffers": Key(_word("poisoned", "recycled"), "recycled", "outputs are the sweep's own, or recycled as MLX's are"),
    "per_host": Key(_number(1, MAX_RANKS), "8", "ranks on each host"),
}
HOW = {
    "bit": Key(_number(0, 127), "5", "which bit of an element, modulo its width"),
    "bits": Key(_number(1, 52), "8", "significant bits that survive"),
    "by": Key(_offset, "-4KiB", "how far from its place the data is read"),
    "ago": Key(_number(1, 16), "2", "how many calls old the data is"),
    "pool": Key(_word("one", "size"), "size", "one buffer for all calls, or one for each op and size"),
    "to": Key(_word(*REDUCTIONS), "max", "the reduction that is really done"),
    "bytes": Key(_number(1, 4096), "16", "how many bytes stray"),
}
"""A fault takes one of these only if its defaults name it."""
KEYS = WHEN | WHO | WHERE | CLUSTER | HOW


def read_settings(text: str, defaults: Settings, keys: list[str]) -> Settings:
    """Apply `KEY=VALUE,...` to the defaults.

    `any` lifts a limit. Naming who is struck, or which bytes, replaces what the defaults say of that.
    """
    given: dict[str, Any] = {}
    for pair in filter(str.strip, text.split(",")):
        word, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and value):
            raise UsageError(f"{pair.strip()!r} is not KEY=VALUE; join several values with +, as in op=gather+scatter")
        key = choose("setting", word, keys)
        if key in given:
            raise UsageError(f"{key} is given twice")
        try:
            lifted = value.lower() in ("any", "all") and key not in HOW
            given[key] = getattr(Settings, key) if lifted else KEYS[key].read(value)
        except UsageError as error:
            raise UsageError(f"{key}={value}: {error}") from error
    replaced = [key for group in (WHO, WHERE, ("every", "rate")) if given.keys() & set(group) for key in group]
    return replace(defaults, **{key: getattr(Settings, key) for key in replaced} | given)
