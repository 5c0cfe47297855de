"""What the replay needs from the first step: each rank's weights, batches and dropout masks."""

import io
import math
import pickle
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rankproof.gradients.records import Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.generators import (
    CPU,
    generator_checksum,
    generator_state,
    has_generator,
    set_generator_state,
)
from rankproof.gradients.watch.registry import ParameterRegistry
from rankproof.gradients.watch.sketch import checksum, locate
from rankproof.interception.script import delegate
from rankproof.interception.tensors import is_dense, is_dtensor, is_whole, local, tensors_in, uncounted, unseen

_MOST_BATCH_BYTES = 1 << 30
_save = torch.save
_dropout = torch.nn.functional.dropout
# The functions that take a prediction and its labels.
_LOSSES = (
    "binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss mse_loss nll_loss "
    "smooth_l1_loss"
).split()


class CannotReplay(BaseException):
    """Ends the replay, with the reason. It is no `Exception`, so neither the script nor our guards swallow it."""


class ReplayInputs:
    """The recorder's hooks for the replay's inputs. This base does nothing, and serves a run with no replay."""

    running = False

    def install(self, guard: Guard) -> None:
        pass

    def batch(self, epoch: int, position: int, batch: Any) -> Any:
        """Called with each batch that a loader gives. Returns the batch that the script gets."""
        return batch

    def forward(self, registry: ParameterRegistry, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Called before each outermost module call. Returns the arguments that the module gets."""
        return args, kwargs

    def after_forward(self) -> None:
        """Called after each outermost module call."""

    def step(self, registry: ParameterRegistry) -> None:
        """Called before each optimizer step."""

    def randomness(self) -> str:
        """Why the last forward pass cannot be repeated, if it drew random numbers that were not recorded."""
        return ""


class _InputWatcher(ReplayInputs):
    """Follows the model's calls and its dropout, and notices any other use of a random generator."""

    def __init__(self) -> None:
        self._calls = self._dropouts = self._losses = 0
        self._expected: dict[Any, int] = {}
        """For each device of this module call, its generator's checksum if nothing but dropout has drawn from it."""
        self._random = self._is_in_model = False
        self._seen: dict[tuple[Any, int], int] = {}

    def install(self, guard: Guard) -> None:
        def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
            if torch.compiler.is_compiling() or not (self.running and training and isinstance(p, Real) and 0 < p < 1):
                return delegate(_dropout, input, p, training, inplace)
            number, again = None, False
            with guard(Watcher.REPLAY_INPUTS):
                number, again = self._number_dropout(input)
            if number is None:
                return delegate(_dropout, input, p, training, inplace)
            result = self._drop(number, again, input, p, inplace)
            with guard(Watcher.REPLAY_INPUTS):
                if not again and input.device in self._expected:
                    self._expected[input.device] = generator_checksum(input.device)
            return result

        # TorchScript compiles a function from its source, and must find the original's.
        dropout.__prepare_scriptable__ = lambda: _dropout  # type: ignore[attr-defined]
        torch.nn.functional.dropout = dropout
        for name in _LOSSES:
            self._watch_labels(name)
        self._guard, self.running = guard, True

    def _watch_labels(self, name: str) -> None:
        """Labels may reach the loss through neither a loader nor the model's arguments."""
        original = getattr(torch.nn.functional, name)

        @wraps(original)
        def loss(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self.running and not self._is_in_model:
                with self._guard(Watcher.REPLAY_INPUTS):
                    is_data = type(target) is torch.Tensor and is_dense(target) and not target.requires_grad
                    if is_data and torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
                        self._losses += 1
                        target = self._labels(f"labels.{self._losses}", input, target)
            return delegate(original, input, target, *args, **kwargs)

        loss.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        setattr(torch.nn.functional, name, loss)

    def _labels(self, name: str, prediction: Any, labels: Any) -> Any:
        raise NotImplementedError

    def _number_dropout(self, input: Any) -> tuple[int | None, bool]:
        """Which mask this call draws, and whether it has been drawn before. None for one that cannot be recorded."""
        plain = type(input) is torch.Tensor and is_dense(input) and input.is_floating_point()
        if not plain or not has_generator(input.device):
            self._random = True
            return None, False
        before = generator_checksum(input.device)
        # Activation checkpointing restores the generator and draws the same mask again.
        again = (input.device, before) in self._seen and torch._C._current_graph_task_id() != -1
        if not again:
            self._dropouts += 1
            self._seen[input.device, before] = self._dropouts
            self._random |= self._expected.get(input.device, before) != before
        return self._seen[input.device, before], again

    def _drop(self, number: int, again: bool, input: Any, p: float, inplace: bool) -> Any:
        raise NotImplementedError

    def _is_fed_data(self, module: Any, args: Any, kwargs: Any) -> bool:
        """Whether a module call is one that gives a batch to a model. Those calls are counted."""
        if not self.running or not torch.is_grad_enabled():
            return False
        inputs, parameters = list(tensors_in((args, kwargs))), list(module.parameters())
        for device in {CPU, *(tensor.device for tensor in (*inputs, *parameters))}:
            if device not in self._expected and has_generator(device):
                self._expected[device] = generator_checksum(device)
        self._is_in_model = bool(parameters)
        fed = bool(parameters) and not any(tensor.requires_grad or is_dtensor(tensor) for tensor in inputs)
        if fed:
            self._calls += 1
        return fed

    def after_forward(self) -> None:
        """What is drawn between the model's calls chooses data, which the replay is given."""
        self._random |= any(generator_checksum(device) != state for device, state in self._expected.items())
        self._expected, self._is_in_model = {}, False

    def randomness(self) -> str:
        drew, self._random = self.running and self._random, False
        return "the forward pass draws random numbers that a joined batch cannot repeat" if drew else ""


@dataclass(frozen=True)
class _Mask:
    """What one dropout did. A generator's state would not do: on a GPU the mask also depends on the kernel's launch."""

    shape: tuple[int, ...]
    bits: NDArray[np.uint8]
    factor: float
    """On the elements that it kept."""

    def kept(self) -> Any:
        return torch.from_numpy(np.unpackbits(self.bits, count=math.prod(self.shape)).view(bool).reshape(self.shape))


@dataclass(frozen=True)
class _SavedShard:
    """One rank's part of a weight. `indices` has its place along each dimension, or is None for the whole."""

    shape: tuple[int, ...]
    indices: list[Any] | None
    values: Any


class InputRecorder(_InputWatcher):
    """Saves one rank's weights, batches and dropout masks during the first step."""

    def __init__(self, folder: Path, rank: int, room: int) -> None:
        """Weights are kept only if the whole model takes at most `room` bytes."""
        super().__init__()
        self._folder, self._rank, self._room = folder, rank, room
        self._bytes = 0
        self._loaded = self._saved = False

    def _keep(self, name: str, value: Any) -> None:
        with unseen():
            self._bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))
            self._bytes += value.bits.nbytes if isinstance(value, _Mask) else 0
            if self._bytes <= _MOST_BATCH_BYTES:
                path = self._folder / f"{name}.{self._rank}"
                try:
                    with path.open("wb") as file:
                        _Compact(file).dump(value)
                except Exception:
                    path.unlink(missing_ok=True)  # The replay will say that it has no such batch.

    def batch(self, epoch: int, position: int, batch: Any) -> Any:
        if self.running:
            self._loaded = True
            self._keep(f"batch.{epoch}.{position}", batch)
        return batch

    def forward(self, registry: ParameterRegistry, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._is_fed_data(module, args, kwargs) and not self._loaded:
            self._keep(f"inputs.{self._calls}", (args, kwargs))
        return args, kwargs

    def _labels(self, name: str, prediction: Any, labels: Any) -> Any:
        if not self._loaded:
            self._keep(name, labels)
        return labels

    def _drop(self, number: int, again: bool, input: Any, p: float, inplace: bool) -> Any:
        """Apply dropout, and save its mask.

        The mask is drawn ahead of the script's own call, and kept only if it explains what that call returns.
        """
        foreseen = None
        if not again and self._bytes <= _MOST_BATCH_BYTES:
            with self._guard(Watcher.REPLAY_INPUTS), uncounted():
                factors = _draw_ahead(input, p, inplace)
                foreseen = input * factors
        result = delegate(_dropout, input, p, True, inplace)
        if foreseen is not None:
            with self._guard(Watcher.REPLAY_INPUTS), uncounted():
                self._random |= not torch.equal(result != 0, foreseen != 0)
                # The CPU rounds 1 / (1 - p) to the input's dtype, and a GPU's fused kernel does not.
                rounded = factors.any() and torch.equal(result, foreseen)
                bits = np.packbits((factors != 0).cpu().numpy().ravel())
                factor = float(factors.max()) if rounded else 1 / (1 - p)
                self._keep(f"dropout.{number}", _Mask(tuple(input.shape), bits, factor))
        return result

    def step(self, registry: ParameterRegistry) -> None:
        self.running = self.running and any(not watched.updates for watched in registry.trained())
        if self._saved:
            return
        self._saved = True
        present = [watched for watched in registry.watched.values() if not watched.tensor.is_meta]
        if sum(watched.tensor.numel() * watched.tensor.element_size() for watched in present) > self._room:
            return
        with unseen():
            shards = {
                watched.name: _SavedShard(
                    tuple(watched.tensor.shape),
                    None if is_whole(watched.tensor) else locate(watched.tensor)[0],
                    local(watched.tensor).detach(),
                )
                for watched in present
                if self._rank == 0 or watched.managed != "ddp"
            }
            _save(shards, self._folder / f"weights.{self._rank}")


def _draw_ahead(input: Any, p: float, inplace: bool) -> Any:
    """What the next dropout will multiply each element by. The generator is left as it was."""
    state = generator_state(input.device)
    try:
        return _dropout(torch.ones_like(input), p, True, inplace)
    finally:
        set_generator_state(input.device, state)


def _placed(tensor: Any, device: Any) -> Any:
    return tensor.to(device)


class _Compact(pickle.Pickler):
    """Writes copies on the CPU. A batch is often a view of the whole dataset, which pickle would write in full."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not is_dense(value):
            return NotImplemented
        if value.device != CPU:
            return _placed, (value.detach().cpu(), value.device)
        return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _OnCpu(pickle.Unpickler):
    """Reads another rank's tensors without touching that rank's device."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda tensor, device: tensor) if found is _placed else found


class InputPlayer(_InputWatcher):
    """Gives the one-rank replay the saved weights, and all ranks' batches and dropout masks joined."""

    def __init__(self, folder: Path, batch_ranks: Sequence[int]) -> None:
        """`batch_ranks` has one rank for each distinct batch."""
        super().__init__()
        self._folder, self._batch_ranks = folder, batch_ranks
        self._restored = False

    def _load(self, name: str) -> list[Any] | None:
        """Each batch rank's saved value. The first is on the device that it came from, and the others on the CPU."""
        paths = [self._folder / f"{name}.{rank}" for rank in self._batch_ranks]
        if not all(map(Path.exists, paths)):
            return None
        first, *others = (path.read_bytes() for path in paths)
        with _scripts_own_types():
            return [pickle.loads(first), *(_OnCpu(io.BytesIO(data)).load() for data in others)]

    def batch(self, epoch: int, position: int, batch: Any) -> Any:
        parts = self._load(f"batch.{epoch}.{position}")
        if parts is None:
            return batch
        # Ranks that load one batch each take their own part of it.
        return parts[0] if len(set(map(checksum, parts))) == 1 else _join(parts)

    def forward(self, registry: ParameterRegistry, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._restored:
            self._restored = True
            self._restore(registry)
        if self._is_fed_data(module, args, kwargs) and (parts := self._load(f"inputs.{self._calls}")):
            joined = (tuple(map(_join, zip(*(part[0] for part in parts), strict=False))), _join([p[1] for p in parts]))
            # A script that splits one batch between its ranks has joined it already, labels and all.
            if [tensor.shape for tensor in tensors_in(joined)] != [
                tensor.shape for tensor in tensors_in((args, kwargs))
            ]:
                return joined
        return args, kwargs

    def _labels(self, name: str, prediction: Any, labels: Any) -> Any:
        parts = None if labels.shape[:1] == prediction.shape[:1] else self._load(name)
        return _join(parts) if parts else labels

    def _restore(self, registry: ParameterRegistry) -> None:
        registry.scan()
        with unseen():
            for path in sorted(self._folder.glob("weights.*"), reverse=True):
                shards = torch.load(path, weights_only=False, mmap=True, map_location="cpu")
                for watched in registry.watched.values():
                    shard = shards.get(watched.name)
                    if shard is None or shard.shape != tuple(watched.tensor.shape):
                        continue
                    target = local(watched.tensor).data
                    if shard.indices is None:
                        target.copy_(shard.values)
                    else:
                        target[torch.meshgrid(*shard.indices, indexing="ij")] = shard.values.to(target.device)

    def _drop(self, number: int, again: bool, input: Any, p: float, inplace: bool) -> Any:
        kept, factor = None, 1.0
        with self._guard(Watcher.REPLAY_INPUTS), uncounted():
            masks = self._load(f"dropout.{number}") or []
            kept = _join_masks(masks, tuple(input.shape)).to(input.device)
            factor = next((mask.factor for mask in masks if mask.bits.any()), factor)
            torch.rand(1, device=input.device)  # Each mask needs a generator state of its own to be known by.
        if kept is None:
            return delegate(_dropout, input, p, True, inplace)
        return input.mul_(kept).mul_(factor) if inplace else input * kept * factor


def _join_masks(masks: Sequence[_Mask], shape: tuple[int, ...]) -> Any:
    for dim in range(len(shape)):
        others = {(len(mask.shape), *mask.shape[:dim], *mask.shape[dim + 1 :]) for mask in masks}
        fits = others == {(len(shape), *shape[:dim], *shape[dim + 1 :])}
        if fits and sum(mask.shape[dim] for mask in masks) == shape[dim]:
            return torch.cat([mask.kept() for mask in masks], dim)
    raise CannotReplay("the ranks' dropout masks do not fit the joined batch")


@contextmanager
def _scripts_own_types() -> Iterator[None]:
    """End the replay if a batch cannot be copied or rebuilt. It may be of any class, so that is nobody's bug."""
    try:
        yield
    except Exception as error:
        raise CannotReplay("the ranks' batches are of a type that cannot be copied and joined") from error


def _join(parts: Sequence[Any]) -> Any:
    """Join the ranks' batches into one: tensors along their first dimension, and containers item by item."""
    first = parts[0]
    if len(parts) == 1:
        return first
    with _scripts_own_types():
        if isinstance(first, torch.Tensor) and first.dim():
            if len({part.shape[1:] for part in parts}) > 1:
                raise CannotReplay("the ranks' batches have different shapes, so they cannot be joined")
            return torch.cat([part.to(first.device) for part in parts])
        if isinstance(first, Mapping):
            joined = copy(first) if isinstance(first, MutableMapping) else {}
            joined.update({key: _join([part[key] for part in parts]) for key in first})
            return joined
        if isinstance(first, list | tuple):
            if all(isinstance(item, str | int | float) for item in first):
                return [item for part in parts for item in part]
            items = [_join(column) for column in zip(*parts, strict=False)]
            return first._make(items) if hasattr(first, "_make") else type(first)(items)
    return first
