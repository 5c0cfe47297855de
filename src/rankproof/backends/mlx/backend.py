"""One rank of an MLX job: its calls, whose arrays are copied from and to our buffers."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from rankproof.backends.mlx.capabilities import ALL_REDUCE, MlxCapabilities
from rankproof.backends.mlx.rendezvous import await_mlx_ranks
from rankproof.backends.mlx.transport import JACCL_CHECKS, launched_transport, mlx_address, select_transport
from rankproof.backends.protocol import (
    Backend,
    Repeatable,
    Request,
    Steps,
    View,
    as_exchange,
    check_array,
    check_result,
    in_library,
    sends_first,
)
from rankproof.comm.hub import Address, HubMailbox, open_hub
from rankproof.comm.mailbox import Mailbox
from rankproof.errors import UsageError, first_line
from rankproof.jobs.signals import default_signals
from rankproof.model.cases import Array, Case
from rankproof.model.meaning import neighbours
from rankproof.model.sweep import Library

# So much of the arena before a view goes into its array, so that the view keeps its offset.
_PAGE = 4096


def _dtype(name: str) -> Any:
    return getattr(mx, "bool_" if name == "bool" else name)


class MlxBackend(MlxCapabilities, Backend):
    has_immutable_arrays = True

    def __init__(self, name: str, group: Any, hub_address: Address | None = None) -> None:
        """MLX has no side channel, so ours listens at `hub_address`, which MLX used to start and has since let go."""
        super().__init__(name, group.size())
        self._hub_address = hub_address
        self._hub: HubMailbox | None = None
        self._groups: dict[tuple[int, ...] | None, Any] = {None: group}
        self._stream: Any = None
        self._producer = mx.default_stream(mx.default_device())
        self.rank: int = group.rank()
        self.libraries = (Library(name.replace("mlx-", "MLX "), mx.__version__),)
        self.facts = {"inputs from": self._producer.device.type.name}

    def enter_group(self, group: tuple[int, ...]) -> None:
        if self._splits and group not in self._groups:
            member = self.rank in group
            key = group.index(self.rank) if member else 0
            with in_library:
                self._groups[group] = self._groups[None].split(int(member), key)

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        calls = _LazyCalls(requests, self._collective(requests[0].case), self._producer)

        def call() -> None:
            calls.load()
            calls.make()
            calls.store()

        yield call

    @contextmanager
    def bind_steps(self, request: Request) -> Iterator[Steps]:
        calls = _LazyCalls([request], self._collective(request.case), self._producer)
        yield Steps(calls.make, calls.load, calls.store)

    @contextmanager
    def bind_repeatable(self, request: Request) -> Iterator[Repeatable]:
        case, collective, view = request.case, self._collective(request.case), request.source or request.target
        assert view is not None
        mx.clear_cache()  # Or the buffers of every size so far would stay.
        with mx.stream(mx.cpu):
            arrays = [_to_mlx(view)]

            def call() -> None:
                with in_library:
                    if case.in_place:
                        arrays.append(collective(arrays.pop()))  # Nothing else refers to the input, so it is reused.
                        mx.eval(arrays)
                    else:
                        mx.eval(collective(arrays[0]))

            yield Repeatable(call)
        arrays.clear()
        mx.clear_cache()

    def repeatable(self, function: Callable[[Any], Any], view: View) -> Repeatable:
        array = self.to_array(view)
        return Repeatable(lambda: self.hold(function(array)))

    def to_array(self, view: View) -> Any:
        with mx.stream(mx.cpu):
            return _produce(view, self._producer)

    def hold(self, result: Any) -> Any:
        if isinstance(result, mx.array):
            with in_library:
                mx.eval(result)
            return copy(result)  # It shares the data. Assigning to an array gives only that Python object new data.
        return result

    def receiver(self, view: View) -> Callable[[Any], None]:
        def receive(result: Any) -> None:
            check_array(result, mx.array, "MLX array")
            with mx.stream(mx.cpu):
                _from_mlx(result, view, "the function")

        return receive

    def _collective(self, case: Case) -> Callable[[Any], Any]:
        keywords = {"group": self._groups[case.group if self._splits else None]}
        if case.mode == "own-stream":
            keywords["stream"] = self._stream = self._stream or mx.new_stream(mx.cpu)
        if case.op in ("send_recv", "broadcast"):
            place = case.place_of(self.rank) or 0
            to, origin = neighbours(as_exchange(case), place, case.group_size(self.size))
            # Without subgroups a pair of ranks can still talk, by their world ranks.
            peers = (to, origin) if self._splits else (case.world_rank(to), case.world_rank(origin))
            collective: Callable[[Any], Any] = partial(_send_recv, case, *peers, keywords)
            if case.op == "broadcast":
                half = mx.distributed.send if place == case.root else mx.distributed.recv_like
                collective = lambda array: half(array, peers[0], **keywords)  # noqa: E731
        else:
            name = {"all_gather": "all_gather", "reduce_scatter": "sum_scatter"}.get(case.op)
            function = getattr(mx.distributed, name or ALL_REDUCE[case.reduce or ""])
            collective = _transformed(case.api, lambda x: function(x, **keywords))
        return collective

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return "not supported" in str(error) or "not yet implemented" in str(error)

    def mailbox(self) -> Mailbox | None:
        if self._hub is None and self._hub_address is not None and self.size > 1:
            self._hub = open_hub(self._hub_address, self.rank, self.size)
        return self._hub

    def close(self) -> None:
        if self._hub is not None:
            self._hub.close()


class _LazyCalls:
    """The calls of some requests. Each step runs on the CPU's stream, as the transports do; Metal has no float64."""

    def __init__(self, requests: Sequence[Request], collective: Callable[[Any], Any], producer: Any) -> None:
        self._case, self._collective, self._producer = requests[0].case, collective, producer
        # One that only receives needs an array all the same, for its shape.
        self._sources = [view for request in requests if (view := request.source or request.target) is not None]
        self._targets = [request.target for request in requests if request.target is not None]
        self._blocks: list[Any] = []
        self._results: list[Any] = []

    def load(self) -> None:
        with mx.stream(mx.cpu):
            self._blocks = [_produce(_block(source), self._producer) for source in self._sources]
            if not self._case.in_place:
                # MLX allocates the outputs, and its cache hands back what was freed last. The targets hold poison.
                mx.eval([_to_mlx(target) for target in self._targets])

    def make(self) -> None:
        with mx.stream(mx.cpu):
            inputs = [_view_of(block, source) for block, source in zip(self._blocks, self._sources, strict=True)]
            with in_library:
                self._results = [self._collective(array) for array in inputs]
            inputs.clear()
            if self._case.in_place:
                self._blocks.clear()  # MLX reduces into an input that nothing else refers to.
            _evaluate(self._case, self._results)

    def store(self) -> None:
        with mx.stream(mx.cpu):
            for block, source in zip(self._blocks, self._sources, strict=False):
                _from_mlx(block, _block(source))
            for result, target in zip(self._results, self._targets, strict=bool(self._targets)):
                _from_mlx(result, target)
        self._blocks, self._results = [], []


def _evaluate(case: Case, arrays: list[Any]) -> None:
    with in_library:
        if case.mode == "non-blocking":
            mx.async_eval(arrays)
        mx.eval(arrays)


def _send_recv(case: Case, to: int, origin: int, keywords: dict[str, Any], source: Any) -> Any:
    sent = mx.distributed.send(source, to, **keywords)
    received = mx.distributed.recv_like(source, origin, **keywords)
    for step in (sent, received) if sends_first(keywords["group"].rank(), to) else (received, sent):
        _evaluate(case, [step])
    return received


def _transformed(api: str, collective: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if api == "vmap":
        return lambda x: mx.vmap(collective)(mx.stack([mx.zeros_like(x), x]))[1]
    if api == "jvp":
        return lambda x: mx.jvp(collective, [mx.zeros_like(x)], [x])[1][0]
    compiled: Callable[[Any], Any] = mx.compile(collective) if api == "compile" else collective
    return compiled


def _block(view: View) -> View:
    """The run of memory that a view lies in."""
    before = view.at % _PAGE
    return View(view.arena, view.at - before, view.dtype, ((before + view.span) // view.dtype.size,), (1,))


def _view_of(block: Any, view: View) -> Any:
    offset = view.at % _PAGE // view.dtype.size
    return block if (offset, view.strides) == (0, (1,)) else mx.as_strided(block, view.shape, view.strides, offset)


def _bits(view: View) -> Any:
    """The view as unsigned integers: numpy has no bfloat16 that MLX knows, and float64 would be narrowed."""
    return mx.array(view.numpy().view(f"u{view.dtype.size}"))


def _produce(view: View, stream: Any) -> Any:
    """The view's values, as the result of a kernel on this stream that has not run yet.

    On a Mac that is the GPU's stream, so the collective must wait at the fence between the GPU and the CPU, as it does
    in a real job. Evaluating the input first would skip the fence.
    """
    return mx.view(mx.bitwise_xor(_bits(view), 0, stream=stream), _dtype(view.dtype.name))


def _to_mlx(view: View) -> Any:
    array = mx.view(_bits(view), _dtype(view.dtype.name))
    mx.eval(array)
    return array


def _from_mlx(array: Any, view: View, maker: str = "MLX") -> None:
    check_result(maker, array.size, view.count, array.dtype, _dtype(view.dtype.name))
    bits = np.asarray(mx.view(array, getattr(mx, f"uint{8 * view.dtype.size}")))
    view.numpy().view(bits.dtype)[...] = bits.reshape(view.shape)


def connect(name: str, timeout: float, device: str | None, arrival: float | None = None) -> MlxBackend:
    transport = select_transport(name, os.environ)
    if arrival is not None:
        await_mlx_ranks(name, arrival)
    try:
        with default_signals():  # MLX holds the GIL here, so no watchdog could act on one.
            group = mx.distributed.init(strict=True, backend=transport)
    except (RuntimeError, ValueError) as error:
        failure = f"MLX could not start its {transport} back end: {first_line(error)}"
        raise UsageError("\n  ".join((failure, *JACCL_CHECKS)) if transport == "jaccl" else failure) from error
    return MlxBackend(name, group, mlx_address(name))


def adopt(group: Any, timeout: float, device: str | None, arrival: float) -> tuple[str, MlxBackend]:
    """A back end on the program's group."""
    name = launched_transport(os.environ) if "MLX_RANK" in os.environ else "mlx-mpi"
    return name, MlxBackend(name, mx.distributed.init() if group is None else group)


def all_gather_over(group: Any) -> tuple[int, int, Callable[[Array], Array]] | None:
    """This rank, the size and an all_gather of bytes. None if this is no group."""
    if not isinstance(group, mx.distributed.Group):
        return None

    def all_gather(sent: Array) -> Array:
        return np.array(mx.distributed.all_gather(mx.array(sent), group=group, stream=mx.cpu))

    return group.rank(), group.size(), all_gather
