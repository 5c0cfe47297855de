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

from rankproof.backends.mlx.transport import mlx_address, read_cabling, ring_addresses
from rankproof.comm.framing import ExchangeError, receive_wrapped, wrap
from rankproof.comm.hub import Address, listen_on
from rankproof.errors import UsageError
from rankproof.jobs.joining import JoinError, host_name

_GREETING = b"rankproof roll call 1"
_HEADER = struct.Struct(f"<{len(_GREETING)}sII")
_TICK = 0.02
_SECONDS_TO_ANSWER = 2.0


class _Membership(msgspec.Struct):
    hosts: dict[int, str]
    """Of the ranks that have started."""
    ready: set[int]
    """The ranks that have heard from all who dial them, and have let go of their address."""
    given_up: bool = False

    def merge(self, other: "_Membership") -> "_Membership":
        return _Membership(self.hosts | other.hosts, self.ready | other.ready, self.given_up or other.given_up)


def await_mlx_ranks(backend: str, seconds: float) -> None:
    """Raises `JoinError` if some rank has not come within `seconds`. Variables that make no sense are left to MLX."""
    first, spelled = mlx_address(backend), os.environ.get("MLX_RANK", "")
    ring = ring_addresses() if backend == "mlx-ring" else []
    size = len(read_cabling(os.environ)) if "jaccl" in backend else len(ring)
    if first is None or not spelled.isdecimal() or size < 2 or (rank := int(spelled)) >= size:
        return
    if ring:
        rendezvous = _Rendezvous(rank, size, own=ring[rank], callers=1, peer=ring[(rank + 1) % size])
    elif rank == 0:
        rendezvous = _Rendezvous(rank, size, own=first, callers=size - 1, peer=None)
    else:
        rendezvous = _Rendezvous(rank, size, own=None, callers=0, peer=first)
    membership = rendezvous.run(seconds)
    if len(membership.ready) < size:
        raise _explain(membership, size, seconds, ring or [first])


def _explain(membership: _Membership, size: int, seconds: float, addresses: list[Address]) -> JoinError:
    """Name the missing ranks.

    A rank is missing if the one that it should have dialled, or been dialled by, has come and not heard from it.
    """
    present, absent = membership.hosts, set(range(size)) - membership.hosts.keys()
    if len(addresses) > 1:
        missing = {rank for rank in absent if (rank - 1) % size in present or (rank + 1) % size in present}
    else:
        missing = absent if 0 in present else {0}
    clues = [
        f"rank {rank} should be at {host}:{port}: check that it started, and that the others can reach that address"
        for rank, (host, port) in enumerate(addresses)
        if rank in missing or (rank in present and rank not in membership.ready and not missing)
    ]
    return JoinError(present, missing, size, seconds, *clues)


class _Rendezvous:
    def __init__(self, rank: int, size: int, own: Address | None, callers: int, peer: Address | None) -> None:
        """This rank listens at `own` for so many `callers`, and dials `peer`."""
        self._rank, self._size, self._own, self._callers, self._peer = rank, size, own, callers, peer
        self._membership = _Membership({rank: host_name()}, set())
        self._sent: dict[socket.socket, _Membership | None] = {}
        """The open connections, and what was last sent on each."""
        self._unidentified: set[socket.socket] = set()
        """Callers that have not yet shown themselves to be ranks of this job."""
        self._sockets = ExitStack()

    def run(self, seconds: float) -> _Membership:
        deadline = time.monotonic() + seconds
        with self._sockets:
            listener = self._listen()
            while len(self._membership.ready) < self._size and not self._membership.given_up:
                self._connect()
                self._receive(listener)
                if listener is not None and not self._callers:
                    listener.close()
                    listener = None
                ready = {self._rank} if listener is None else set()
                self._membership = self._membership.merge(_Membership({}, ready, time.monotonic() > deadline))
                self._broadcast()
            self._close()
        return self._membership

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

    def _connect(self) -> None:
        if self._peer is not None:
            with suppress(OSError):
                self._open(socket.create_connection(self._peer, _SECONDS_TO_ANSWER))
                self._peer = None

    def _open(self, connection: socket.socket) -> socket.socket:
        self._sockets.enter_context(connection).settimeout(_SECONDS_TO_ANSWER)
        self._sent[connection] = None
        return connection

    def _receive(self, listener: socket.socket | None) -> None:
        for connection in select.select([*self._sent, *filter(None, [listener])], [], [], _TICK)[0]:
            if connection is listener:
                self._unidentified.add(self._open(connection.accept()[0]))
            elif (received := self._read(connection)) is None:
                del self._sent[connection]
            else:
                self._membership = self._membership.merge(received)
                if connection in self._unidentified:
                    self._unidentified.remove(connection)
                    self._callers -= 1

    def _read(self, connection: socket.socket) -> _Membership | None:
        """The next message. None if the connection has closed, or is not from this job."""
        with suppress(OSError, ExchangeError):
            greeting, size, length = _HEADER.unpack(receive_wrapped(connection, _HEADER.size))
            if (greeting, size) == (_GREETING, self._size):
                return msgspec.json.decode(receive_wrapped(connection, length), type=_Membership)
        return None

    def _broadcast(self) -> None:
        body = msgspec.json.encode(self._membership)
        for connection, sent in self._sent.items():
            if sent != self._membership and connection not in self._unidentified:
                self._sent[connection] = self._membership
                with suppress(OSError):
                    connection.sendall(wrap(_HEADER.pack(_GREETING, self._size, len(body))) + wrap(body))

    def _close(self) -> None:
        """Half-close and drain, so that closing sends no RST, which could lose our last message."""
        for connection in self._sent:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        for connection in self._sent:
            with suppress(OSError):
                while connection.recv(1 << 16):
                    pass
