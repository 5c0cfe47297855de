"""JAX's collectives under `shard_map`, on one device of each process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankproof.backends.jax.capabilities import ALL_REDUCE, JaxCapabilities
from rankproof.backends.jax.job import CoordinatorMailbox, join_job
from rankproof.backends.protocol import Backend, Request, check_result, in_library
from rankproof.comm.mailbox import Mailbox
from rankproof.model.cases import DTYPES, Array, Case
from rankproof.model.meaning import neighbours
from rankproof.model.sweep import Library

_AXIS = "ranks"


class JaxBackend(JaxCapabilities, Backend):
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
        case = requests[0].case
        devices = tuple(self._devices[rank] for rank in case.group or range(self.size))
        # Without this, JAX narrows 64-bit values in silence.
        with jax.enable_x64(True):
            yield partial(self._call, requests, *_program(replace(case, count=0, values="whole"), devices))

    def _call(self, requests: Sequence[Request], program: Any, sharding: Any) -> None:
        case = requests[0].case
        inputs = [self._shard(_stored(request), sharding) for request in requests]
        with in_library:
            results = program(*inputs) if case.mode == "lazy-batch" else [program(array)[0] for array in inputs]
        for request, given, result in reversed(list(zip(requests, inputs, results, strict=True))):
            assert request.target is not None
            with in_library:
                local = np.asarray(result.addressable_data(0))
            check_result("JAX", local.size, request.target.count, local.dtype, DTYPES[case.dtype].numpy)
            request.target.numpy()[...] = local.reshape(request.target.shape)
            if not case.in_place:
                _stored(request)[...] = np.asarray(given.addressable_data(0))[0]

    def _shard(self, local: Array, sharding: Any) -> Any:
        # A copy, because JAX may keep using the memory that it is given.
        mine = jax.device_put(local[None].copy(), self._devices[self.rank], may_alias=False)
        return jax.make_array_from_single_device_arrays((sharding.mesh.size, *local.shape), sharding, [mine])

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or any(
            words in str(error).lower() for words in ("unsupported", "unimplemented", "not supported")
        )

    def mailbox(self) -> Mailbox | None:
        return CoordinatorMailbox(self.rank) if self.size > 1 else None

    def close(self) -> None:
        if self._owns_job:
            jax.distributed.shutdown()


def _stored(request: Request) -> Array:
    """The input as it lies in memory. A transposed one is turned inside the program, where XLA picks its layout."""
    assert request.source is not None
    return request.source.numpy().T if request.case.input_layout == "transposed" else request.source.numpy()


@lru_cache(maxsize=8)
def _program(case: Case, devices: tuple[Any, ...]) -> tuple[Any, Any]:
    mesh, spec = Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS)

    def each_rank(*blocks: Any) -> list[Any]:
        inputs = (block[0].T if case.input_layout == "transposed" else block[0] for block in blocks)
        return [_collective(case, array, len(devices))[None] for array in inputs]

    mapped = jax.shard_map(each_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    donated = range(case.depth if case.mode == "lazy-batch" else 1) if case.in_place else ()
    return jax.jit(mapped, donate_argnums=tuple(donated)), NamedSharding(mesh, spec)


def _collective(case: Case, x: Any, size: int) -> Any:
    if case.op == "all_reduce":
        return getattr(lax, ALL_REDUCE[case.reduce or ""])(x, _AXIS)
    if case.op == "send_recv":
        return lax.ppermute(x, _AXIS, [(place, neighbours(case, place, size)[0]) for place in range(size)])
    tiled = case.api == "plain"
    if case.op == "all_gather":
        return lax.all_gather(x, _AXIS, tiled=tiled)
    pieces = x if tiled else x.reshape(size, len(x) // size, *x.shape[1:])
    if case.op == "reduce_scatter":
        return lax.psum_scatter(pieces, _AXIS, tiled=tiled)
    return lax.all_to_all(pieces, _AXIS, 0, 0, tiled=tiled).reshape(x.shape)


def connect(name: str, timeout: float, device: str | None, arrival: float | None = None) -> JaxBackend:
    return JaxBackend(owns_job=join_job(timeout))
