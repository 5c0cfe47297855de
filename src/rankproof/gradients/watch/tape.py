"""What the replay needs from the first step: each rank's weights, batches and dropout masks."""

import pickle
import zlib
from collections.abc import Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rankproof.gradients.watch.census import Census
from rankproof.gradients.watch.sketch import checksum, is_dtensor, is_whole, local, locate, tensors_in, unseen

_MOST_BATCH_BYTES = 1 << 30
_save = torch.save
_dropout = torch.nn.functional.dropout


class CannotReplay(BaseException):
    """Not an Exception, so that neither the script nor our own guards swallow it."""


def _generator_state() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())


class Tape:
    """Keeps nothing."""

    running = False

    def batch(self, epoch: int, position: int, batch: Any) -> Any:
        return batch

    def forward(self, census: Census, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def step(self, census: Census) -> None:
        pass

    def randomness(self) -> str:
        return ""


class _Taping(Tape):
    """Follows the model's calls and its dropout, and notices any other use of the random generator."""

    def __init__(self) -> None:
        self.running = True
        self._calls = self._dropouts = 0
        self._state: int | None = None
        self._random = False
        self._seen: dict[int, int] = {}

        def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
            if torch.compiler.is_compiling() or not (self.running and training and 0 < p < 1):
                return _dropout(input, p, training, inplace)
            if type(input) is not torch.Tensor or input.device.type != "cpu":
                self._random = True
                return _dropout(input, p, training, inplace)
            before = _generator_state()
            # Activation checkpointing restores the generator and draws the same mask again.
            again = before in self._seen and torch._C._current_graph_task_id() != -1
            if not again:
                self._dropouts += 1
                self._seen[before] = self._dropouts
                self._random |= self._state not in (None, before)
            result = self._drop(self._seen[before], input, p, inplace)
            if not again and self._state is not None:
                self._state = _generator_state()
            return result

        # TorchScript compiles a function from its source, and must find the original's.
        dropout.__prepare_scriptable__ = lambda: _dropout  # type: ignore[attr-defined]
        torch.nn.functional.dropout = dropout

    def _drop(self, number: int, input: Any, p: float, inplace: bool) -> Any:
        raise NotImplementedError

    def _is_fed_data(self, module: Any, args: Any, kwargs: Any) -> bool:
        if not self.running or not torch.is_grad_enabled():
            return False
        if self._state is None:
            self._state = _generator_state()
        fed = next(module.parameters(), None) is not None and not any(
            each.requires_grad or is_dtensor(each) for each in tensors_in((args, kwargs))
        )
        self._calls += fed
        return fed

    def randomness(self) -> str:
        drew = self.running and (self._random or self._state not in (None, _generator_state()))
        self._state, self._random = None, False
        return "the forward pass draws random numbers that a joined batch cannot repeat" if drew else ""


@dataclass(frozen=True)
class _Shard:
    shape: tuple[int, ...]
    indices: list[Any] | None
    values: Any


class Recording(_Taping):
    def __init__(self, folder: Path, rank: int, room: int) -> None:
        """Weights are kept only if the whole model takes at most `room` bytes."""
        super().__init__()
        self._folder, self._rank, self._room = folder, rank, room
        self._bytes = 0
        self._loaded = self._saved = False

    def _keep(self, name: str, value: Any) -> None:
        with unseen():
            self._bytes += sum(each.numel() * each.element_size() for each in tensors_in(value))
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

    def forward(self, census: Census, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._is_fed_data(module, args, kwargs) and not self._loaded:
            self._keep(f"inputs.{self._calls}", (args, kwargs))
        return args, kwargs

    def _drop(self, number: int, input: Any, p: float, inplace: bool) -> Any:
        self._keep(f"dropout.{number}", (torch.get_rng_state(), torch.empty_like(input, device="meta")))
        return _dropout(input, p, True, inplace)

    def step(self, census: Census) -> None:
        self.running = self.running and any(not each.updates for each in census.trained())
        if self._saved:
            return
        self._saved = True
        watched = [each for each in census.watched.values() if not each.tensor.is_meta]
        if sum(each.tensor.numel() * each.tensor.element_size() for each in watched) > self._room:
            return
        with unseen():
            shards = {
                each.name: _Shard(
                    tuple(each.tensor.shape),
                    None if is_whole(each.tensor) else locate(each.tensor)[0],
                    local(each.tensor).detach(),
                )
                for each in watched
                if self._rank == 0 or each.managed != "ddp"
            }
            _save(shards, self._folder / f"weights.{self._rank}")


class _Compact(pickle.Pickler):
    """A batch is often a view of the whole dataset, which pickle would write in full."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not value.is_meta and value.layout == torch.strided:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class Playback(_Taping):
    def __init__(self, folder: Path, feeders: Sequence[int]) -> None:
        """`feeders` has one rank for each distinct batch."""
        super().__init__()
        self._folder, self._feeders = folder, feeders
        self._restored = False

    def _load(self, name: str) -> list[Any] | None:
        paths = [self._folder / f"{name}.{rank}" for rank in self._feeders]
        return [pickle.loads(path.read_bytes()) for path in paths] if all(map(Path.exists, paths)) else None

    def batch(self, epoch: int, position: int, batch: Any) -> Any:
        parts = self._load(f"batch.{epoch}.{position}")
        if parts is None:
            return batch
        # Ranks that load one batch each take their own part of it.
        return parts[0] if len(set(map(checksum, parts))) == 1 else _join(parts)

    def forward(self, census: Census, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._restored:
            self._restored = True
            self._restore(census)
        if self._is_fed_data(module, args, kwargs) and (parts := self._load(f"inputs.{self._calls}")):
            joined = (tuple(map(_join, zip(*(part[0] for part in parts), strict=False))), _join([p[1] for p in parts]))
            # A script that splits one batch between its ranks has joined it already, labels and all.
            if [each.shape for each in tensors_in(joined)] != [each.shape for each in tensors_in((args, kwargs))]:
                return joined
        return args, kwargs

    def _restore(self, census: Census) -> None:
        census.take()
        with unseen():
            for path in sorted(self._folder.glob("weights.*"), reverse=True):
                shards = torch.load(path, weights_only=False, mmap=True, map_location="cpu")
                for watched in census.watched.values():
                    shard = shards.get(watched.name)
                    if shard is None or shard.shape != tuple(watched.tensor.shape):
                        continue
                    target = local(watched.tensor).data
                    if shard.indices is None:
                        target.copy_(shard.values)
                    else:
                        target[torch.meshgrid(*shard.indices, indexing="ij")] = shard.values.to(target.device)

    def _drop(self, number: int, input: Any, p: float, inplace: bool) -> Any:
        masks = []
        with torch.random.fork_rng(devices=[]):
            for state, like in self._load(f"dropout.{number}") or ():
                torch.set_rng_state(state)
                masks.append(_dropout(torch.ones_like(like, device="cpu"), p))
        torch.rand(1)  # Each mask needs a generator state of its own to be known by.
        for dim in range(input.dim() if masks else 0):
            shapes = {(*mask.shape[:dim], *mask.shape[dim + 1 :]) for mask in masks}
            fits = shapes == {(*input.shape[:dim], *input.shape[dim + 1 :])}
            if fits and sum(mask.shape[dim] for mask in masks) == input.shape[dim]:
                return input.mul_(torch.cat(masks, dim)) if inplace else input * torch.cat(masks, dim)
        raise CannotReplay("the ranks' dropout masks do not fit the joined batch")


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor) and first.dim():
        if len({part.shape[1:] for part in parts}) > 1:
            raise CannotReplay("the ranks' batches have different shapes, so they cannot be joined")
        return torch.cat(list(parts))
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
