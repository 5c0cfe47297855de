"""torch.distributed."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rankproof.backends.protocol import Library, Mailbox, Request, View, neighbours, sends_first
from rankproof.backends.torch_device import choose_device
from rankproof.cases import Case
from rankproof.errors import UsageError

_REDUCTIONS = {name: name.upper() for name in ("sum", "max", "min", "avg", "band", "bor", "bxor")} | {"prod": "PRODUCT"}
_REFUSAL = re.compile(r"invalid scalar type|not support|unsupported|cannot use reduceop|not implemented", re.IGNORECASE)


class TorchBackend:
    def __init__(self, name: str, device: str, *, owns_group: bool) -> None:
        self.device = device
        self._owns_group = owns_group
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        self.libraries = (Library(f"torch {name}", str(torch.__version__)),)

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking",)

    def lacks(self, case: Case) -> str | None:
        if not hasattr(torch, case.dtype):
            return f"no {case.dtype}"
        if case.reduce is not None and case.reduce not in _REDUCTIONS:
            return "no logical reductions"
        if case.dtype.startswith("complex") and case.reduce == "prod":
            return "no prod of complex numbers"
        return None

    def works_in_place(self, case: Case) -> bool:
        return case.in_place or case.op in ("all_reduce", "reduce")

    def enter_group(self, group: tuple[int, ...]) -> None:
        raise NotImplementedError

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        (request,) = requests
        case = request.case
        source, target = _tensor(request.source), _tensor(request.target)
        sources = list(source.split(list(request.send_counts))) if request.send_counts else None
        targets = list(target.split(list(request.receive_counts))) if request.receive_counts else None
        reduction = case.reduce and getattr(dist.ReduceOp, _REDUCTIONS[case.reduce])
        calls: dict[str, Callable[[], None]] = {
            "all_reduce": lambda: dist.all_reduce(source, reduction),
            "all_gather": lambda: dist.all_gather(targets, source),
            "reduce_scatter": lambda: dist.reduce_scatter(target, sources, reduction),
            "broadcast": lambda: dist.broadcast(target if source is None else source, case.root),
            "reduce": lambda: dist.reduce(source, case.root, reduction),
            "gather": lambda: dist.gather(source, targets, case.root),
            "scatter": lambda: dist.scatter(target, sources, case.root),
            "all_to_all": lambda: dist.all_to_all(targets, sources),
            "send_recv": partial(self._send_recv, case, source, target),
        }
        yield calls[case.op]

    def _send_recv(self, case: Case, source: Any, target: Any) -> None:
        to, origin = neighbours(case, self.rank, self.size)
        if sends_first(self.rank, to):
            dist.send(source, to)
            dist.recv(target, origin)
        else:
            dist.recv(target, origin)
            dist.send(source, to)

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return _REFUSAL.search(str(error)) is not None

    def mailbox(self) -> Mailbox | None:
        return _StoreMailbox(dist.distributed_c10d._get_default_store(), self.rank)

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


def _tensor(view: View | None) -> Any:
    if view is None:
        return None
    typed = torch.as_tensor(view.arena).view(getattr(torch, view.dtype.name))
    return typed.as_strided(view.shape, view.strides, view.at // view.dtype.size)


class _StoreMailbox:
    """The rendezvous store, which shares no connection with the process group."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._store.set(f"rankproof/{to}/{topic}", message)

    def take(self, topic: str) -> bytes | None:
        key = f"rankproof/{self._rank}/{topic}"
        if not self._store.check([key]):
            return None
        message = bytes(self._store.get(key))
        self._store.delete_key(key)
        return message


def connect(name: str, timeout: float, device: str | None) -> TorchBackend:
    if dist.is_initialized():
        name = "nccl" if "nccl" in dist.get_backend() else "gloo"
        return TorchBackend(name, choose_device(name, device, set_current=False), owns_group=False)
    place = choose_device(name, device, set_current=True)
    store = os.environ.get("RANKPROOF_TORCH_STORE")
    if store is None and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(f"the {name} back end needs MASTER_ADDR and MASTER_PORT: set them, or start it with torchrun")
    dist.init_process_group(
        name,
        init_method=f"file://{store}" if store else "env://",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=timeout),
    )
    return TorchBackend(name, place, owns_group=True)
