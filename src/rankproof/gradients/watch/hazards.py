"""Notices what can make a backward pass differ from its forward pass, where autograd would raise no error."""

from collections import deque
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from rankproof.gradients.records import Hazard, Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.generators import CPU, generator_checksum, has_generator
from rankproof.gradients.watch.sketch import checksum
from rankproof.interception import sites
from rankproof.interception.tensors import is_dense, tensors_in

# A script may run many forward passes that no backward pass follows.
_MOST_INPUTS = 64


@dataclass
class _GeneratorHistory:
    """Each device with its generator's checksum, around one module's forward passes."""

    starts: set[tuple[Any, int]] = field(default_factory=set)
    ends: set[tuple[Any, int]] = field(default_factory=set)


@dataclass(frozen=True)
class _Input:
    """A tensor of data, as an outermost module call left it."""

    base: TensorWeakRef
    """What it is a view of, or itself: a view may be freed while the graph keeps another of the same memory."""
    geometry: tuple[Any, Any, int]
    """Its shape, strides and offset."""
    storage_bytes: int
    """`.data =` may replace its storage."""
    version: int
    checksum: int
    module: str
    nodes: range
    """The sequence numbers of the autograd nodes that the call made."""

    @classmethod
    def of(cls, tensor: Any, module: Any, nodes: range) -> Self:
        base = tensor._base if _is_data(tensor._base) and tensor._base.dtype == tensor.dtype else tensor
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        size, name = tensor.untyped_storage().nbytes(), type(module).__name__
        return cls(TensorWeakRef(base), geometry, size, tensor._version, checksum(tensor), name, nodes)

    @property
    def is_overwritten(self) -> bool:
        """Whether it has changed under a graph. Autograd itself refuses one that has a new version."""
        base: Any = self.base()
        if not _is_data(base) or base._version != self.version or base.untyped_storage().nbytes() != self.storage_bytes:
            return False
        if base._use_count() == 1:  # Only Python holds it, and no graph or view: the model has made a copy.
            return False
        return checksum(base.as_strided(*self.geometry)) != self.checksum


def _is_data(tensor: Any) -> bool:
    """Whether this is a plain tensor, with its memory in place, that gets no gradient."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_inference() or not is_dense(tensor):
        return False
    return bool(tensor.untyped_storage().nbytes())


def _is_capturing(devices: Set[Any]) -> bool:
    """Whether a CUDA graph is being captured, during which a generator cannot be read."""
    return any(device.type == "cuda" for device in devices) and torch.cuda.is_current_stream_capturing()


class Hazards:
    """Finds modules that are recomputed with other random numbers, and inputs that are overwritten too soon."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._histories = WeakIdKeyDictionary()
        self._inputs: deque[_Input] = deque(maxlen=_MOST_INPUTS)
        self._drawn_on: set[Any] = set()
        """The devices on which a forward pass has drawn random numbers."""
        self._at_start: dict[Any, int] = {}
        """Their generators' checksums as this backward pass began."""
        self._unrestored: dict[Any, Hazard] = {}
        """For each of them, the first module that this pass recomputed with another state than its forward pass had."""
        self._found: Hazard | None = None

    @contextmanager
    def module_call(self, module: Any, inputs: Any, is_in_backward: bool) -> Iterator[None]:
        """Follow the generators through the module call in the block."""
        before: dict[Any, int] = {}
        with self._guard(Watcher.HAZARDS):
            devices = {CPU, *(tensor.device for tensor in tensors_in(inputs))}
            if not _is_capturing(devices):
                before = {device: generator_checksum(device) for device in devices if has_generator(device)}
        try:
            yield
        finally:  # Checkpointing ends a recomputation by an exception, as soon as it has what it needs.
            with self._guard(Watcher.HAZARDS):
                for device, state in before.items():
                    note = self._note_recomputation if is_in_backward else self._note_forward
                    note(module, device, state, generator_checksum(device))

    def _note_forward(self, module: Any, device: Any, start: int, end: int) -> None:
        history = self._histories.setdefault(module, _GeneratorHistory())
        history.starts.add((device, start))
        history.ends.add((device, end))
        if start != end:
            self._drawn_on.add(device)

    def _note_recomputation(self, module: Any, device: Any, start: int, end: int) -> None:
        """A faithful one starts as a forward pass did, or reseeds itself and so ends as one did."""
        history = self._histories.get(module)
        if not history or (device, start) in history.starts or (device, end) in history.ends:
            return
        if device not in self._unrestored:
            self._unrestored[device] = Hazard(
                "redrawn", f"the block with the {type(module).__name__} at {sites.site()}"
            )
        # The block may fork the generator, and so leave no trace of its draws at the end of the pass.
        if start != end or start != self._at_start.get(device, start):
            self._found = self._found or self._unrestored[device]

    def after_forward(self, module: Any, inputs: Any, first_node: int) -> None:
        """Remember the data of an outermost call, which began at the autograd sequence number `first_node`."""
        nodes = range(first_node, torch.autograd._get_sequence_nr())
        if nodes and torch.is_grad_enabled():
            self._inputs.extend(_Input.of(tensor, module, nodes) for tensor in tensors_in(inputs) if _is_data(tensor))

    def check_inputs(self, graph: Set[int]) -> None:
        """Look for changes to the inputs of a graph, which is given by its nodes' sequence numbers."""
        for given in self._inputs:
            if not graph.isdisjoint(given.nodes) and given.is_overwritten:
                shape = list(given.geometry[0])
                self._found = Hazard("overwritten", f"the input of shape {shape} to {given.module}")

    def before_backward(self) -> None:
        self._at_start, self._unrestored = {device: generator_checksum(device) for device in self._drawn_on}, {}

    def after_backward(self) -> Hazard | None:
        """The pass's hazard, if it had one. An unrestored generator matters only if something has drawn from it."""
        found, self._found = self._found, None
        advanced = (device for device, state in self._at_start.items() if generator_checksum(device) != state)
        return found or next(filter(None, map(self._unrestored.get, advanced)), None)
