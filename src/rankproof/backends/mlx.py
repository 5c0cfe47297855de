"""mlx.distributed, over its TCP ring, MPI, or JACCL's mesh or ring."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from rankproof.backends.forms import why_malformed
from rankproof.backends.mlx_transport import select_transport
from rankproof.backends.protocol import Library, Mailbox, Request, View, neighbours, sends_first
from rankproof.cases import DTYPES, Case
from rankproof.errors import UsageError

_ALL_REDUCE = {"sum": "all_sum", "max": "all_max", "min": "all_min"}
_TRANSFORMS = {"all_reduce": ("compile", "vmap", "jvp"), "all_gather": ("compile", "vmap", "jvp")}
# So much of the arena before a view goes into its array, so that the view keeps its offset.
_PAGE = 4096


def _dtype(name: str) -> Any:
    return getattr(mx, "bool_" if name == "bool" else name, None)


class MlxBackend:
    device = "host"

    def __init__(self, name: str, group: Any) -> None:
        self._name = name
        self._groups: dict[tuple[int, ...] | None, Any] = {None: group}
        self._splits = name == "mlx-mpi"
        self._stream: Any = None
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.libraries = (Library(name.replace("mlx-", "MLX "), mx.__version__),)

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_TRANSFORMS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        # Sends and receives in one batch could be evaluated in an order that deadlocks.
        return ("blocking", "non-blocking", "own-stream", *(["lazy-batch"] * (op != "send_recv")))

    def lacks(self, case: Case) -> str | None:
        if case.group is not None and not self._splits and (case.op != "send_recv" or len(case.group) != 2):
            return "no subgroups"
        scatters = "jaccl" in self._name and hasattr(mx.distributed, "sum_scatter")
        if case.op not in ("all_reduce", "all_gather", "send_recv") and not (case.op == "reduce_scatter" and scatters):
            return f"no {case.op}"
        if _dtype(case.dtype) is None:
            return f"no {case.dtype}"
        if case.reduce not in (None, "sum") and (case.op != "all_reduce" or case.reduce not in _ALL_REDUCE):
            return f"no {case.reduce}"
        if case.dtype == "bool" and case.reduce and self._name == "mlx-mpi":
            return "MPI has no arithmetic on bool"
        step = case.root + 1 if case.group is None else (case.group[1] - case.group[0]) % self.size
        if case.op == "send_recv" and self._name.endswith("ring") and step not in (1, self.size - 1):
            return "a ring reaches only its neighbours"
        if case.uneven:
            return "no uneven pieces"
        if case.in_place and (case.op != "all_reduce" or case.api != "plain"):
            return "only all_reduce reuses a donated input"
        if case.api == "jvp" and (DTYPES[case.dtype].family != "float" or case.reduce not in (None, "sum")):
            return "only sums and gathers of floats pass their tangents on"
        return why_malformed(case, self, has_output=False)

    def works_in_place(self, case: Case) -> bool:
        return case.in_place

    def enter_group(self, group: tuple[int, ...]) -> None:
        if self._splits and group not in self._groups:
            member = self.rank in group
            self._groups[group] = self._groups[None].split(int(member), group.index(self.rank) if member else 0)

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        case = requests[0].case
        keywords = {"group": self._groups[case.group if self._splits else None]}
        if case.mode == "own-stream":
            keywords["stream"] = self._stream = self._stream or mx.new_stream(mx.cpu)
        if case.op == "send_recv":
            place = case.place_of(self.rank) or 0
            to, origin = neighbours(case, place, case.group_size(self.size))
            # Without subgroups a pair of ranks can still talk, by their world ranks.
            peers = (to, origin) if self._splits else (case.world_rank(to), case.world_rank(origin))
            yield partial(_call, requests, partial(_send_recv, case, *peers, keywords))
        else:
            name = {"all_gather": "all_gather", "reduce_scatter": "sum_scatter"}.get(case.op)
            function = getattr(mx.distributed, name or _ALL_REDUCE[case.reduce or ""])
            yield partial(_call, requests, _transformed(case.api, lambda x: function(x, **keywords)))

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return "not supported" in str(error) or "not yet implemented" in str(error)

    def mailbox(self) -> Mailbox | None:
        return None

    def close(self) -> None:
        """MLX has no call that leaves a group."""

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


def _call(requests: Sequence[Request], collective: Callable[[Any], Any]) -> None:
    case = requests[0].case
    sources = [request.source for request in requests if request.source is not None]
    blocks = [_to_mlx(_block(source)) for source in sources]
    if not case.in_place:
        # MLX allocates the outputs, and its cache hands back what was freed last. The targets hold poison.
        mx.eval([_to_mlx(request.target) for request in requests if request.target is not None])
    results = [collective(_view_of(block, source)) for block, source in zip(blocks, sources, strict=True)]
    if case.in_place:
        blocks.clear()  # MLX reduces into an input that nothing else refers to.
    _evaluate(case, results)
    for request, result in zip(requests, results, strict=True):
        assert request.target is not None
        _from_mlx(result, request.target)
    for block, source in zip(blocks, sources, strict=False):
        _from_mlx(block, _block(source))


def _evaluate(case: Case, arrays: list[Any]) -> None:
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


def _to_mlx(view: View) -> Any:
    # By way of integers: numpy has no bfloat16 that MLX knows, and float64 would be narrowed.
    bits = mx.array(view.numpy().view(f"u{view.dtype.size}"))
    array = mx.view(bits, _dtype(view.dtype.name))
    mx.eval(array)
    return array


def _from_mlx(array: Any, view: View) -> None:
    if array.dtype != _dtype(view.dtype.name) or array.size != view.count:
        raise TypeError(f"MLX returned {array.size} x {array.dtype}, not {view.count} x {view.dtype.name}")
    bits = np.asarray(mx.view(array, getattr(mx, f"uint{8 * view.dtype.size}")))
    view.numpy().view(bits.dtype)[...] = bits.reshape(view.shape)


def connect(name: str, timeout: float, device: str | None) -> MlxBackend:
    transport = select_transport(name, os.environ)
    # These transports run on the CPU, and Metal has no float64.
    mx.set_default_device(mx.cpu)
    try:
        group = mx.distributed.init(strict=True, backend=transport)
    except (RuntimeError, ValueError) as error:
        raise UsageError(f"MLX could not start its {transport} back end: {error}") from error
    return MlxBackend(name, group)
