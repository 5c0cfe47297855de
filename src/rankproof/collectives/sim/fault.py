"""A fault: a mechanism, the stage of a call at which it acts, and the settings that say when, on whom and where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rankproof.backends.protocol import Request
from rankproof.collectives.payload.mixing import mix
from rankproof.collectives.sim.jaccl import Frame
from rankproof.collectives.sim.peers import Peers
from rankproof.collectives.sim.settings import Settings
from rankproof.model.cases import DTYPES, Array, Case
from rankproof.model.meaning import Flow


class Stage(Enum):
    """The part of a call at which a fault acts, in the order of a call."""

    START = auto()
    """How a rank was started."""
    HALT = auto()
    """The call does not return."""
    INPUT = auto()
    """A rank's contribution, for every rank that gets it, itself included."""
    OWN = auto()
    """A rank's contribution to its own output only."""
    WIRE = auto()
    """A contribution on its way from one rank to another."""
    RESULT = auto()
    """A rank's working out of its result from the contributions."""
    FRAMES = auto()
    """Which frames are copied into the output."""
    OUTPUT = auto()
    """The bytes that land in the output."""
    MEMORY = auto()
    """What lies outside the output."""


@dataclass(frozen=True)
class Kept:
    """What a buffer of the library's held in an earlier call."""

    case: Case
    data: Array


@dataclass(slots=True)
class Site:
    """What a mechanism works on. It knows the call, as a library does, and nothing of how the data was made."""

    settings: Settings
    request: Request
    place: int
    group_size: int
    flows: list[Flow]
    peers: Peers
    draw: int
    """A random number of this call and rank."""
    data: Array
    """The bytes of the contribution or the output, to be changed in place."""
    before: Array
    """What lay where `data` is going."""
    start: int
    stop: int
    """The bytes of `data` that the settings chose."""
    earlier: Sequence[Kept]
    """The newest first."""
    frames: list[Frame]

    @property
    def case(self) -> Case:
        return self.request.case

    @property
    def chosen(self) -> Array:
        return self.data[self.start : self.stop]

    @property
    def elements(self) -> Array:
        """Every element that the chosen bytes touch."""
        item = self.case.itemsize
        return self.data.view(DTYPES[self.case.dtype].numpy)[self.start // item : -(-self.stop // item)]

    def take(self, source: Array) -> None:
        """Fill the chosen bytes from the same places of `source`, as far as it reaches."""
        part = source.view(np.uint8)[self.start : self.stop]
        self.data[self.start : self.start + len(part)] = part


Mechanism = Callable[[Site], None]


@dataclass(frozen=True)
class CatalogEntry:
    """A fault of the catalog."""

    name: str
    kind: str
    """What a true finding calls it."""
    stage: Stage
    mechanism: Mechanism | None
    defaults: str
    summary: str
    shows_by: int = 0
    """The size that a sweep must reach, where the settings do not tell."""


@dataclass(frozen=True, eq=False)
class PlantedFault:
    """An entry of the catalog, with the settings that it was planted with."""

    entry: CatalogEntry
    settings: Settings

    @property
    def stage(self) -> Stage:
        """Where it acts. Naming a link moves a fault of the input or the output onto the wire."""
        movable = self.entry.stage in (Stage.INPUT, Stage.OUTPUT)
        return Stage.WIRE if movable and self.settings.names_links else self.entry.stage

    @property
    def remembers(self) -> bool:
        """Whether it needs the data of earlier calls."""
        return "ago=" in self.entry.defaults

    def fits_size(self, size: int) -> bool:
        above, upto = self.settings.above, self.settings.upto
        return (above is None or size > above) and (upto is None or size <= upto)

    def fits(self, case: Case) -> bool:
        """Whether the settings let it strike this case."""
        settings = self.settings
        return (
            (not settings.op or case.op in settings.op)
            and (not settings.dtype or case.dtype in settings.dtype)
            and (not settings.reduce or case.reduce in settings.reduce)
            and settings.count in (None, "odd" if case.count % 2 else "even")
            and self.fits_size(case.size)
        )

    def is_due(self, number: int) -> bool:
        """Whether it strikes in the `number`th call that fits, counting from 1."""
        settings = self.settings
        on_beat = number > settings.after and (number - settings.after) % settings.every == 0
        return on_beat and (settings.rate == 1 or mix(0x5EED, number) < settings.rate * 2**64)

    def span(self, length: int, itemsize: int) -> tuple[int, int]:
        """The bytes that the settings choose, of a buffer of `length`."""
        settings = self.settings
        start = settings.start.within(length, itemsize)
        stop = length if settings.stop is None else settings.stop.within(length, itemsize)
        start, stop = (max(0, length + at) if at < 0 else at for at in (start, stop))
        if settings.past is not None:
            start = max(start, length - length % settings.past)
        return start, min(stop, length, length if settings.length is None else start + settings.length)

    def is_on(self, ranks: Array) -> Array:
        """Which of these world ranks `rank=` names."""
        return _among(ranks, self.settings.rank)

    def touches(self, senders: Array, receivers: Array, per_host: int) -> Array:
        """Which contributions, from world rank to world rank, pass through the faulty part."""
        settings = self.settings
        if self.stage is Stage.INPUT:
            return self.is_on(senders) & (receivers >= 0)
        if self.stage is Stage.OWN:
            return self.is_on(senders) & (senders == receivers)  # type: ignore[no-any-return]
        hit: Array = (senders != receivers) & (self.is_on(senders) | self.is_on(receivers))
        hit &= _among(senders, settings.sender) & _among(senders, settings.link[:1])
        hit &= _among(receivers, settings.receiver) & _among(receivers, settings.link[1:])
        hit &= _among(senders // per_host, settings.host) | _among(receivers // per_host, settings.host)
        return hit & (senders // per_host != receivers // per_host) if settings.between else hit


def _among(numbers: Array, chosen: tuple[int, ...]) -> Array:
    return np.isin(numbers, chosen) if chosen else np.ones(numbers.shape, bool)
