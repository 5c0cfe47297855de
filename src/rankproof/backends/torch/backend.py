"""One rank of a torch.distributed job: its groups, its calls and its side channel."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankproof.backends.protocol import (
    ONE_GPU_PER_RANK,
    Backend,
    LibraryError,
    Request,
    Steps,
    View,
    check_array,
    check_result,
    in_library,
)
from rankproof.backends.torch.calls import Start, as_tensor, functional_collectives, make_calls, prepare_call
from rankproof.backends.torch.capabilities import TorchCapabilities
from rankproof.backends.torch.device import (
    adopt_device,
    choose_device,
    device_is_full,
    gpu_facts,
    libraries_by_device,
    programs_gpu,
)
from rankproof.backends.torch.store import StoreMailbox, meet, open_store, own_connection
from rankproof.backends.traits import JOB_FOLDER
from rankproof.comm.mailbox import Mailbox
from rankproof.errors import UsageError
from rankproof.jobs.launchers import find_launcher, local_size
from rankproof.model.cases import Array, Case
from rankproof.model.sweep import Library

_REFUSAL = re.compile(
    r"invalid scalar type|not support|unsupported|cannot use reduceop|not implemented|(must|to) be contiguous"
    r"|unconvertible nccl type|no algorithm/protocol available",
    re.IGNORECASE,
)
# Seen only where torch gives no UUID, by which the roster would have told.
_SHARED_GPU = re.compile(r"duplicate gpu detected|multiple ranks are using the same gpu", re.IGNORECASE)
# The plain calls copy through lists of tensors, and send before they receive.
_FASTEST_APIS = {"all_gather": "single", "reduce_scatter": "single", "all_to_all": "single", "send_recv": "batch"}
_REORDERS = "sort_ranks" in inspect.signature(dist.new_group).parameters


class TorchBackend(TorchCapabilities, Backend):
    def __init__(
        self, name: str, device: str, *, owns_group: bool, timeout: float, arrival: float, session: str | None = None
    ) -> None:
        """`session` is what `meet` returned, if the ranks have met already."""
        super().__init__(name, dist.get_world_size(), on_gpu=device.startswith("cuda"), reorders_groups=_REORDERS)
        self.device = device
        self.rank: int = dist.get_rank()
        self.connects_lazily = name == "nccl"
        self.facts = gpu_facts(device) if name == "nccl" else {}
        carrier = libraries_by_device()["cuda" if self._on_gpu else "cpu"]
        self.libraries: tuple[Library, ...] = (Library(f"torch {carrier}", str(torch.__version__)),)
        if name == "nccl":
            self.libraries += (Library("NCCL", ".".join(map(str, torch.cuda.nccl.version()))),)
        self._owns_group, self._timeout = owns_group, timedelta(seconds=timeout)
        self._arrival, self._session = arrival, session
        self._groups: dict[tuple[int, ...], Any] = {}

    def why_unsupported(self, case: Case) -> str | None:
        if case.api == "functional" and functional_collectives() is None:
            return "no functional collectives"
        return super().why_unsupported(case)

    def enter_group(self, group: tuple[int, ...]) -> None:
        if group not in self._groups:
            order = {} if list(group) == sorted(group) else {"sort_ranks": False}
            with in_library:
                self._groups[group] = dist.new_group(list(group), timeout=self._timeout, **order)

    def release_groups(self) -> None:
        for group, handle in self._groups.items():
            if self.rank in group:
                with in_library:
                    dist.destroy_process_group(handle)
        self._groups.clear()

    def bind(self, requests: Sequence[Request]) -> AbstractContextManager[Callable[[], None]]:
        # Not on entering the context, where an error in making the views would be taken for the library's.
        starts = [prepare_call(request, self._group_of(request.case)) for request in requests]

        def call() -> None:
            self._make_calls(starts, requests[0].case.mode)
            self.wait_for_device()  # Or a hang would show in our check, and not in the call.

        return nullcontext(call)

    def bind_steps(self, request: Request) -> AbstractContextManager[Steps]:
        starts = [prepare_call(request, self._group_of(request.case))]
        return nullcontext(Steps(partial(self._make_calls, starts, request.case.mode)))

    def fastest_form(self, case: Case) -> Case:
        return replace(case, api=_FASTEST_APIS.get(case.op, case.api))

    def free_memory(self) -> int:
        if not self._on_gpu:
            return super().free_memory()
        free: int = torch.cuda.mem_get_info(self.device)[0]
        # Ranks of gloo may share a GPU, and it takes the data through the host.
        return free if self._name == "nccl" else min(free // (local_size() or self.size), super().free_memory())

    def wait_for_device(self) -> None:
        if self._on_gpu:
            with in_library:
                torch.cuda.synchronize(self.device)

    def _make_calls(self, starts: Sequence[Start], mode: str) -> None:
        try:
            make_calls(starts, mode)
        except LibraryError as error:
            if isinstance(error.cause, torch.cuda.OutOfMemoryError):
                raise device_is_full(self.device, error.cause) from error
            if _SHARED_GPU.search(str(error.cause)):
                raise UsageError(f"NCCL found two ranks on one GPU. {ONE_GPU_PER_RANK}") from error
            raise

    def to_array(self, view: View) -> Any:
        return as_tensor(view)

    def receiver(self, view: View) -> Callable[[Any], None]:
        target = as_tensor(view)

        def receive(result: Any) -> None:
            check_array(result, torch.Tensor, "tensor")
            check_result("the function", result.numel(), target.numel(), result.dtype, target.dtype)
            with in_library:
                target.copy_(result.detach().reshape(-1))

        return receive

    def is_refusal(self, case: Case, error: Exception) -> bool:
        return _REFUSAL.search(str(error)) is not None

    def still_runs(self, case: Case) -> bool:
        """Try a small all_reduce. An exception may leave NCCL's group open, and then it launches no later call."""
        if self._name != "nccl":
            return True
        total = torch.ones(1, dtype=torch.int32, device=self.device)
        try:
            dist.all_reduce(total, group=self._group_of(case))
            return bool(total.item() == case.group_size(self.size))
        except RuntimeError as error:
            # NCCL chooses an algorithm as it launches, so to be told that none suits is proof enough.
            return self.is_refusal(case, error)

    def mailbox(self) -> Mailbox | None:
        store = dist.distributed_c10d._get_default_store()
        self._session = self._session or meet(store, self.rank, self.size, self._arrival)
        return StoreMailbox(own_connection(store), self._session, self.rank)

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
        else:
            self.release_groups()

    def to_device(self, data: Array) -> Any:
        return data if self.device == "host" else torch.from_numpy(data).to(self.device)

    def to_host(self, arena: Any) -> Array:
        return np.asarray(arena if self.device == "host" else arena.cpu())

    def _group_of(self, case: Case) -> Any:
        return None if case.group is None else self._groups[case.group]


def connect(name: str, timeout: float, device: str | None, arrival: float | None = None) -> TorchBackend:
    """Start the default group from the variables of the job, or use the one that the program has started."""
    arrival = arrival or timeout
    if dist.is_initialized():
        name, place = adopt_device(device)
        return TorchBackend(name, place, owns_group=False, timeout=timeout, arrival=arrival)
    place = choose_device(name, device, set_current=True)
    launcher = find_launcher()
    if launcher is None or launcher.size is None:
        raise UsageError("torch needs RANK and WORLD_SIZE: set them, or start the job with torchrun")
    rank, size = launcher.rank, launcher.size
    session = None
    if folder := os.environ.get(JOB_FOLDER):
        store = dist.FileStore(os.path.join(folder, "store"), size)
    else:
        store = open_store(rank, size, arrival)
        session = meet(store, rank, size, arrival)
        store = dist.PrefixStore(f"{session}/group", store)
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(name, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    return TorchBackend(name, place, owns_group=True, timeout=timeout, arrival=arrival, session=session)


def adopt(group: Any, timeout: float, device: str | None, arrival: float) -> tuple[str, TorchBackend]:
    """A back end on the program's default group."""
    if group is not None and group is not dist.group.WORLD:
        raise UsageError("with torch, preflight checks the default process group: leave the group out")
    name, _ = adopt_device(device)
    return name, connect(name, timeout, device, arrival)


def all_gather_over(group: Any) -> tuple[int, int, Callable[[Array], Array]] | None:
    """This rank, the size and an all_gather of bytes. None if this is no process group."""
    if not isinstance(group, dist.ProcessGroup):
        return None
    device = "cpu" if "cpu" in libraries_by_device(group) else programs_gpu()

    def all_gather(sent: Array) -> Array:
        received = torch.zeros((group.size(), sent.size), dtype=torch.uint8, device=device)
        dist.all_gather(list(received), torch.from_numpy(sent).to(device), group=group)
        return np.asarray(received.cpu()).ravel()

    return group.rank(), group.size(), all_gather
