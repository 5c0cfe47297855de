"""Zstandard streams, unpacked a block at a time."""

from collections.abc import Iterator

from rankproof.checkpoints.folder import ReadAt
from rankproof.checkpoints.results import BeyondLimit, DamageError
from rankproof.units import KIB, MIB, rough_size

_KEPT = 64 * KIB
"""How much of a stream's end stays in memory."""


class _Source:
    """A range of a file, as the stream that the decompressor reads."""

    def __init__(self, read: ReadAt, start: int, length: int) -> None:
        self._read, self._at, self._stop = read, start, start + length

    def read(self, size: int) -> bytes:
        start, self._at = self._at, min(self._at + size, self._stop)
        return self._read(start, self._at - start)


def unpack(read: ReadAt, start: int, length: int) -> Iterator[bytes]:
    """The unpacked content of a range of a file, in blocks."""
    import zstandard

    source = _Source(read, start, length)
    try:
        with zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True) as stream:  # type: ignore[arg-type]
            while block := stream.read(256 * KIB):
                yield block
    except zstandard.ZstdError as error:
        raise DamageError(f"holds compressed data that cannot be unpacked ({error})", "corrupt") from None


def open_unpacked(read: ReadAt, start: int, length: int, limit: int) -> tuple[ReadAt, int]:
    """A function that reads any range of the unpacked stream, and the stream's length.

    Both ends are kept in memory, since a zip's framing lies there. Anything else is unpacked anew.
    """
    head, tail, size = b"", b"", 0
    for block in unpack(read, start, length):
        head += block[: MIB - len(head)]
        tail = (tail + block)[-_KEPT:]
        size += len(block)
        if size > limit:
            raise BeyondLimit(f"holds compressed data that unpacks beyond rankproof's limit of {rough_size(limit)}")

    def read_unpacked(at: int, count: int) -> bytes:
        if at < 0 or not 0 <= count <= size - at:
            raise DamageError("holds compressed data that ends too early", "corrupt")
        if at + count <= len(head):
            return head[at : at + count]
        if at >= size - len(tail):
            return tail[at - size + len(tail) :][:count]
        content = bytearray()
        for block in unpack(read, start, length):
            content += block[at : at + count - len(content)]
            at = max(at - len(block), 0)
            if len(content) == count:
                break
        return bytes(content)

    return read_unpacked, size
