"""One rank's buffers for one call: filled, poisoned and set between canaries, and then checked byte for byte."""

from collections.abc import Callable

import numpy as np

from rankproof.backends.protocol import Request, View
from rankproof.collectives.diagnose.wrong_call import Stray, WrongCall
from rankproof.collectives.payload.markers import POISON, canary
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import Segment, read_joined
from rankproof.collectives.run.memory import ALIGNMENT, Memory
from rankproof.model import meaning
from rankproof.model.cases import DENSE_LAYOUTS, DTYPES, PATTERN_VALUES, Array, Case
from rankproof.model.layout import place
from rankproof.units import MIB

CANARY_BYTES = ALIGNMENT
# A smaller buffer stays in the cache, so a second pass over it costs little.
_ONE_PASS_FROM = 2 * MIB
_PIECE = MIB


def _aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


class Buffer:
    """A view between two canaries. Its elements, in logical order, are written and checked at `packed_at`."""

    def __init__(self, name: str, memory: Memory, start: int, case: Case, layout: str, count: int, canary: int) -> None:
        dtype = DTYPES[case.dtype]
        placement = place(layout, count, case.count, dtype.size)
        self.name = name
        self.view = View(
            None, start + CANARY_BYTES + placement.offset * dtype.size, dtype, placement.shape, placement.strides
        )
        self.length = count * dtype.size
        self._memory, self._canary, self._is_dense = memory, canary, placement.is_dense
        end = self.view.at + (self.length if placement.is_dense else self.view.span)
        guarded = _aligned(end) + CANARY_BYTES
        if placement.is_dense:
            self.packed_at, self.stop = self.view.at, guarded
            self._canaries = [(start, self.view.at - start), (end, guarded - end)]
        else:
            self.packed_at, self.stop = guarded, guarded + _aligned(self.length) + ALIGNMENT
            self._canaries = [(start, guarded - start)]

    def part(self, start: int, count: int) -> View:
        """The view of some whole pieces."""
        view = self.view
        view.arena = self._memory.arena
        if count * view.dtype.size == self.length:
            return view
        row = view.count // view.shape[0]
        at = view.at + start // row * view.strides[0] * view.dtype.size
        return View(view.arena, at, view.dtype, (count // row, *view.shape[1:]), view.strides)

    def paint_canaries(self) -> None:
        for at, length in self._canaries:
            self._memory.paint(at, length, self._canary)

    def spread(self) -> None:
        """Copy the elements from `packed_at` into a view that has gaps."""
        if not self._is_dense:
            self._memory.copy(self._packed(), self.view)

    def collect(self) -> bool:
        """Copy the elements back to `packed_at`, and say whether everything around and between them is untouched."""
        memory = self._memory
        if not self._is_dense:
            memory.copy(self.view, self._packed())
            # With the elements themselves painted over, one comparison covers every gap.
            view = self.view
            memory.copy(View(view.arena, self._canaries[0][0], view.dtype, view.shape, (0,) * len(view.shape)), view)
        return all(memory.is_painted(at, length, self._canary) for at, length in self._canaries)

    def strays(self) -> list[Stray]:
        """The bytes around and between the elements that have changed."""
        found = []
        for at, length in self._canaries:
            changed = np.flatnonzero(self._memory.read(at, length) != self._canary) + (at - self.view.at)
            if len(changed):
                found.append(Stray(self.name, int(changed[0]), int(changed[-1]) + 1, len(changed), self.view.span))
        return found

    def _packed(self) -> View:
        view = self.view
        strides = tuple(int(np.prod(view.shape[axis + 1 :])) for axis in range(len(view.shape)))
        return View(view.arena, self.packed_at, view.dtype, view.shape, strides)


class CallBuffers:
    """The input and output of one call in flight. `rank` counts within the group."""

    def __init__(
        self, memory: Memory, start: int, payload: Payload, rank: int, *, in_place: bool, keeps_input: bool = True
    ) -> None:
        self.case = payload.case
        case, size = payload.case, payload.group_size
        self._memory, self._payload, self._rank = memory, payload, rank
        self._flows = meaning.flows(case, size, rank)
        self._sent = meaning.input_count(case, size, rank)
        self._received = self._flows[-1].at + self._flows[-1].count if self._flows else 0
        self._source = self._target = None
        self._input_start = self._output_start = 0
        around_input, around_output = canary(rank, is_output=False), canary(rank, is_output=True)
        self._shared = in_place and meaning.has_input(case, rank) and meaning.has_output(case, rank)
        if self._shared:
            longest = max(self._sent, self._received)
            self._source = self._target = Buffer(
                "buffer", memory, start, case, case.input_layout, longest, around_input
            )
            self._input_start = self._flows[rank].at if case.op in ("all_gather", "gather") else 0
            self._output_start = self._flows[0].start if case.op == "scatter" else 0
        else:
            if meaning.has_input(case, rank):
                self._source = Buffer("input", memory, start, case, case.input_layout, self._sent, around_input)
                start = self._source.stop
            if meaning.has_output(case, rank):
                self._target = Buffer("output", memory, start, case, case.output_layout, self._received, around_output)
        # What an in-place reduce leaves in a non-root's buffer is unspecified.
        self._keeps_input = keeps_input and not self._shared and not (in_place and case.op == "reduce")
        self._may_be_in_place = self._shared or not keeps_input
        self._buffers = list(dict.fromkeys(buffer for buffer in (self._source, self._target) if buffer is not None))
        self.stop = self._buffers[-1].stop
        self.output_bytes = self._received * case.itemsize
        self._serial = 0
        self._input: Segment | None = None
        self._has_nans = case.values in PATTERN_VALUES and DTYPES[case.dtype].real.family == "float"
        self._is_filled = False
        self._refills = (
            self._keeps_input
            and case.layouts <= DENSE_LAYOUTS
            and max(self._sent, self._received) * case.itemsize >= _ONE_PASS_FROM
            and not (self._has_nans or case.overwrites_input)
        )
        self._overwritten = self._source if case.overwrites_input else None
        # After the buffers lies what is written over the input, and then room to save an output that is in its way.
        self._next_input_at = self.stop
        if self._overwritten is not None:
            self.stop += _aligned(self._overwritten.length) * (2 if self._shared else 1)

    def open(self) -> Request:
        """The request for the back end. Call it once the memory is reserved."""
        case, size, rank = self._payload.case, self._payload.group_size, self._rank
        self.paint_canaries()
        return Request(
            case,
            self._source.part(self._input_start, self._sent) if self._source else None,
            self._target.part(self._output_start, self._received) if self._target else None,
            meaning.send_counts(case, size, rank),
            meaning.receive_counts(case, size, rank),
        )

    def paint_canaries(self) -> None:
        for buffer in self._buffers:
            buffer.paint_canaries()

    def fill(self, serial: int) -> None:
        """Write this call's input, and poison the output."""
        self._serial = serial
        if self._is_filled:
            self._is_filled = False
            return
        source, target = self._source, self._target
        if target is not None and not (self._shared and self._sent >= self._received):
            self._memory.paint(target.packed_at, target.length, POISON)
        if source is not None:
            self._input = self._payload.input(serial, self._rank)
            self._memory.write(source.packed_at + self._input_start * source.view.dtype.size, self._input)
        if self._overwritten is not None:
            self._input = self._payload.input(serial + 1, self._rank)
            self._memory.write(self._next_input_at, self._input)
        for buffer in self._buffers:
            buffer.spread()

    def overwriting(self) -> tuple[list[Callable[[], object]], list[Callable[[], object]]]:
        """The copies that put the next call's input in this one's place, as a program does that reuses a buffer.

        The first are for when the call returns, and the second for after the burst.
        """
        if (buffer := self._overwritten) is None:
            return [], []
        copier, at, length = self._memory.copier, buffer.packed_at, buffer.length
        item = self.case.itemsize
        overwrite = copier(self._next_input_at, at + self._input_start * item, self._sent * item)
        if not self._shared:
            return [overwrite], []
        saved_at = self._next_input_at + _aligned(length)
        return [copier(at, saved_at, length), overwrite], [copier(saved_at, at, length)]

    def is_right(self, *, is_last: bool = True) -> bool:
        """Whether the output is right, and nothing else has changed.

        Unless it is the trial's last round, large buffers are filled for the next as they are checked.
        """
        guarded = True
        for buffer in self._buffers:
            guarded &= buffer.collect()
        if guarded and self._refills and not is_last:
            self._is_filled = self._check_and_fill(self._serial + self.case.depth)
            return self._is_filled
        return guarded and self._output_is_right() and self._input_is_kept()

    def _check_and_fill(self, following: int) -> bool:
        """Check and refill each window while it is in the cache. If one is wrong, put back what the call left."""
        memory, at = self._memory, self._output_at if self._target else 0
        steps = []
        for segment in self._payload.deliver(self._serial, self._flows):
            steps.append((at, segment, segment.filled_with(POISON)))
            at += segment.length
        next_input = None
        if self._source is not None and self._input is not None:
            next_input = self._payload.input(following, self._rank)
            steps.append((self._source.packed_at, self._input, next_input))
        for done, step in enumerate(steps):
            if not memory.holds_then(*step):
                for at, segment, _ in steps[:done]:
                    memory.write(at, segment)
                return False
        self._input = next_input
        return True

    def wrong_call(self) -> WrongCall:
        """The evidence of a call that `is_right` has turned down. Only the buffers that are wrong are read."""
        memory, source, target = self._memory, self._source, self._target
        return WrongCall(
            self._payload,
            self._serial,
            self._rank,
            output=self._read_output() if target and not self._output_is_right() else None,
            input=memory.read(source.packed_at, source.length) if source and not self._input_is_kept() else None,
            strays=tuple(stray for buffer in self._buffers for stray in buffer.strays()),
            in_place=self._may_be_in_place,
        )

    @property
    def _output_at(self) -> int:
        assert self._target is not None
        return self._target.packed_at + self._output_start * self._target.view.dtype.size

    def _output_is_right(self) -> bool:
        if self._target is None:
            return True
        at = self._output_at
        for segment in self._payload.deliver(self._serial, self._flows):
            if not self._memory.holds(at, segment):
                return self._has_nans and self._differs_only_in_nans()
            at += segment.length
        return True

    def _differs_only_in_nans(self) -> bool:
        segments = self._payload.deliver(self._serial, self._flows)
        output = self._read_output()
        spans = ((low, min(low + _PIECE, len(output))) for low in range(0, len(output), _PIECE))
        return all(np.array_equal(output[low:high], read_joined(segments, low, high)) for low, high in spans)

    def _read_output(self) -> Array:
        """The output's bytes. Any NaN that stands where one should is made the expected one: payloads may change."""
        output = self._memory.read(self._output_at, self.output_bytes)
        if self._has_nans:
            segments, real = self._payload.deliver(self._serial, self._flows), DTYPES[self.case.dtype].real.numpy
            for low in range(0, len(output), _PIECE):
                seen = output[low : low + _PIECE].view(real)
                right = read_joined(segments, low, low + seen.nbytes).view(real)
                with np.errstate(invalid="ignore"):
                    np.copyto(seen, right, where=np.isnan(seen) & np.isnan(right))
        return output

    def _input_is_kept(self) -> bool:
        if not self._keeps_input or self._source is None or self._input is None:
            return True
        return self._memory.holds(self._source.packed_at, self._input)
