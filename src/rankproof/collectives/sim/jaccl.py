"""How MLX's JACCL cuts a call into wires, directions and frames. Read in mlx/distributed/jaccl/lib/jaccl/."""

from collections.abc import Iterator
from dataclasses import dataclass

from rankproof.model.cases import Case
from rankproof.model.meaning import neighbours
from rankproof.units import KIB

FRAMES_IN_FLIGHT = 2
_SMALLEST_FRAME, _LARGEST_FRAME = 4 * KIB, 512 * KIB
_RING_ALL_REDUCE_SWITCH, _RING_SCATTER_SWITCH = 32 * KIB, 64 * KIB
_MESH_WIRES_SWITCH, _MESH_SCATTER_SWITCH = 512 * KIB, 32 * KIB
_DIRECTIONS = ("right", "left")


@dataclass(frozen=True, slots=True)
class Frame:
    """One transfer's bytes in a rank's output. With no wire, it is a copy within the rank."""

    start: int
    stop: int
    origin: int | None = None
    """On the ring, the rank from which it sets out."""
    wire: int | None = None
    direction: str | None = None
    number: int | None = None
    """Its place among the frames of its slice."""

    def hops(self, receiver: int, group_size: int) -> list[tuple[int, int]]:
        """The links of the ring that it crosses."""
        if self.origin is None:
            return []
        step = 1 if self.direction == "right" else -1
        ranks = [
            (self.origin + step * turn) % group_size for turn in range((receiver - self.origin) * step % group_size)
        ]
        return [(rank, (rank + step) % group_size) for rank in ranks]


def frame_size(message: int) -> int:
    """The largest 4 KiB x 2^k that is not above the message."""
    return min(_LARGEST_FRAME, max(_SMALLEST_FRAME, 1 << message.bit_length() >> 1))


def ring_frames(case: Case, group_size: int, rank: int, wires: int) -> list[Frame]:
    """The frames that fill a rank's output on the ring."""
    total, item = case.size, case.itemsize
    if case.op == "send_recv":
        sender = neighbours(case, rank, group_size)[1]
        way = "left" if sender == (rank + 1) % group_size else "right"
        return list(_slices(0, total, total, 1, wires, {way: sender}))
    if case.op == "all_gather":
        frames = [Frame(rank * total, (rank + 1) * total)]
        for peer in (peer for peer in range(group_size) if peer != rank):
            frames += _slices(peer * total, total, total, 1, wires, dict.fromkeys(_DIRECTIONS, peer))
        return frames
    if case.op == "reduce_scatter":
        wires = 1 if total <= _RING_SCATTER_SWITCH or case.count < 2 * wires else wires
        return list(
            _slices(0, total, total, item, wires, {"right": (rank + 1) % group_size, "left": (rank - 1) % group_size})
        )
    narrow = total <= _RING_ALL_REDUCE_SWITCH or case.count < 2 * group_size * wires
    chunk, frames = -(-case.count // group_size) * item, []
    for number in range(group_size):
        # The rank on which a chunk's sum is finished sends it round.
        origins = {"right": (number - 1) % group_size} | ({} if narrow else {"left": (number + 1) % group_size})
        frames += _slices(number * chunk, chunk, total - number * chunk, item, 1 if narrow else wires, origins)
    return frames


def mesh_frames(case: Case, group_size: int, rank: int, wires: int) -> list[Frame]:
    """The frames that fill a rank's output on the mesh."""
    total, item = case.size, case.itemsize
    wires = wires if total >= _MESH_WIRES_SWITCH else 1
    if case.op == "all_gather":
        peers = (peer for peer in range(group_size) if peer != rank)
        frames = [frame for peer in peers for frame in _slices(peer * total, total, total, 1, wires, {None: None})]
        return [Frame(rank * total, (rank + 1) * total), *frames]
    unit = 1 if case.op == "send_recv" else item
    share = -(-total // unit // wires) * unit
    if case.op != "all_reduce" or group_size <= 2 or share <= _MESH_SCATTER_SWITCH:
        return list(_slices(0, total, total, unit, wires, {None: None}))
    frames = []
    for wire in range(wires):
        # Scatter then gather: a chunk for each rank, and then the elements that are left over.
        start, stop = wire * share, min(total, (wire + 1) * share)
        chunk = (stop - start) // item // group_size * item
        edges = [start + number * chunk for number in range(group_size + 1)]
        for low, high in zip(edges, [*edges[1:], stop], strict=True):
            frames += _cut(low, high, high - low, None, wire, None)
    return frames


def _slices(
    at: int, length: int, limit: int, unit: int, wires: int, origins: dict[str, int] | dict[None, None]
) -> Iterator[Frame]:
    """`length` bytes from `at`, of which `limit` exist, as one slice of whole units for each direction and wire."""
    share = -(-length // unit // (len(origins) * wires)) * unit
    for lane, (direction, origin) in enumerate(origins.items()):
        for wire in range(wires):
            start = (lane * wires + wire) * share
            yield from _cut(at + start, at + min(start + share, length, limit), share, origin, wire, direction)


def _cut(start: int, stop: int, message: int, origin: int | None, wire: int, direction: str | None) -> Iterator[Frame]:
    """The frames of one slice, whose length follows from that of the `message`."""
    step = frame_size(message)
    for number, low in enumerate(range(start, stop, step)):
        yield Frame(low, min(low + step, stop), origin, wire, direction, number)
