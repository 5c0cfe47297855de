"""Waits for the ranks of an MLX job before MLX does, since its `init` holds the GIL, has no limit and names nobody.

The ranks use the addresses and the routes that MLX is about to use: each dials the next on a ring, or rank 0 for JACCL.
Each tells its peers all that it knows, so one gap in a ring hides no other rank. No rank goes on until it has heard
that all have stopped listening, or MLX could connect to us and not to its peer.
"""

import os
import select
import socket
import struct
import time
from contextlib import ExitStack, suppress

import msgspec

from rankproof.backends.mlx.transport import read_cabling
from rankproof.comm.exchange import ExchangeError, wrap
from rankproof.comm.hub import Address, listen_on, mlx_address, read_wrapped, ring_addresses
from rankproof.errors import UsageError
from rankproof.jobs.joining import JoinError, host_name

JACCL_CHECKS = (
    "check that `ibv_devices` there lists the host file's devices; if none, run `rdma_ctl enable` in recovery mode",
    "check the Thunderbolt cables, and that each RDMA port's interface is up and has an IPv4 address",
    "check that every host reaches the first host's address, and has macOS 26.2 or later",
)

_GREETING = b"rankproof roll call 1"
_HEADER = struct.Struct(f"<{len(_GREETING)}sII")
_TICK = 0.02
_SECONDS_TO_ANSWER = 2.0


class _Roll(msgspec.Struct):
    hosts: dict[int, str]
    """Of the ranks that have started."""
    ready: set[int]
    """The ranks that have heard from all who dial them, and have let go of their address."""
    given_up: bool = False

    def merge(self, other: "_Roll") -> "_Roll":
        return _Roll(self.hosts | other.hosts, self.ready | other.ready, self.given_up or other.given_up)


def await_mlx_ranks(backend: str, seconds: float) -> None:
    """Raises `JoinError` if some rank has not come within `seconds`. Variables that make no sense are left to MLX."""
    first, spelled = mlx_address(backend), os.environ.get("MLX_RANK", "")
    ring = ring_addresses() if backend == "mlx-ring" else []
    size = len(read_cabling(os.environ)) if "jaccl" in backend else len(ring)
    if first is None or not spelled.isdecimal() or size < 2 or (rank := int(spelled)) >= size:
        return
    if ring:
        roll_call = _RollCall(rank, size, own=ring[rank], callers=1, peer=ring[(rank + 1) % size])
    elif rank == 0:
        roll_call = _RollCall(rank, size, own=first, callers=size - 1, peer=None)
    else:
        roll_call = _RollCall(rank, size, own=None, callers=0, peer=first)
    roll = roll_call.run(seconds)
    if len(roll.ready) < size:
        raise _explain(roll, size, seconds, ring or [first])


def _explain(roll: _Roll, size: int, seconds: float, addresses: list[Address]) -> JoinError:
    """A rank is missing if the one that it should have dialled, or been dialled by, has come and not heard from it."""
    present, absent = roll.hosts, set(range(size)) - roll.hosts.keys()
    if len(addresses) > 1:
        missing = {rank for rank in absent if (rank - 1) % size in present or (rank + 1) % size in present}
    else:
        missing = absent if 0 in present else {0}
    clues = [
        f"rank {rank} should be at {host}:{port}: check that it started, and that the others can reach that address"
        for rank, (host, port) in enumerate(addresses)
        if rank in missing or (rank in present and rank not in roll.ready and not missing)
    ]
    return JoinError(present, missing, size, seconds, *clues)


class _RollCall:
    def __init__(self, rank: int, size: int, own: Address | None, callers: int, peer: Address | None) -> None:
        """This rank listens at `own` for so many `callers`, and dials `peer`."""
        self._rank, self._size, self._own, self._callers, self._peer = rank, size, own, callers, peer
        self._roll = _Roll({rank: host_name()}, set())
        self._told: dict[socket.socket, _Roll | None] = {}
        """The open lines, and what each was last told."""
        self._unproven: set[socket.socket] = set()
        """Callers that have not yet shown themselves to be ranks of this job."""
        self._sockets = ExitStack()

    def run(self, seconds: float) -> _Roll:
        deadline = time.monotonic() + seconds
        with self._sockets:
            listener = self._listen()
            while len(self._roll.ready) < self._size and not self._roll.given_up:
                self._dial()
                self._hear(listener)
                if listener is not None and not self._callers:
                    listener.close()
                    listener = None
                ready = {self._rank} if listener is None else set()
                self._roll = self._roll.merge(_Roll({}, ready, time.monotonic() > deadline))
                self._tell()
            self._hang_up()
        return self._roll

    def _listen(self) -> socket.socket | None:
        if self._own is None:
            return None
        try:
            return self._sockets.enter_context(listen_on(self._own, self._size))
        except OSError as error:
            host, port = self._own
            raise UsageError(
                f"cannot listen at {host}:{port} ({os.strerror(error.errno or 0)}): "
                "check that the host file gives this host an address of its own, and that no other job uses the port"
            ) from error

    def _dial(self) -> None:
        if self._peer is not None:
            with suppress(OSError):
                self._open(socket.create_connection(self._peer, _SECONDS_TO_ANSWER))
                self._peer = None

    def _open(self, line: socket.socket) -> socket.socket:
        self._sockets.enter_context(line).settimeout(_SECONDS_TO_ANSWER)
        self._told[line] = None
        return line

    def _hear(self, listener: socket.socket | None) -> None:
        for line in select.select([*self._told, *filter(None, [listener])], [], [], _TICK)[0]:
            if line is listener:
                self._unproven.add(self._open(line.accept()[0]))
            elif (heard := self._read(line)) is None:
                del self._told[line]
            else:
                self._roll = self._roll.merge(heard)
                if line in self._unproven:
                    self._unproven.remove(line)
                    self._callers -= 1

    def _read(self, line: socket.socket) -> _Roll | None:
        """None if the line has closed, or is not from this job."""
        with suppress(OSError, ExchangeError):
            greeting, size, length = _HEADER.unpack(read_wrapped(line, _HEADER.size))
            if (greeting, size) == (_GREETING, self._size):
                return msgspec.json.decode(read_wrapped(line, length), type=_Roll)
        return None

    def _tell(self) -> None:
        body = msgspec.json.encode(self._roll)
        for line, told in self._told.items():
            if told != self._roll and line not in self._unproven:
                self._told[line] = self._roll
                with suppress(OSError):
                    line.sendall(wrap(_HEADER.pack(_GREETING, self._size, len(body))) + wrap(body))

    def _hang_up(self) -> None:
        """Half-close and drain, so that closing sends no RST, which could lose our last message."""
        for line in self._told:
            with suppress(OSError):
                line.shutdown(socket.SHUT_WR)
        for line in self._told:
            with suppress(OSError):
                while line.recv(1 << 16):
                    pass
