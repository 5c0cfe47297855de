"""A side channel for a library that has none: a TCP connection from every rank to rank 0."""

import socket
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from rankproof.comm.framing import ExchangeError, receive_exactly, receive_wrapped, wrap

Address = tuple[str, int]

_SECONDS_TO_GATHER = 6.0
_GREETING = b"rankproof hub 1"
_HELLO = struct.Struct(f"<{len(_GREETING)}sII")
_HEADER = struct.Struct("<I48sI")


class HubMailbox:
    """Rank 0 holds a connection to every rank, and passes on what is not for itself."""

    def __init__(self, rank: int, connections: Mapping[int, socket.socket]) -> None:
        self._rank = rank
        self._connections = {peer: (connection, threading.Lock()) for peer, connection in connections.items()}
        self._arrived: dict[bytes, bytes] = {}
        for connection in connections.values():
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._listen, args=(connection,), name="hub", daemon=True).start()

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._route(to, topic.encode(), message)

    def take(self, topic: str) -> bytes | None:
        return self._arrived.pop(topic.encode(), None)

    def close(self) -> None:
        for connection, _ in self._connections.values():
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _route(self, to: int, topic: bytes, message: bytes) -> None:
        if to == self._rank:
            self._arrived[topic] = message
            return
        connection, lock = self._connections[to if self._rank == 0 else 0]
        # A rank that has gone is for the watchdog to name.
        with lock, suppress(OSError):
            connection.sendall(wrap(_HEADER.pack(to, topic, len(message))) + message)

    def _listen(self, connection: socket.socket) -> None:
        with suppress(OSError, ExchangeError):
            while True:
                to, topic, length = _HEADER.unpack(receive_wrapped(connection, _HEADER.size))
                self._route(to, topic.rstrip(b"\0"), receive_exactly(connection, length))


def listen_on(address: Address, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=backlog)


def open_hub(address: Address, rank: int, size: int) -> HubMailbox | None:
    """Connect the ranks. None on every rank unless all of them reach rank 0, which those of a ring need not."""
    connections = _accept_all(address, size) if rank == 0 else _connect(address, rank, size)
    return HubMailbox(rank, connections) if connections else None


def _accept_all(address: Address, size: int) -> dict[int, socket.socket]:
    """The connection of every other rank, or none if some rank does not come."""
    connections: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    with suppress(OSError), listen_on(address, size) as server:
        while len(connections) < size - 1 and (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            connection = server.accept()[0]
            connection.settimeout(left)
            with suppress(OSError, ExchangeError):
                greeting, rank, world = _HELLO.unpack(receive_wrapped(connection, _HELLO.size))
                if greeting == _GREETING and world == size and 0 < rank < size and rank not in connections:
                    connections[rank] = connection
                    continue
            connection.close()
    if len(connections) < size - 1:
        for connection in connections.values():
            connection.close()
        return {}
    for connection in connections.values():
        with suppress(OSError):
            connection.sendall(wrap(_GREETING))
    return connections


def _connect(address: Address, rank: int, size: int) -> dict[int, socket.socket]:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while (left := deadline - time.monotonic()) > 0:
        try:
            connection = socket.create_connection(address, left)
        except ConnectionRefusedError:
            time.sleep(0.02)
            continue
        except OSError:
            break
        with suppress(OSError, ExchangeError):
            connection.settimeout(3 * _SECONDS_TO_GATHER)
            connection.sendall(wrap(_HELLO.pack(_GREETING, rank, size)))
            if receive_wrapped(connection, len(_GREETING)) == _GREETING:
                return {0: connection}
        connection.close()
        break
    return {}
