"""The documented size switches, from `switches.toml`."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from itertools import product
from math import prod

import msgspec

from rankproof.model.cases import DTYPES, OPS


@dataclass(frozen=True)
class Switch:
    """A size at which a library changes its algorithm or protocol. `switches.toml` describes the fields."""

    library: str
    """A pattern for `Library.name`."""
    name: str
    at: tuple[int, ...]
    source: str
    ops: tuple[str, ...] = OPS
    dtypes: tuple[str, ...] = tuple(DTYPES)
    unit: str = "bytes"
    times: tuple[str, ...] = ()
    total: bool = False

    def counts(self, ranks: int, itemsize: int) -> set[int]:
        """The largest element counts that do not pass it."""
        factors = {"ranks": (ranks,), "wires": _load().wires, "lanes": _load().lanes}
        divisor = (itemsize if self.unit == "bytes" else 1) * (ranks if self.total else 1)
        return {prod(numbers) // divisor for numbers in product(self.at, *(factors[name] for name in self.times))}

    def belongs_to(self, library: str, op: str) -> bool:
        return op in self.ops and fnmatchcase(library, self.library)


@dataclass(frozen=True)
class _SwitchFile:
    wires: tuple[int, ...]
    lanes: tuple[int, ...]
    switch: tuple[Switch, ...]


@cache
def _load() -> _SwitchFile:
    return msgspec.toml.decode(files(__package__).joinpath("switches.toml").read_bytes(), type=_SwitchFile)


def switches() -> tuple[Switch, ...]:
    """The switches of every library."""
    return _load().switch


def most_wires() -> int:
    """The most wires that a library spreads one message over."""
    return max(_load().wires)
