"""Follows each DataLoader's sampler. When the script has stopped, the rest of the epoch is read from it."""

import random
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankproof.gradients.records import Epoch, Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.sketch import checksum
from rankproof.interception import sites
from rankproof.interception.script import delegate

_MOST_INDICES = 4_000_000
_FORESIGHT_SECONDS = 5.0
_MOST_EPOCHS = 8


@dataclass(eq=False)
class _Pass:
    """One pass over a loader. It stands in for the sampler's iterator, and keeps the indices that are drawn."""

    number: int
    loader: Any
    site: str
    calls: int
    rest: Iterator[Any]
    drawn: list[Any] = field(default_factory=list)
    used: int = 0
    trained: int = 0
    evaluated: set[int] = field(default_factory=set)

    @property
    def trains(self) -> bool:
        return 2 * self.trained > len(self.evaluated)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = delegate(next, self.rest)
        self.drawn.append(list(batch) if isinstance(batch, list) else batch)
        return batch


class Loaders:
    """Patches DataLoader to follow every pass, and tells those that train from those that evaluate."""

    def __init__(self, on_batch: Callable[[int, int, Any], Any], guard: Guard) -> None:
        """`on_batch(epoch, position, batch)` returns the batch that the script gets."""
        self.batches = 0
        self.calls = 0
        """The collectives so far, which the recorder counts."""
        self._passes: list[_Pass] = []
        self._latest: _Pass | None = None
        self._on_batch, self._guard = on_batch, guard

    def install(self) -> None:
        start, advance = DataLoader._get_iterator, _BaseDataLoaderIter.__next__
        reset = _BaseDataLoaderIter._reset

        def follow(iterator: Any, loader: Any) -> None:
            followed = _Pass(len(self._passes), loader, sites.site(), self.calls, iterator._sampler_iter)
            self._passes.append(followed)
            iterator._sampler_iter = iterator._followed = followed

        def get_iterator(loader: Any) -> Any:
            iterator = delegate(start, loader)
            with self._guard(Watcher.LOADERS):
                if not hasattr(iterator, "_followed"):
                    follow(iterator, loader)
            return iterator

        def reset_iterator(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            # Workers draw ahead from here on, before the iterator is returned.
            delegate(reset, iterator, loader, *args, **kwargs)
            with self._guard(Watcher.LOADERS):
                follow(iterator, loader)

        def next_batch(iterator: Any) -> Any:
            try:
                batch = delegate(advance, iterator)
            except StopIteration:
                # The backward passes after an evaluation are not its own.
                if self._latest and self._latest.evaluated and not self._latest.trained:
                    self._latest = None
                raise
            if (followed := getattr(iterator, "_followed", None)) is None:
                return batch
            self._latest = followed
            self.batches += 1
            followed.used += 1
            with self._guard(Watcher.REPLAY_INPUTS):
                return self._on_batch(followed.number, followed.used, batch)
            return batch

        DataLoader._get_iterator = get_iterator
        _BaseDataLoaderIter._reset = reset_iterator
        _BaseDataLoaderIter.__next__ = next_batch

    def note_training(self) -> None:
        if self._latest:
            self._latest.trained += 1

    def note_evaluation(self) -> None:
        if self._latest:
            self._latest.evaluated.add(self._latest.used)

    def epochs(self) -> Iterator[Epoch]:
        """Records of the first passes. This uses up the samplers and generators, so the script must not run on."""
        training = [followed for followed in self._passes if followed.trains]
        evaluating = [followed for followed in self._passes if followed.evaluated and not followed.trains]
        deadline = time.monotonic() + _FORESIGHT_SECONDS
        for followed in (*training[:_MOST_EPOCHS], *evaluating[:_MOST_EPOCHS]):
            yield _foresee(followed, deadline)


def _length(sized: Any) -> int | None:
    with suppress(Exception):  # The script's own code, in a call that the script may never make.
        return len(sized)
    return None


def _foresee(followed: _Pass, deadline: float) -> Epoch:
    """Read the rest of a pass from its sampler, and describe the whole epoch."""
    loader, whole = followed.loader, False
    dataset, indices, sizes = loader.dataset, array("q"), []
    if not isinstance(dataset, IterableDataset):
        # Keys that are not numbers leave the epoch unknown, and so does a sampler that raises when it is read ahead.
        with suppress(Exception):
            for batch in (drawn for source in (followed.drawn, followed.rest) for drawn in source):
                keys = batch if isinstance(batch, list) else np.atleast_1d(batch).tolist()
                indices.extend(keys)
                sizes.append(len(keys))
                if len(indices) > _MOST_INDICES or time.monotonic() > deadline:
                    break
            else:
                whole = True
    found = np.array(indices if whole else (), np.int64)
    while whole and type(dataset) is Subset:
        found, dataset = np.asarray(dataset.indices, np.int64)[found], dataset.dataset
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    names = [type(sampler).__name__]
    while (inner := getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)) is not None:
        sampler = inner
        names += [kind.__name__ for kind in type(sampler).__mro__[:-1]]
    if getattr(sampler, "replacement", False):
        names.append("replacement")
    return Epoch(
        loader=id(loader.dataset),
        trains=followed.trains,
        shuffles=getattr(sampler, "shuffle", None) is True or isinstance(sampler, RandomSampler),
        calls=followed.calls,
        site=followed.site,
        sampler=" ".join(names),
        dataset=_length(dataset) or 0,
        content=_content(dataset) if whole else None,
        sizes=tuple(sizes) if whole else (),
        indices=found.tobytes(),
        used=followed.used,
        whole=whole,
        batches=len(sizes) if whole else _length(loader),
    )


def _content(dataset: Any) -> int | None:
    """A checksum of a few samples, which tells apart datasets of one length, such as each rank's own shard."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    try:
        size = len(dataset)
        samples = [dataset[index] for index in sorted({step * (size - 1) // 7 for step in range(8)})]
        # The text of a tensor names its device, which differs between ranks that hold the same data.
        samples = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), samples)
        return zlib.crc32(repr(samples).encode(errors="replace"), checksum(samples))
    except Exception:
        return None
