"""A side channel for MLX, which has none: TCP to rank 0, on the address that MLX used to start and has since let go."""

import json
import os
import socket
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rankproof.comm.exchange import ExchangeError, unwrap, wrap

Address = tuple[str, int]

_SECONDS_TO_GATHER = 6.0
_GREETING = b"rankproof hub 1"
_HELLO = struct.Struct(f"<{len(_GREETING)}sII")
_HEADER = struct.Struct("<I48sI")


class HubMailbox:
    """Rank 0 holds a line to every rank, and passes on what is not for itself."""

    def __init__(self, rank: int, lines: Mapping[int, socket.socket]) -> None:
        self._rank = rank
        self._lines = {peer: (line, threading.Lock()) for peer, line in lines.items()}
        self._arrived: dict[bytes, bytes] = {}
        for line in lines.values():
            line.settimeout(None)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._listen, args=(line,), name="hub", daemon=True).start()

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._route(to, topic.encode(), message)

    def take(self, topic: str) -> bytes | None:
        return self._arrived.pop(topic.encode(), None)

    def close(self) -> None:
        for line, _ in self._lines.values():
            with suppress(OSError), line:
                line.shutdown(socket.SHUT_RDWR)

    def _route(self, to: int, topic: bytes, message: bytes) -> None:
        if to == self._rank:
            self._arrived[topic] = message
            return
        line, lock = self._lines[to if self._rank == 0 else 0]
        # A rank that has gone is for the watchdog to name.
        with lock, suppress(OSError):
            line.sendall(wrap(_HEADER.pack(to, topic, len(message))) + message)

    def _listen(self, line: socket.socket) -> None:
        with suppress(OSError, ExchangeError):
            while True:
                to, topic, length = _HEADER.unpack(read_wrapped(line, _HEADER.size))
                self._route(to, topic.rstrip(b"\0"), _read(line, length))


def mlx_address(backend: str, environ: Mapping[str, str] = os.environ) -> Address | None:
    """Where rank 0 listens while MLX starts, if that is known."""
    if backend == "mlx-ring":
        return next(iter(ring_addresses(environ)), None)
    if backend.startswith("mlx-jaccl"):
        with suppress(ValueError, KeyError):
            return _split(environ.get("JACCL_COORDINATOR") or environ["MLX_JACCL_COORDINATOR"])
    return None


def ring_addresses(environ: Mapping[str, str] = os.environ) -> list[Address]:
    """The first address of each rank of MLX's TCP ring. Empty if its host file cannot be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return [_split(addresses[0]) for addresses in json.loads(Path(environ["MLX_HOSTFILE"]).read_bytes())]
    return []


def listen_on(address: Address, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=backlog)


def open_hub(address: Address, rank: int, size: int) -> HubMailbox | None:
    """None on every rank unless all of them reach rank 0, which those of a ring need not."""
    lines = _gather(address, size) if rank == 0 else _dial(address, rank, size)
    return HubMailbox(rank, lines) if lines else None


def _split(address: str) -> Address:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _gather(address: Address, size: int) -> dict[int, socket.socket]:
    lines: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    with suppress(OSError), listen_on(address, size) as server:
        while len(lines) < size - 1 and (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            line = server.accept()[0]
            line.settimeout(left)
            with suppress(OSError, ExchangeError):
                greeting, rank, world = _HELLO.unpack(read_wrapped(line, _HELLO.size))
                if greeting == _GREETING and world == size and 0 < rank < size and rank not in lines:
                    lines[rank] = line
                    continue
            line.close()
    whole = len(lines) == size - 1
    for line in lines.values():
        with suppress(OSError):
            line.sendall(wrap(_GREETING)) if whole else line.close()
    return lines if whole else {}


def _dial(address: Address, rank: int, size: int) -> dict[int, socket.socket]:
    deadline = time.monotonic() + _SECONDS_TO_GATHER
    while (left := deadline - time.monotonic()) > 0:
        try:
            line = socket.create_connection(address, left)
        except ConnectionRefusedError:
            time.sleep(0.02)
            continue
        except OSError:
            break
        with suppress(OSError, ExchangeError):
            line.settimeout(3 * _SECONDS_TO_GATHER)
            line.sendall(wrap(_HELLO.pack(_GREETING, rank, size)))
            if read_wrapped(line, len(_GREETING)) == _GREETING:
                return {0: line}
        line.close()
        break
    return {}


def read_wrapped(line: socket.socket, length: int) -> bytes:
    return unwrap(_read(line, len(wrap(bytes(length)))))


def _read(line: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (more := line.recv(min(length - len(data), 1 << 20))):
            raise ConnectionError("the line was closed")
        data += more
    return bytes(data)
