"""torch.distributed."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rankproof.backends.forms import why_malformed
from rankproof.backends.protocol import Library, Mailbox, Request
from rankproof.backends.torch_calls import REDUCTIONS, functional_collectives, make_calls, prepare_call
from rankproof.backends.torch_device import choose_device
from rankproof.cases import DENSE_LAYOUTS, Case
from rankproof.errors import UsageError

_APIS = {
    "all_reduce": ("coalesced", "functional"),
    "all_gather": ("single", "functional"),
    "reduce_scatter": ("single", "functional"),
    "all_to_all": ("single", "functional"),
    "broadcast": ("functional",),
    "send_recv": ("batch",),
}
_REFUSAL = re.compile(
    r"invalid scalar type|not support|unsupported|cannot use reduceop|not implemented|(must|to) be contiguous"
    r"|no algorithm/protocol available",
    re.IGNORECASE,
)
_REORDERS = "sort_ranks" in inspect.signature(dist.new_group).parameters


class TorchBackend:
    def __init__(self, name: str, device: str, *, owns_group: bool, timeout: float | None = None) -> None:
        self.device = device
        self._name = name
        self._owns_group = owns_group
        self._timeout = None if timeout is None else timedelta(seconds=timeout)
        self._groups: dict[tuple[int, ...], Any] = {}
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        self.libraries = (Library(f"torch {name}", str(torch.__version__)),)

    def apis(self, op: str) -> tuple[str, ...]:
        return ("plain", *_APIS.get(op, ()))

    def modes(self, op: str) -> tuple[str, ...]:
        return ("blocking", "non-blocking", "in-flight", "waited-twice")

    def lacks(self, case: Case) -> str | None:
        if not hasattr(torch, case.dtype):
            return f"no {case.dtype}"
        if case.reduce is not None and case.reduce not in REDUCTIONS:
            return "no logical reductions"
        if case.dtype.startswith("complex") and case.reduce == "prod":
            return "no prod of complex numbers"
        if case.group is not None and not _REORDERS and list(case.group) != sorted(case.group):
            return "this torch sorts the ranks of a group"
        if case.api == "functional" and functional_collectives() is None:
            return "no functional collectives"
        has_output = case.api != "functional" and not (self.works_in_place(case) and case.op != "broadcast")
        return why_malformed(case, self, has_output=has_output) or self._lacks_form(case)

    def _lacks_form(self, case: Case) -> str | None:
        """Decided here and not by trying, because a rank that is refused alone leaves the others waiting."""
        if case.in_place and (case.op != "all_gather" or case.api == "functional"):
            return "only all_gather has a choice of working in place"
        if case.uneven and (case.op in ("gather", "scatter") or (case.api != "plain" and case.op != "all_to_all")):
            return "this call takes only pieces of one size"
        needs_dense = case.op == "send_recv" or (case.op == "all_to_all" and case.api != "plain")
        if (needs_dense or self._name == "nccl") and not case.layouts <= DENSE_LAYOUTS:
            return "this call takes only contiguous tensors"
        if self._name == "gloo" and case.op == "send_recv" and self.device.startswith("cuda"):
            return "gloo cannot send CUDA tensors"
        if self._name == "gloo" and case.uneven and case.api == "plain" and case.op != "reduce_scatter":
            return "gloo fills only lists of tensors of one size"
        if self._name == "nccl" and case.op == "send_recv" and case.api == "plain" and case.mode != "blocking":
            return "NCCL overlaps a send and a receive only in a batch"
        if case.api == "batch" and case.mode == "non-blocking":
            return "a batch never blocks"
        return None

    def works_in_place(self, case: Case) -> bool:
        return case.in_place or (case.op in ("all_reduce", "reduce") and case.api != "functional")

    def enter_group(self, group: tuple[int, ...]) -> None:
        if group not in self._groups:
            order = {} if list(group) == sorted(group) else {"sort_ranks": False}
            self._groups[group] = dist.new_group(list(group), timeout=self._timeout, **order)

    @contextmanager
    def bind(self, requests: Sequence[Request]) -> Iterator[Callable[[], None]]:
        case = requests[0].case
        group = None if case.group is None else self._groups[case.group]
        starts = [prepare_call(request, group) for request in requests]

        def call() -> None:
            make_calls(starts, case.mode)
            if self.device.startswith("cuda"):
                torch.cuda.synchronize(self.device)  # Or a hang would show in our check, and not in the call.

        yield call

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return _REFUSAL.search(str(error)) is not None

    def mailbox(self) -> Mailbox | None:
        return _StoreMailbox(dist.distributed_c10d._get_default_store(), self.rank)

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
            return
        for group, handle in self._groups.items():
            if self.rank in group:
                dist.destroy_process_group(handle)

    def abort(self, status: int) -> NoReturn:
        os._exit(status)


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
        return TorchBackend(name, choose_device(name, device, set_current=False), owns_group=False, timeout=timeout)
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
    return TorchBackend(name, place, owns_group=True, timeout=timeout)
