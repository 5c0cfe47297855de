"""A side channel on which any rank can reach any other, with no hub: TCP connections that are dialled when needed."""

import asyncio
import hashlib
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from enum import Enum

from rankproof.comm.framing import ExchangeError, unwrap, wrap
from rankproof.comm.hub import Address

TOKEN_BYTES = 16
_HEADER = struct.Struct(f"<{TOKEN_BYTES}sI")
_WRAPPED_HEADER = len(wrap(bytes(_HEADER.size)))
# What may wait for a rank that has stopped reading.
_MOST_UNSENT = 1 << 24
# A question takes a descriptor for as long as it is open, and the job needs its own.
_MOST_QUESTIONS = 128
_SECONDS_TO_DIAL = 10.0
_BROKEN = (OSError, EOFError, ExchangeError)


class Silence(Enum):
    """Why a question has no answer."""

    GONE = "nothing listens at its address"
    MUTE = "it did not answer in time"


class PeerNetwork:
    """One rank's end. It belongs to one event loop, and never raises for another rank's trouble."""

    def __init__(self, listener: socket.socket, addresses: Sequence[Address], token: bytes) -> None:
        """`token` is the job's secret. A connection that does not give it is closed."""
        self._listener, self._addresses, self._token = listener, addresses, token
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._unsent: dict[int, bytearray] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._questions = asyncio.Semaphore(_MOST_QUESTIONS)

    @property
    def public_id(self) -> str:
        """The same on all the job's ranks, and no secret."""
        return hashlib.sha256(self._token).hexdigest()[:12]

    async def serve(self, handle: Callable[[bytes], Awaitable[bytes | None]]) -> None:
        """Give `handle` each message from now on. What it returns goes back as the answer."""

        async def listen(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            while (body := await self._read(reader)) is not None:
                if (answer := await handle(body)) is not None:
                    writer.write(self._packet(answer))
            writer.close()

        self._server = await asyncio.start_server(listen, sock=self._listener)

    def post(self, rank: int, body: bytes) -> None:
        """Send without an answer, in order, on a connection that stays open. It is lost if the rank is out of reach."""
        writer = self._writers.get(rank)
        if writer is not None and not writer.is_closing():
            if writer.transport.get_write_buffer_size() < _MOST_UNSENT:
                writer.write(self._packet(body))
        elif rank in self._unsent:
            self._unsent[rank] += self._packet(body)
        else:
            self._unsent[rank] = bytearray(self._packet(body))
            self._tasks.add(task := asyncio.create_task(self._dial(rank)))
            task.add_done_callback(self._tasks.discard)

    async def ask(self, rank: int, body: bytes, seconds: float) -> bytes | Silence:
        """Send on a connection of its own, and wait for the answer."""
        async with self._questions:
            try:
                async with asyncio.timeout(seconds):
                    reader, writer = await asyncio.open_connection(*self._addresses[rank])
                    try:
                        writer.write(self._packet(body))
                        answer = await self._read(reader)
                    finally:
                        writer.close()
            except (ConnectionRefusedError, ConnectionResetError):
                return Silence.GONE
            except OSError:
                return Silence.MUTE
        return Silence.GONE if answer is None else answer

    def describe(self, rank: int) -> str:
        host, port = self._addresses[rank]
        return f"{host}, port {port}"

    async def flush(self) -> None:
        """Wait until what was posted has left this process."""
        while self._unsent or any(writer.transport.get_write_buffer_size() for writer in self._writers.values()):
            await asyncio.sleep(0.001)

    async def _dial(self, rank: int) -> None:
        with suppress(OSError):
            async with asyncio.timeout(_SECONDS_TO_DIAL):
                self._writers[rank] = (await asyncio.open_connection(*self._addresses[rank]))[1]
            self._writers[rank].write(self._unsent[rank])
        del self._unsent[rank]

    def _packet(self, body: bytes) -> bytes:
        wrapped = wrap(body)
        return wrap(_HEADER.pack(self._token, len(wrapped))) + wrapped

    async def _read(self, reader: asyncio.StreamReader) -> bytes | None:
        """The next message, or None if the connection has ended or is a stranger's."""
        with suppress(*_BROKEN):
            token, length = _HEADER.unpack(unwrap(await reader.readexactly(_WRAPPED_HEADER)))
            if token == self._token:
                return unwrap(await reader.readexactly(length))
        return None


def address_toward(host: str) -> str:
    """This machine's address on its route to a host. No packet is sent."""
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
