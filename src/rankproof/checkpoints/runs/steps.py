"""Finds the steps in a run's folder: subfolders or files whose names count steps."""

import re
from collections import defaultdict
from dataclasses import dataclass

from rankproof.checkpoints import naming
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import catalog
from rankproof.errors import UsageError
from rankproof.text import natural_order, some

_BARE_NUMBER = re.compile(r"(?<![0-9.])([0-9]{1,18})(\.[a-z][a-z.]*)?$", re.IGNORECASE)
"""A number at the end of a name, or before its ending, as in `model_500.pt`."""
_OWN_WORD = re.compile(r"(^|[._=-])[0-9]+(\.[a-z][a-z.]*)?$", re.IGNORECASE)
"""A last number that stands apart, unlike those of `resnet50.pt` and `model_fp16`."""
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)
"""A copy of the best step so far is none of the series."""
_SPARSE = 2
"""Bare numbers count steps only if they lie this far apart on average. Ranks, models and encoders count by ones."""


@dataclass(frozen=True)
class Step:
    """A subfolder, or the files of one number, such as a model's and its optimizer's. The first is to resume from."""

    folder: Folder
    names: tuple[str, ...]
    number: int | None
    is_folder: bool

    @property
    def kind(self) -> str:
        """What it has in common with its siblings."""
        return naming.template(self.names[0])

    @property
    def order(self) -> tuple[list[int], list[str]]:
        """The epoch comes before the step, since some trainers count the steps of each epoch anew."""
        finest_first = naming.step_numbers(self.names[0]) or [-1 if self.number is None else self.number]
        return list(reversed(finest_first[:2])), natural_order(self.names[0])


def find_steps(folder: Folder, *, is_run: bool = False) -> list[Step]:
    """A folder's steps, the oldest first. `is_run` says that the user takes it for a run, so that any number counts."""
    names = [name for name in folder.names() if not name.startswith(".") and not _is_alias(folder, name)]
    names = [name for name in names if not _BEST.search(name)] or names
    numbers = {name: number for name in names if (number := naming.step_number(name)) is not None}
    steps = _as_steps(folder, numbers) or _as_steps(folder, _bare_numbers(folder, names, is_run))
    # A step may name its own files and subfolders after itself, or after its ranks.
    own, found = naming.step_number(folder.store.resolve().name), [step.number for step in steps]
    counts_ranks = not is_run and all(step.names == (str(place),) for place, step in enumerate(steps))
    return [] if own is not None and ({*found} == {own} or counts_ranks) else steps


def find_steps_of_run(folder: Folder) -> list[Step]:
    """The steps of a folder that the user takes for a run: its own, those further down, or whatever has a number."""
    if steps := find_steps(folder):
        return steps
    below = _find_run_below(folder)
    return find_steps(below) if below else find_steps(folder, is_run=True)


def _find_run_below(folder: Folder) -> Folder | None:
    """The one run further down, as in Lightning's `version_0/checkpoints`, if the folder is no checkpoint itself."""
    if catalog.holds_checkpoint(folder) or naming.step_number(folder.store.resolve().name) is not None:
        return None
    runs = [inner for inner in catalog.folders_below(folder) if find_steps(inner)]
    if len(runs) > 1:
        places = some([str(run.location) for run in runs])
        raise UsageError(f"{folder.location} holds several runs: give one of {places}")
    return runs[0] if runs else None


def _is_alias(folder: Folder, name: str) -> bool:
    """Whether an entry is a link to another entry, as `best` and `latest` are."""
    return (
        folder.store.link_target(name) is not None and folder.store.at(name).resolve().parent == folder.store.resolve()
    )


def _bare_numbers(folder: Folder, names: list[str], is_run: bool) -> dict[str, int]:
    stems = {name: naming.without_rank(name) for name in names if not naming.has_count(name)}
    stems = {name: stem for name, stem in stems.items() if is_run or _OWN_WORD.search(stem)}
    numbers = {name: int(found[1]) for name, stem in stems.items() if (found := _BARE_NUMBER.search(stem))}
    series: dict[str, set[int]] = defaultdict(set)
    for name, number in numbers.items():
        series[naming.template(name)].add(number)
    # accelerate numbers a second model and optimizer after a first that has no number.
    is_declared = is_run and not any(name not in numbers and catalog.holds_tensors(folder, name) for name in names)
    counting = [
        own for own in series.values() if is_declared or (len(own) > 1 and max(own) - min(own) >= _SPARSE * len(own))
    ]
    return numbers if counting else {}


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
            files[number, _save_key(name)].append(name)
    for (number, _), group in files.items():
        group.sort(key=lambda name: (naming.is_only_state(name), "model" not in name.lower(), len(name)))
        steps.append(Step(folder, tuple(group), number, is_folder=False))
    return sorted(steps, key=lambda step: step.order)


def _save_key(name: str) -> tuple[bool, tuple[str, ...]]:
    """What tells two saves of one step apart: a temporary mark, or numbers after the first, as in a rerun's `-v1`."""
    return naming.is_temporary(name), tuple(re.findall("[0-9]+", naming.without_rank(name))[1:])
