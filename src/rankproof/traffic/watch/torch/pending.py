"""A call from its start to the moment at which its results may be read."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from rankproof.traffic.checks.calls import SUMMING, Buffers, CallSeries, WatchedCall
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.watch.torch.arrays import TORCH_ARRAYS
from rankproof.traffic.watch.torch.buffers import CallTensors
from rankproof.traffic.watch.torch.devices import DeviceQueue, is_host

# Of each series, on a device. Beyond this the oldest is taken to have ended.
_MOST_DROPPED = 64
_OWNERS = count()


class _Claim(NamedTuple):
    start: int
    stop: int
    is_written: bool
    call: WatchedCall

    def clashes_with(self, other: "_Claim") -> bool:
        return (self.is_written or other.is_written) and max(self.start, other.start) < min(self.stop, other.stop)


class BuffersInUse:
    """The memory of the calls that nobody has waited for yet, by storage and by owner."""

    def __init__(self) -> None:
        self._claims: dict[int, dict[int, list[_Claim]]] = {}
        self._dropped: dict[CallSeries, deque[tuple[int, int, Sequence[int]]]] = defaultdict(deque)
        self._dropped_owners: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return not self._claims

    def claim(self, owner: int, call: WatchedCall, tensors: CallTensors) -> list[int]:
        """Note a call's memory, and return its storages.

        NCCL lets a call follow another on the same tensor with no wait. Neither's buffers can be read in between.
        """
        storages = []
        for buffers, is_written in ((tensors.inputs, False), (tensors.outputs, True)):
            for tensor, _ in buffers:
                start = tensor.data_ptr()
                claim = _Claim(start, start + tensor.nbytes, is_written, call)
                storages.append(start - tensor.storage_offset() * tensor.itemsize)
                owners = self._claims.setdefault(storages[-1], {})
                for other, claims in list(owners.items()):
                    if other != owner:
                        self._mark_clashes(claim, claims, other in self._dropped_owners)
                owners.setdefault(owner, []).append(claim)
        return storages

    def _mark_clashes(self, claim: _Claim, earlier_claims: list[_Claim], are_dropped: bool) -> None:
        """A dropped call holds back only its own series. To any other, its memory may have been given out again."""
        for earlier in earlier_claims:
            if claim.clashes_with(earlier) and (not are_dropped or earlier.call.series is claim.call.series):
                claim.call.unchecked = earlier.call.unchecked = "it shares a tensor with a call that is under way"

    def keep_dropped(self, call: WatchedCall, owner: int, storages: Sequence[int]) -> None:
        """Keep the memory of a call that nobody can wait for any more, until a later one of its series has ended."""
        (dropped := self._dropped[call.series]).append((call.number, owner, storages))
        self._dropped_owners.add(owner)
        if len(dropped) > _MOST_DROPPED:
            self._release_oldest(dropped)

    def release_dropped(self, later: WatchedCall) -> None:
        dropped = self._dropped.get(later.series)
        while dropped and dropped[0][0] < later.number:
            self._release_oldest(dropped)

    def _release_oldest(self, dropped: deque[tuple[int, int, Sequence[int]]]) -> None:
        _, owner, storages = dropped.popleft()
        self.release(owner, storages)
        self._dropped_owners.discard(owner)

    def release(self, owner: int, storages: Sequence[int]) -> None:
        for storage in storages:
            if (owners := self._claims.get(storage)) is not None:
                owners.pop(owner, None)
                if not owners:
                    self._claims.pop(storage, None)


class PendingOp:
    """One operator's calls. If it is dropped before anyone has waited for it, they count as not checked."""

    def __init__(self, guard: RankGuard, queue: DeviceQueue, in_use: BuffersInUse, device: Any) -> None:
        self.calls: list[tuple[WatchedCall, CallTensors]] = []
        self.sender_series: Any = None
        """For a receive from any rank: gives the series, once the sender's place is known."""
        self.device, self._guard, self._queue, self._in_use = device, guard, queue, in_use
        self._owner = next(_OWNERS)
        self._storages: list[int] = []
        self._versions: list[int] = []

    def add(self, call: WatchedCall, tensors: CallTensors) -> None:
        self.calls.append((call, tensors))
        if not call.unchecked and not call.is_send:
            self._storages += self._in_use.claim(self._owner, call, tensors)
        if call.is_measured:
            call.measure_inputs(TORCH_ARRAYS, tensors.inputs)
            self._versions += _versions(call, tensors)

    def mark_started(self) -> None:
        """Submit a send, now that the library has taken it. The script may wait for it much later."""
        for call, _ in self.calls:
            if call.is_send:
                self._queue.submit(call, self.device)

    def cancel(self) -> None:
        """Take back a call that the library has refused, of which no other rank has heard."""
        for call, _ in self._close():
            call.series.issued -= 1

    def begin_wait(self, *, blocks: bool = True) -> None:
        if self.calls and self.sender_series is None:
            self._guard.begin_wait(self, self.calls[0][0], blocks=blocks)

    def end_wait(self, error: BaseException | None = None) -> None:
        self._guard.end_wait(self, error)

    def look_for_writes(self) -> None:
        """Note whether the script wrote to a tensor between starting the call and waiting for it."""
        versions = [version for call, tensors in self.calls if call.is_measured for version in _versions(call, tensors)]
        for call, _ in self.calls:
            call.is_async = True
            if versions != self._versions and len(versions) == len(self._versions):
                call.was_written = True

    def complete(self, work: Any = None) -> None:
        """Measure the results, which must be readable on this thread's current stream."""
        self.end_wait()
        self._guard.log.failed_wait = None
        try:
            for call, tensors in self._close():
                if self.sender_series is not None:
                    if (series := self.sender_series(work._source_rank())) is None:
                        return
                    call.series = series
                    self._guard.issue(call)
                if not call.is_send:
                    self._measure_results(call, tensors)
                    self._queue.submit(call, self.device)
                self._in_use.release_dropped(call)
        except Exception as error:
            self._guard.stand_down(error)

    def abandon(self) -> None:
        self.end_wait()
        if self.calls and not is_host(self.device):
            self._in_use.keep_dropped(self.calls[0][0], self._owner, self._storages)
            self._storages = []
        for call, _ in self._close():
            if not call.is_send and self.sender_series is None:
                call.unchecked = call.unchecked or "the script did not wait for it"
                self._guard.submit(call)

    def __del__(self) -> None:
        if self.calls:
            self.abandon()

    def _close(self) -> list[tuple[WatchedCall, CallTensors]]:
        calls, self.calls = self.calls, []
        self._in_use.release(self._owner, self._storages)
        return calls

    def _measure_results(self, call: WatchedCall, tensors: CallTensors) -> None:
        call.ended = time.monotonic()
        if not call.is_measured or not self._guard.log.is_active:
            return
        if not all(map(_has_memory, (*tensors.inputs, *tensors.outputs))):
            call.unchecked = "its tensors were freed before the script waited for it"
            return
        call.measure_outputs(TORCH_ARRAYS, tensors.outputs)
        if call.is_async and call.form.op not in SUMMING and not _is_in_place(tensors):
            call.inputs_after = call.measure_moved(TORCH_ARRAYS, tensors.inputs)


def _has_memory(buffer: tuple[Any, int]) -> bool:
    """False once FSDP has freed the tensor, by resizing its storage."""
    return bool(buffer[0].untyped_storage().nbytes() or not buffer[0].nbytes)


def _is_in_place(tensors: CallTensors) -> bool:
    inputs, outputs = (set(_storages(buffers)) for buffers in (tensors.inputs, tensors.outputs))
    return not inputs.isdisjoint(outputs)


def _storages(buffers: Buffers) -> Iterator[int]:
    return (tensor.untyped_storage().data_ptr() for tensor, _ in buffers)


def _versions(call: WatchedCall, tensors: CallTensors) -> list[int]:
    """torch's counts of the writes to those of a call's tensors that the library writes only behind torch's back.

    All the views of a storage share one count, so it says nothing of a part.
    """
    if call.form.reduction == "avg":
        return []
    buffers = tensors.outputs if call.form.op in ("send_recv", "broadcast") and tensors.outputs else tensors.inputs
    return [
        tensor._version
        for tensor, _ in buffers
        if not tensor.is_inference() and tensor.nbytes == tensor.untyped_storage().nbytes()
    ]
