"""Finds the steps in a run's folder: subfolders or files whose names count steps."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from itertools import dropwhile

from rankproof.checkpoints import naming
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.formats.torch_save import stored_step
from rankproof.checkpoints.results import DamageError
from rankproof.checkpoints.runs.counters import find_counter, is_sparse
from rankproof.errors import UsageError
from rankproof.text import natural_order, some

_LAST = re.compile(r"((model|checkpoint|ckpt)[._-])?(last|latest)(-v[0-9]+)?(\.[a-z.]+)?", re.IGNORECASE)
"""A save that each later one replaces, such as Lightning's `last.ckpt`."""
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)
"""A copy of the best step so far is none of the series."""
_PLAIN_STEP = re.compile(r"(global_?)?(checkpoint|ckpt|step|iter)?[_=-]?#", re.IGNORECASE)


class Standing(IntEnum):
    """Where a save named `last` stands to those with a number in their name."""

    NOT_AHEAD = auto()
    NUMBERED = auto()
    AHEAD = auto()
    UNREADABLE = auto()
    """It may be the newest, so it is audited first, and its damage is told."""


@dataclass(frozen=True)
class Step:
    """A subfolder, or the files of one number, such as a model's and its optimizer's. The first is to resume from."""

    folder: Folder
    names: tuple[str, ...]
    number: int | None
    is_folder: bool
    standing: Standing = Standing.NUMBERED

    @property
    def kind(self) -> str:
        """What it has in common with its siblings."""
        return naming.template(self.names[0])

    @property
    def order(self) -> tuple[Standing, list[int], list[str]]:
        """The epoch comes before the step, since some trainers count the steps of each epoch anew."""
        finest_first = naming.step_numbers(self.names[0]) or [-1 if self.number is None else self.number]
        return self.standing, list(reversed(finest_first[:2])), natural_order(self.names[0])


def find_steps(folder: Folder, *, is_run: bool = False) -> list[Step]:
    """A folder's steps, the oldest first. `is_run` says that the user takes it for a run, so that any number counts."""
    names = [name for name in folder.names() if not name.startswith(".") and not _is_alias(folder, name)]
    names = [name for name in names if not _BEST.search(name)] or names
    last = [name for name in names if _LAST.fullmatch(name)]
    names = [name for name in names if name not in last]
    numbers = {name: number for name in names if (number := naming.step_number(name)) is not None}
    steps = _as_steps(folder, numbers) or _as_steps(folder, _bare_numbers(folder, names, is_run))
    # A step may name its own files and subfolders after itself, or after its ranks.
    own, found = _own_step(folder), [step.number for step in steps]
    counts_ranks = not is_run and all(step.names == (str(place),) for place, step in enumerate(steps))
    if own is not None and ({*found} == {own} or counts_ranks):
        return []
    if last and (steps or (is_run and not any(catalog.holds_tensors(folder, name) for name in names))):
        newest = next(reversed(main_series(steps)), None)
        saves = [name for name in last if naming.promises_torch(name) or catalog.holds_tensors(folder, name)]
        steps += [_as_last_step(folder, name, newest) for name in saves]
    return sorted(steps, key=lambda step: step.order)


def main_series(steps: Sequence[Step]) -> list[Step]:
    """The steps to resume from: those with plain names, or else the most numerous kind; and a newer `last` one."""
    kinds = Counter(step.kind for step in steps if step.standing is Standing.NUMBERED)
    main = max(kinds, key=lambda kind: (bool(_PLAIN_STEP.fullmatch(kind)), kinds[kind], -len(kind)), default=None)
    return [step for step in steps if step.kind == main or step.standing > Standing.NUMBERED]


def find_steps_of_run(folder: Folder) -> list[Step]:
    """The steps of a folder that the user takes for a run: its own, those further down, or whatever has a number."""
    if steps := find_steps(folder):
        return steps
    below = _find_run_below(folder)
    return find_steps(below) if below else find_steps(folder, is_run=True)


def _find_run_below(folder: Folder) -> Folder | None:
    """The one run further down, as in Lightning's `version_0/checkpoints`, if the folder is no checkpoint itself."""
    if catalog.holds_checkpoint(folder) or _own_step(folder) is not None:
        return None
    runs = [inner for inner in catalog.folders_below(folder) if find_steps(inner)]
    if len(runs) > 1:
        places = some([str(run.location) for run in runs])
        raise UsageError(f"{folder.location} holds several runs: give one of {places}")
    return runs[0] if runs else None


def _own_step(folder: Folder) -> int | None:
    """The step that a folder's own name counts, if it is named like one."""
    return naming.step_number(folder.store.resolve().name)


def _is_alias(folder: Folder, name: str) -> bool:
    """Whether an entry is a link to another entry, as `best` and `latest` are."""
    return (
        folder.store.link_target(name) is not None and folder.store.at(name).resolve().parent == folder.store.resolve()
    )


def _bare_numbers(folder: Folder, names: list[str], is_run: bool) -> dict[str, int]:
    """The numbers that may count steps though no word says so."""
    series = defaultdict(list)
    for name in names:
        if not naming.has_count(name):
            series[naming.template(name)].append(name)
    numbers: dict[str, int] = {}
    lie_apart = False
    for alike in series.values():
        counter = find_counter([naming.without_rank(name) for name in alike], is_run=is_run)
        numbers |= dict(zip(alike, counter, strict=False))
        lie_apart |= is_sparse(counter)
    # accelerate numbers a second model and optimizer after a first that has no number.
    is_declared = is_run and not any(name not in numbers and catalog.holds_tensors(folder, name) for name in names)
    # In a step, the number after a rank's is a stage, as in Megatron's `mp_rank_00_001`.
    has_stages = _own_step(folder) is not None and any(map(naming.has_rank, numbers))
    return numbers if lie_apart or (is_declared and not has_stages) else {}


def _as_steps(folder: Folder, numbers: dict[str, int]) -> list[Step]:
    """The entries that are steps. One that holds nothing yet counts if another that is named alike holds tensors."""
    kinds: dict[str, bool] = {}
    for name in numbers:
        kind = naming.template(name)
        kinds[kind] = kinds.get(kind) or catalog.holds_tensors(folder, name)
    steps, files = [], defaultdict(list)
    for name, number in numbers.items():
        if kinds[naming.template(name)] and folder.is_folder(name):
            steps.append(Step(folder, (name,), number, is_folder=True))
        elif kinds[naming.template(name)]:
            files[number, _save_key(name, number)].append(name)
    for (number, _), group in files.items():
        group.sort(key=lambda name: (naming.is_only_state(name), "model" not in name.lower(), len(name)))
        steps.append(Step(folder, tuple(group), number, is_folder=False))
    return sorted(steps, key=lambda step: step.order)


def _save_key(name: str, step: int) -> tuple[object, ...]:
    """What tells two saves of one step apart: a temporary mark, an epoch, or later numbers, as in a rerun's `-v1`."""
    numbers = re.findall("[0-9]{1,18}", naming.without_rank(name))
    later = tuple(dropwhile(lambda number: int(number) != step, numbers))[1:]
    return naming.is_temporary(name), *naming.step_numbers(name), *later


def _as_last_step(folder: Folder, name: str, newest: Step | None) -> Step:
    """Place a save named `last`. A rerun may have left it behind, so its stored step decides."""
    step = Step(folder, (name,), None, folder.is_folder(name))
    try:
        number = stored_step(folder, name)
    except DamageError:
        return replace(step, standing=Standing.UNREADABLE)
    reached = _reached(newest) if newest else None
    is_ahead = newest is None or (number is not None and reached is not None and number > reached)
    return replace(step, number=number, standing=Standing.AHEAD if is_ahead else Standing.NOT_AHEAD)


def _reached(step: Step) -> int | None:
    """How far training had come. None if that is unknown, or if one file could not take the step's place."""
    if step.is_folder or len(step.names) > 1:
        return None
    if naming.counts_steps(step.names[0]):
        return step.number
    with suppress(DamageError):
        return stored_step(step.folder, step.names[0])
    return None
