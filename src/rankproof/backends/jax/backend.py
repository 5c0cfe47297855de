"""JAX's collectives under `shard_map`, on one device of each process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankproof.backends.jax.capabilities import ALL_REDUCE, JaxCapabilities
from rankproof.backends.jax.job import CoordinatorMailbox, join_job
from rankproof.backends.protocol import (
    Backend,
    LibraryError,
    Repeatable,
    Request,
    Steps,
    View,
    check_array,
    check_result,
    in_library,
)
from rankproof.comm.mailbox import Mailbox
from rankproof.model.cases import Array, Case
from rankproof.model.meaning import neighbours
from rankproof.model.sweep import Library

_AXIS = "ranks"


class JaxBackend(JaxCapabilities, Backend):
    has_immutable_arrays = True

    # XLA reports some failures of its transport as a ValueError.
    errors: tuple[type[Exception], ...] = (RuntimeError, OSError, ValueError)

    def __init__(self, *, owns_job: bool) -> None:
        super().__init__(jax.process_count())
        self._owns_job = owns_job
        self.rank: int = jax.process_index()
        self._devices = [jax.local_devices(process)[0] for process in range(self.size)]
        # On accelerators, a program's first run makes the communicator for its devices.
        self.connects_lazily = self._devices[0].platform != "cpu"
        self.libraries = (
            Library(f"jax {self._devices[0].platform}", jax.__version__),
            Library("jaxlib", jaxlib.__version__),
        )

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        calls = self._prepare(requests)

        def call() -> None:
            calls.load()
            calls.make()
            calls.store()

        # Without this, JAX narrows 64-bit values in silence.
        with jax.enable_x64(True):
            yield call

    @contextmanager
    def bind_steps(self, request: Request) -> Iterator[Steps]:
        calls = self._prepare([request])
        with jax.enable_x64(True):
            yield Steps(calls.make, calls.load, calls.store)

    @contextmanager
    def bind_repeatable(self, request: Request) -> Iterator[Repeatable]:
        with jax.enable_x64(True):
            yield self._repeat(*self._prepare([request]).as_function())

    def repeatable(self, function: Callable[[Any], Any], view: View) -> Repeatable:
        return self._repeat(function, self.to_array(view))

    def _repeat(self, function: Callable[[Any], Any], array: Any) -> Repeatable:
        result = None

        def queue() -> None:
            nonlocal array, result
            if array.is_deleted():  # The last call was given it for its result.
                array = result
            result = None
            with in_library:
                result = function(array)

        def wait() -> None:
            with in_library:
                jax.block_until_ready(result)

        def call() -> None:
            queue()
            wait()

        return Repeatable(queue, wait) if self.queues_calls else Repeatable(call)

    @property
    def queues_calls(self) -> bool:
        # On the CPU, each call in the queue would hold an output of its own.
        return bool(self._devices[0].platform != "cpu")

    def _prepare(self, requests: Sequence[Request]) -> "_CompiledCalls":
        case = requests[0].case
        devices = tuple(self._devices[rank] for rank in case.group or range(self.size))
        form = replace(case, count=0, values="whole", pace="steady", partner=None)
        return _CompiledCalls(requests, self._devices[self.rank], *_program(form, devices))

    def to_array(self, view: View) -> Any:
        if jax.dtypes.canonicalize_dtype(view.dtype.numpy) != view.dtype.numpy:
            raise LibraryError(NotImplementedError(f"{view.dtype.name} needs jax_enable_x64"))
        return jax.device_put(view.numpy().copy(), self._devices[self.rank], may_alias=False)

    def receiver(self, view: View) -> Callable[[Any], None]:
        def receive(result: Any) -> None:
            check_array(result, jax.Array, "JAX array")
            _store(result, view, "the function")

        return receive

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or any(
            words in str(error).lower() for words in ("unsupported", "unimplemented", "not supported")
        )

    def mailbox(self) -> Mailbox | None:
        return CoordinatorMailbox(self.rank) if self.size > 1 else None

    def close(self) -> None:
        if self._owns_job:
            jax.distributed.shutdown()


class _CompiledCalls:
    """The calls of some requests. JAX only queues a program, so `make` returns before they are done."""

    def __init__(self, requests: Sequence[Request], device: Any, program: Any, sharding: Any) -> None:
        self._requests, self._device, self._program, self._sharding = requests, device, program, sharding
        self._case = requests[0].case
        self._inputs: list[Any] = []
        self._results: list[Any] = []

    def load(self) -> None:
        self._inputs = [self._shard(_stored(request)) for request in self._requests]

    def make(self) -> None:
        program, inputs = self._program, self._inputs
        with in_library:
            self._results = program(*inputs) if self._case.mode == "lazy-batch" else [program(x)[0] for x in inputs]

    def as_function(self) -> tuple[Callable[[Any], Any], Any]:
        """The first request's program, and its input."""
        program = self._program
        return lambda array: program(array)[0], self._shard(_stored(self._requests[0]))

    def store(self) -> None:
        for request, given, result in reversed(list(zip(self._requests, self._inputs, self._results, strict=True))):
            if request.target is None:
                with in_library:
                    result.block_until_ready()
            else:
                _store(result, request.target, "JAX")
            if request.source is not None and not self._case.in_place:
                _stored(request)[...] = np.asarray(given.addressable_data(0))[0]
        self._inputs, self._results = [], []

    def _shard(self, local: Array) -> Any:
        # A copy, because JAX may keep using the memory that it is given.
        mine, sharding = jax.device_put(local[None].copy(), self._device, may_alias=False), self._sharding
        return jax.make_array_from_single_device_arrays((sharding.mesh.size, *local.shape), sharding, [mine])


def _store(result: Any, target: View, maker: str) -> None:
    with in_library:
        local = np.asarray(result.addressable_data(0))
    check_result(maker, local.size, target.count, local.dtype, target.dtype.numpy)
    target.numpy()[...] = local.reshape(target.shape)


def _stored(request: Request) -> Array:
    """The input as it lies in memory. A transposed one is turned inside the program, where XLA picks its layout."""
    view = request.source or request.target  # A rank that only receives must give an array too.
    assert view is not None
    return view.numpy().T if request.case.input_layout == "transposed" else view.numpy()


@lru_cache(maxsize=8)
def _program(case: Case, devices: tuple[Any, ...]) -> tuple[Any, Any]:
    mesh, spec = Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS)

    def each_rank(*blocks: Any) -> list[Any]:
        inputs = (block[0].T if case.input_layout == "transposed" else block[0] for block in blocks)
        return [_collective(case, array, len(devices))[None] for array in inputs]

    mapped = jax.shard_map(each_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    donated = range(case.in_flight if case.mode == "lazy-batch" else 1) if case.in_place else ()
    return jax.jit(mapped, donate_argnums=tuple(donated)), NamedSharding(mesh, spec)


def _collective(case: Case, x: Any, size: int) -> Any:
    if case.op == "all_reduce":
        return getattr(lax, ALL_REDUCE[case.reduce or ""])(x, _AXIS)
    if case.op == "send_recv":
        return lax.ppermute(x, _AXIS, [(place, neighbours(case, place, size)[0]) for place in range(size)])
    if case.op == "broadcast":
        return lax.ppermute(x, _AXIS, [(case.root, 1 - case.root)])
    tiled = case.api == "plain"
    if case.op == "all_gather":
        return lax.all_gather(x, _AXIS, tiled=tiled)
    pieces = x if tiled else x.reshape(size, len(x) // size, *x.shape[1:])
    if case.op == "reduce_scatter":
        return lax.psum_scatter(pieces, _AXIS, tiled=tiled)
    return lax.all_to_all(pieces, _AXIS, 0, 0, tiled=tiled).reshape(x.shape)


def connect(name: str, timeout: float, device: str | None, arrival: float | None = None) -> JaxBackend:
    return JaxBackend(owns_job=join_job(timeout))
