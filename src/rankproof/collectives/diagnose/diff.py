"""Which bytes of a buffer are wrong, found a chunk at a time so that no second copy of it is ever held."""

from collections.abc import Iterator

import numpy as np

from rankproof.collectives.diagnose.wrong_call import WrongCall
from rankproof.collectives.payload.stream import Segment, read_joined
from rankproof.model.cases import DTYPES, Array, DType
from rankproof.model.sweep import Example
from rankproof.units import KIB, Spans, merge_spans

CHUNK = 256 * KIB
_RANGES_KEPT = 8
_EXAMPLES = 3
# Most hypotheses fail at once, so a test starts with few bytes and then grows fast.
_FIRST_WIDTH, _GROWTH = 64, 8


def by_element(mask: Array, itemsize: int) -> Array:
    """Reduce one flag per byte to one per element, which is set if any of its bytes is."""
    if itemsize > 8:
        return mask.reshape(-1, itemsize).any(axis=1)  # type: ignore[return-value]
    flags: Array = mask.view(f"u{itemsize}") != 0
    return flags


def format_element(value: Array) -> str:
    """One element as text, with every digit that tells it from its neighbours."""
    if value.dtype.kind == "b":
        byte = int(value.view(np.uint8)[0])
        return str(bool(byte)) if byte < 2 else hex(byte)
    if value.dtype.kind in "iuc":
        return str(value[0])
    with np.errstate(all="ignore"):
        return str(value[0] if value.dtype.itemsize == 8 else value.astype(np.float32)[0]).removesuffix(".0")


class BufferDiff:
    """The difference between a buffer and the bytes that it should hold."""

    def __init__(self, observed: Array, segments: list[Segment], dtype: DType) -> None:
        self.observed, self.segments, self.dtype = observed, segments, dtype
        self.length = len(observed)
        self.wrong_bytes = self.wrong_elements = 0
        self.ranges: Spans = ()
        """The first runs of wrong elements."""
        self.first = self.last = 0
        """The wrong bytes lie in `first` to `last`, half-open."""
        self._wrong_chunks: list[int] = []
        for start in range(0, self.length, CHUNK):
            stop = min(start + CHUNK, self.length)
            self._scan(start, observed[start:stop] != self.expected(start, stop))

    def _scan(self, start: int, wrong: Array) -> None:
        if not (count := int(np.count_nonzero(wrong))):
            return
        if not self.wrong_bytes:
            self.first = start + int(wrong.argmax())
        self.last = start + len(wrong) - int(wrong[::-1].argmax())
        self.wrong_bytes += count
        self._wrong_chunks.append(start)
        elements = by_element(wrong, self.dtype.size)
        self.wrong_elements += int(np.count_nonzero(elements))
        if len(self.ranges) <= _RANGES_KEPT:
            edges = np.flatnonzero(np.diff(elements, prepend=False, append=False)) + start // self.dtype.size
            runs = edges[: 2 * _RANGES_KEPT + 4].reshape(-1, 2).tolist()
            self.ranges = merge_spans([*self.ranges, *((low, high) for low, high in runs)])

    def expected(self, start: int, stop: int) -> Array:
        return read_joined(self.segments, start, stop)

    def wrong_spans(self, start: int) -> Iterator[tuple[int, int]]:
        """Spans that cover the wrong bytes from the element at `start`, the first ones short."""
        width = _FIRST_WIDTH
        for chunk in self._wrong_chunks:
            low, end = max(start, chunk), min(chunk + CHUNK, self.length)
            while low < min(end, self.last):
                yield low, min(low + width, end)
                low, width = low + width, min(_GROWTH * width, CHUNK)

    def next_wrong(self, start: int) -> int | None:
        """The first wrong byte from `start` on."""
        for low, high in self.wrong_spans(start - start % self.dtype.size):
            wrong = self.observed[low:high] != self.expected(low, high)
            wrong[: max(0, start - low)] = False
            if wrong.any():
                return low + int(wrong.argmax())
        return None

    def examples(self) -> tuple[Example, ...]:
        """The first few wrong elements, with their right values."""
        item, dtype = self.dtype.size, self.dtype.numpy
        indices = [index for start, stop in self.ranges for index in range(start, min(stop, start + _EXAMPLES))]
        spans = [(index, index * item, (index + 1) * item) for index in indices[:_EXAMPLES]]
        return tuple(
            Example(
                index,
                format_element(self.expected(low, high).view(dtype)),
                format_element(self.observed[low:high].view(dtype)),
            )
            for index, low, high in spans
        )

    def first_ranges(self) -> Spans:
        return self.ranges[:_RANGES_KEPT]


def count_wrong_elements(call: WrongCall) -> int:
    """Count the wrong elements of a call's output. It is at least 1, even if the call only changed other memory."""
    if call.output is None:
        return 1
    right = call.payload.output(call.serial, call.rank)
    return max(1, BufferDiff(call.output, right, DTYPES[call.payload.case.dtype]).wrong_elements)
