"""A back end from outside rankproof: an all_gather through files. With TOY_BUG=1 it loses long pieces' tails."""

import itertools
import os
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from rankproof.backends.protocol import Backend, Capabilities
from rankproof.backends.traits import JOB_FOLDER, Traits
from rankproof.model.sweep import Library


class ToyCapabilities(Capabilities):
    def __init__(self, size):
        self.size = size

    def why_unsupported(self, case):
        if case.op != "all_gather" or case.group or case.uneven or case.in_place:
            return "only a plain all_gather"
        return super().why_unsupported(case)


class ToyTraits(Traits):
    name = "toy"
    package = module = "toy_backend"
    install = "pip install ./toy"

    def capabilities(self, size, device):
        return ToyCapabilities(size)


class ToyBackend(ToyCapabilities, Backend):
    libraries = (Library("toy", "1.0"),)

    def __init__(self):
        super().__init__(int(os.environ["WORLD_SIZE"]))
        self.rank, self._calls = int(os.environ["RANK"]), itertools.count()

    def bind(self, requests):
        (request,) = requests
        return nullcontext(lambda: self._all_gather(request.source.numpy(), request.target.numpy()))

    def _all_gather(self, source, target):
        call = next(self._calls)
        paths = [Path(os.environ[JOB_FOLDER], f"toy-{call}-{rank}") for rank in range(self.size)]
        draft = paths[self.rank].with_suffix(".draft")
        draft.write_bytes(source.tobytes())
        draft.rename(paths[self.rank])
        while not all(path.exists() for path in paths):
            time.sleep(0.0005)
        pieces = np.stack([np.fromfile(path, source.dtype) for path in paths])
        if {"": False, "1": True}[os.environ.get("TOY_BUG", "")]:
            pieces[:, 1000:] = 0
        target[...] = pieces.reshape(target.shape)


def connect(name, timeout, device, arrival):
    return ToyBackend()
