"""A model of torch's ProcessGroupNCCL and of NCCL beneath it, which moves its data over gloo.

It stands below torch's own Python layer, and is strict wherever their sources are (c10d/ProcessGroupNCCL.cpp,
c10d/NCCLUtils.hpp and cuda/nccl.cpp in torch; enqueue.cc, group.cc and init.cc in NCCL):

- it refuses the types and reductions that they refuse, in their words;
- where they refuse after `ncclGroupStart`, the group stays open, and every later call returns without running;
- an average multiplies by a rounded 1 / size, fused with the addition;
- a communicator is made by its first call, which waits in the group's store client and refuses two ranks on one GPU;
- each peer of an unbatched send has a communicator of its own, and too many of them exhaust the memory;
- the first call that moves data is slow, for each op and communicator;
- a forced algorithm that is unavailable is refused from 2.24 on, and a forced LL128 corrupts data, as without NVLink.

It has no streams: every call has finished when it returns. `support.nccl.on_nccl` lists the settings.
"""

import atexit
import os
import socket
import time
import weakref
from contextlib import contextmanager
from traceback import walk_stack
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from stand_in_cuda import SETTINGS, gpu_of, uuid_of
from torch._C._distributed_c10d import AllreduceOptions, _create_work_from_future
from torch.distributed import distributed_c10d as c10d

Op = dist.ReduceOp.RedOpType

_UNMAPPED = {
    torch.int16: "Short",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
} | {getattr(torch, name): name for name in SETTINGS.get("also_unmapped", ())}
_ALGORITHMS = {"ring": ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce"), "tree": ("AllReduce",)}

# Both are the process's own, as in NCCL, whichever group they came by.
_open_groups = 0
_communicators = 0
_living = weakref.WeakSet()


@contextmanager
def _nccl_group():
    """ncclGroupStart and ncclGroupEnd, with nothing to end the group after an exception."""
    global _open_groups
    _open_groups += 1
    yield
    _open_groups -= 1


def _map_type(tensor):
    if name := _UNMAPPED.get(tensor.dtype):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")


def _convert_type(tensor):
    if name := _UNMAPPED.get(tensor.dtype):
        raise RuntimeError(f"Unconvertible NCCL type {name}")


def _map_reduction(tensor, op):
    _map_type(tensor)
    if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if op in (Op.BAND, Op.BOR, Op.BXOR):
        raise ValueError(f"Cannot use ReduceOp.{op.name} with NCCL")
    if tensor.dtype == torch.bool and op == Op.AVG:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")


def _as_real(tensor, op):
    if tensor.is_complex() and op not in (Op.SUM, Op.AVG):
        raise RuntimeError(f"reduce does not support {op.name} on complex tensors")
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _nccl_error(what, last):
    frames = "\n".join(f"frame #{number}: c10d::NCCLComm::create() + 0x{number}f8" for number in range(3))
    return dist.DistBackendError(f"NCCL error in: NCCLUtils.cpp:77, {what}\nLast error:\n{last}\n{frames}")


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _fused_average(inputs):
    """In a type so wide that a product and a sum round as one."""
    dtype = inputs[0].dtype
    scale = np.longdouble(torch.tensor(1 / len(inputs), dtype=torch.float64).to(dtype).item())
    total = torch.zeros_like(inputs[0])
    for values in inputs:
        exact = values.double().numpy().astype(np.longdouble) * scale + total.double().numpy()
        total = torch.from_numpy(exact.astype(np.float64)).to(dtype)
    return total


class Communicator:
    def __init__(self, store, key, rank, size, gpu, timeout):
        global _communicators
        _communicators += 1
        if _communicators > SETTINGS.get("most_communicators", 8):
            raise _nccl_error("unhandled cuda error", "Cuda failure 2 'out of memory'")
        self.rank, self.size, self._connected = rank, size, set()
        store = dist.PrefixStore(key, store)
        store.set(f"gpu/{rank}", f"{socket.gethostname()} {uuid_of(gpu)}")
        gpus = [store.get(f"gpu/{other}") for other in range(size)]
        if len(set(gpus)) < size:
            raise _nccl_error("invalid usage", f"Duplicate GPU detected : rank {rank} and another both on CUDA device")
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        _living.add(self)

    def launches(self, function, *tensors):
        """Whether the call will run. Connects, if it is the first of its kind to do so."""
        if _open_groups or not any(tensor.numel() for tensor in tensors):
            return False
        algorithm = os.environ.get("NCCL_ALGO", "ring").lower()
        refuses = tuple(SETTINGS.get("version", (2, 27))) >= (2, 24) and function in _ALGORITHMS["ring"]
        if refuses and function not in _ALGORITHMS.get(algorithm, ()):
            raise _nccl_error("invalid usage", f"Error : no algorithm/protocol available for function {function}")
        if function not in self._connected:
            self._connected.add(function)
            time.sleep(SETTINGS.get("connect_seconds", 0.05))
        return True

    def exchange(self, sends, receives):
        """Each is a list of (peer, tensor)."""
        if not self.launches("SendRecv", *(tensor for _, tensor in (*sends, *receives))):
            return
        self._exchange(sends, receives)

    def _exchange(self, sends, receives):
        own = [tensor for peer, tensor in sends if peer == self.rank]
        works = []
        for peer, tensor in sends:
            if peer != self.rank and tensor.numel():
                works.append(self._gloo.send([_bytes(tensor)], peer, 0))
        for peer, tensor in receives:
            if peer == self.rank:
                _bytes(tensor).copy_(_bytes(own.pop()))
            elif tensor.numel():
                works.append(self._gloo.recv([_bytes(tensor)], peer, 0))
        for work in works:
            work.wait()

    def all_gather(self, targets, source):
        if self.launches("AllGather", source):
            self._exchange([(peer, source) for peer in range(self.size)], list(enumerate(targets)))

    def broadcast(self, target, source, root):
        if self.launches("Broadcast", target):
            sends = [(peer, source) for peer in range(self.size)] if self.rank == root else []
            self._exchange(sends, [(root, target)])

    def reduce(self, function, source, op):
        """The reduction of every rank's source, or None if the call does not run."""
        if not self.launches(function, source):
            return None
        if op == Op.AVG:
            inputs = [torch.empty_like(source) for _ in range(self.size)]
            self._gloo.allgather([inputs], [source.contiguous()]).wait()
            return _fused_average(inputs)
        options, result = AllreduceOptions(), source.clone()
        options.reduceOp = dist.ReduceOp(Op.MAX if source.dtype == torch.bool and op == Op.SUM else op)
        self._gloo.allreduce([result.view(torch.uint8) if source.dtype == torch.bool else result], options).wait()
        if os.environ.get("NCCL_PROTO", "").lower() == "ll128" or SETTINGS.get("corrupts_rank") == dist.get_rank():
            _bytes(result)[:1] ^= 1
        return result


class ProcessGroupNCCL(dist.ProcessGroup):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._store, self._timeout = store, options._timeout
        self._communicators = {}
        self._batch = None
        self._all_to_alls = 0
        self._name = options.group_name

    @property
    def group_name(self):
        return self._name

    def getBackendName(self):
        return "nccl"

    def _get_backend(self, device):
        return SimpleNamespace(supports_splitting=False)

    def _set_sequence_number_for_group(self):
        pass

    def _set_group_name(self, name):
        pass

    def _set_group_desc(self, description):
        pass

    def shutdown(self):
        global _communicators
        _communicators -= len(self._communicators)
        self._communicators.clear()

    def _communicator(self, tensor, peer=None):
        gpu = gpu_of(tensor)
        if gpu is None and not _makes_own_buffers():
            raise RuntimeError("No backend type associated with device type cpu")
        gpu = torch.cuda.current_device() if gpu is None else gpu
        if self.bound_device_id is not None and self.bound_device_id.index != gpu:
            raise ValueError(f"Tensor found on device cuda:{gpu} but backend constrained to {self.bound_device_id}")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        rank, size = self.rank(), self.size()
        key = "all" if peer is None else f"{min(rank, peer)}:{max(rank, peer)}"
        if key not in self._communicators:
            place = (rank, size) if peer is None else (int(rank > peer), 2)
            self._communicators[key] = Communicator(self._store, key, *place, gpu, self._timeout)
        return self._communicators[key]

    def _reduce(self, function, target, source, op, part=slice(None)):
        communicator = self._communicator(source)
        _map_reduction(source, op)
        if (result := communicator.reduce(function, source, op)) is not None and target is not None:
            target.copy_(result.reshape(-1)[part].reshape(target.shape))

    def allreduce(self, tensors, options):
        for tensor in tensors:
            tensor = _as_real(tensor, options.reduceOp.op)
            self._reduce("AllReduce", tensor, tensor, options.reduceOp.op)
        return _finished(tensors)

    allreduce_coalesced = allreduce

    def barrier(self, options=None):
        return self.allreduce([torch.zeros(1, device="cuda")], AllreduceOptions())

    def reduce(self, tensors, options):
        tensor = _as_real(tensors[0], options.reduceOp.op)
        self._reduce("Reduce", tensor if self.rank() == options.rootRank else None, tensor, options.reduceOp.op)
        return _finished(tensors)

    def broadcast(self, tensors, options):
        tensor = _as_real(tensors[0], Op.SUM)
        communicator = self._communicator(tensor)
        _map_type(tensor)
        communicator.broadcast(tensor, tensor, options.rootRank)
        return _finished(tensors)

    def allgather(self, outputs, inputs, options=None):
        targets, source = outputs[0], inputs[0]
        communicator = self._communicator(source)
        if len({target.shape for target in targets}) == 1:
            _map_type(source)
            communicator.all_gather(targets, source)
        else:
            with _nccl_group():
                _map_type(source)
            for root, target in enumerate(targets):
                communicator.broadcast(target, source, root)
        return _finished(outputs)

    def all_gather_single(self, target, source, options=None):
        return self.allgather([list(target.view(self.size(), source.numel()))], [source])

    def all_gather_single_coalesced(self, targets, sources, options=None):
        return [self.all_gather_single(*pair) for pair in zip(targets, sources, strict=True)][-1]

    def reduce_scatter(self, outputs, inputs, options):
        target, sources, op = outputs[0], inputs[0], options.reduceOp.op
        if len({source.shape for source in sources}) == 1:
            joined = torch.cat([source.reshape(-1) for source in sources]).to(f"cuda:{gpu_of(target)}")
            return self.reduce_scatter_single(target, joined, options)
        with _nccl_group():
            _map_reduction(target, op)
        for root, source in enumerate(sources):
            self._reduce("Reduce", target if root == self.rank() else None, source, op)
        return _finished(outputs)

    def reduce_scatter_single(self, target, source, options):
        start = self.rank() * target.numel()
        self._reduce("ReduceScatter", target, source, options.reduceOp.op, slice(start, start + target.numel()))
        return _finished([target])

    def reduce_scatter_single_coalesced(self, targets, sources, options):
        return [self.reduce_scatter_single(*pair, options) for pair in zip(targets, sources, strict=True)][-1]

    def gather(self, outputs, inputs, options):
        communicator = self._communicator(inputs[0])
        _convert_type(inputs[0])
        communicator.exchange([(options.rootRank, inputs[0])], list(enumerate(outputs[0] if outputs else ())))
        return _finished(outputs)

    def scatter(self, outputs, inputs, options):
        communicator = self._communicator(outputs[0])
        with _nccl_group():
            _convert_type(outputs[0])
        communicator.exchange(list(enumerate(inputs[0] if inputs else ())), [(options.rootRank, outputs[0])])
        return _finished(outputs)

    def alltoall(self, targets, sources, options=None):
        communicator = self._communicator(sources[0])
        self._all_to_alls += 1
        if self._all_to_alls >= SETTINGS.get("full_from_call", float("inf")):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        with _nccl_group():
            _convert_type(sources[0])
            if SETTINGS.get("fails_in_group"):
                raise RuntimeError("the proxy thread died")
        communicator.exchange(list(enumerate(sources)), list(enumerate(targets)))
        return _finished(targets)

    def all_to_all_single(self, target, source, target_rows, source_rows, options=None):
        def cut(tensor, rows):
            return tensor.split(rows) if rows else tensor.tensor_split(self.size())

        _convert_type(source)
        return self.alltoall(cut(target, target_rows), cut(source, source_rows))

    # torch's C++ calls some of them by their older names.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors, peer, tag):
        return self._point_to_point(tensors[0], peer, side=0)

    def recv(self, tensors, peer, tag):
        return self._point_to_point(tensors[0], peer, side=1)

    def _point_to_point(self, tensor, peer, side):
        communicator = self._communicator(tensor, peer if self._batch is None else None)
        with _nccl_group():
            _map_type(tensor)
        if self._batch is not None:
            self._batch[side].append((peer, tensor))
        else:
            message = [(1 - communicator.rank, tensor)]
            communicator.exchange(*((message, []) if side == 0 else ([], message)))
        return _finished([tensor])

    def run_batch(self, operations):
        self._batch = ([], [])
        with _nccl_group():
            for operation in operations:
                operation.op(operation.tensor, operation.peer, self)
        batch, self._batch = self._batch, None
        self._communicators["all"].exchange(*batch)
        return [_finished([])]


def _makes_own_buffers():
    """A functional or an object collective makes its own buffers, and no GPU is written on them."""
    codes = (frame.f_code for frame, _ in walk_stack(None))
    return any(
        "_functional_collectives" in code.co_filename
        or (code.co_filename == c10d.__file__ and "object" in code.co_name)
        for code in codes
    )


def _end_gloos_threads():
    """One that frees a tensor while Python finalises aborts the process. NCCL has no such threads."""
    for communicator in _living:
        del communicator._gloo


def install():
    atexit.register(_end_gloos_threads)
    make_group = c10d._new_process_group_helper

    def make_and_bind(*args, device_id=None, **keywords):
        group, store = make_group(*args, device_id=device_id, **keywords)
        if isinstance(group, ProcessGroupNCCL) and device_id is not None:
            group.bound_device_id = device_id
        return group, store

    c10d.ProcessGroupNCCL, c10d._new_process_group_helper = ProcessGroupNCCL, make_and_bind
    c10d._get_split_source = lambda group: None
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    dist.batch_isend_irecv = lambda operations: operations[0].group.run_batch(operations)
