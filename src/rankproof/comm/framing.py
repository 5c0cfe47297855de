"""Turns a message into bytes for a stream, a damaged link or a command line, and back."""

import base64
import socket
import struct
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from rankproof.errors import RankproofError

T = TypeVar("T")

_COPIES = 3
_WORD = struct.Struct("<I")
_LARGEST_READ = 1 << 20


class ExchangeError(RankproofError):
    """A message between ranks arrived with no copy intact."""


def frame(body: bytes) -> bytes:
    """The body after its length, for a stream that can be trusted."""
    return _WORD.pack(len(body)) + body


class FrameReader:
    """Collects a stream's bytes as they come. A frame that its writer never finished is never returned."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The bodies that these bytes complete."""
        self._unread += data
        bodies, start = [], 0
        while start + _WORD.size <= len(self._unread):
            stop = start + _WORD.size + _WORD.unpack_from(self._unread, start)[0]
            if stop > len(self._unread):
                break
            bodies.append(bytes(self._unread[start + _WORD.size : stop]))
            start = stop
        del self._unread[:start]
        return bodies


def wrap(body: bytes) -> bytes:
    """Three copies of the body, each with its checksum, for a link that may be the one at fault."""
    return (_checksum(body) + body) * _COPIES


def unwrap(message: bytes) -> bytes:
    """The body of an intact copy, or else of the copies' bitwise majority. Raises `ExchangeError` if that fails too."""
    length = len(message) // _COPIES
    copies = [message[number * length : (number + 1) * length] for number in range(_COPIES)]
    if not any(map(_is_intact, copies)):
        a, b, c = map(int.from_bytes, copies)
        copies = [(a & b | a & c | b & c).to_bytes(length)]
    for copy in filter(_is_intact, copies):
        return copy[_WORD.size :]
    raise ExchangeError("a message between the ranks failed its checksum")


def _checksum(body: bytes) -> bytes:
    return _WORD.pack(zlib.crc32(body, 1))  # From 1, so that all zeros is no valid message.


def _is_intact(copy: bytes) -> bool:
    return copy[: _WORD.size] == _checksum(copy[_WORD.size :])


def receive_exactly(connection: socket.socket, length: int) -> bytes:
    """So many bytes. Raises `ConnectionError` if the peer closes first."""
    data = bytearray()
    while len(data) < length:
        if not (more := connection.recv(min(length - len(data), _LARGEST_READ))):
            raise ConnectionError("the connection was closed")
        data += more
    return bytes(data)


def receive_wrapped(connection: socket.socket, length: int) -> bytes:
    """A body of this length, which its sender passed through `wrap`."""
    return unwrap(receive_exactly(connection, _COPIES * (_WORD.size + length)))


def to_word(value: object) -> str:
    """One word that passes through shells, ssh and terminals unchanged. zlib adds a checksum."""
    return base64.b64encode(zlib.compress(msgspec.json.encode(value))).decode()


def from_word(word: str, kind: type[T]) -> T | None:
    """The value that `to_word` spelled. None if it is damaged, or of another type."""
    with suppress(ValueError, zlib.error, msgspec.DecodeError):
        return msgspec.json.decode(zlib.decompress(base64.b64decode(word)), type=kind)
    return None
