"""What to run, checked before anything starts."""

import os
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from rankproof.errors import UsageError

MAX_RANKS = 64
MAX_STEPS = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    script: str
    args: tuple[str, ...] = ()
    module: bool = False
    ranks: int | None = None
    steps: int = 5
    strict: bool = False
    replay: bool = True
    seed: int = 0
    timeout: float = 300.0

    def __post_init__(self) -> None:
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"-n is {self.ranks}: give from 1 to {MAX_RANKS} ranks")
        if not 1 <= self.steps <= MAX_STEPS:
            raise UsageError(f"--steps is {self.steps}: give from 1 to {MAX_STEPS:,} optimizer steps")
        if not 0 <= self.seed < 1 << 31:
            raise UsageError(f"--seed is {self.seed}: give a number from 0 to {(1 << 31) - 1}")
        if self.module:
            _find_module(self.script)
        else:
            _find_script(Path(self.script))
        if find_spec("torch") is None:
            raise UsageError("grad runs PyTorch scripts, and this Python has no torch: `pip install torch`")


def _find_script(path: Path) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder: name the training script, or a package with -m")
    if not os.path.exists(path):
        raise UsageError(f"there is no script {path}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {path}: permission denied")


def _find_module(name: str) -> None:
    """Looks without importing: a package's own code belongs in the ranks."""
    places: list[str] = [os.getcwd(), *sys.path]
    parts = name.split(".")
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, places) if part.isidentifier() else None
        if spec is None and depth == 0 and part.isidentifier():
            spec = find_spec(part)
        if spec is None:
            raise UsageError(f"there is no module {name!r} in this folder or on Python's path")
        # A namespace package's path looks its parent up in sys.modules, where a bare name needs none.
        places = list(spec.submodule_search_locations or ())
