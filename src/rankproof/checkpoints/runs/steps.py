"""Finds the steps in a run's folder: subfolders or files whose names count steps."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rankproof.checkpoints import naming
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.formats.torch_save import stored_step
from rankproof.errors import UsageError
from rankproof.text import natural_order, some

_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_WHOLE = re.compile(r"[0-9]{1,18}")
"""A number with a fraction is a score."""
_ENDING = re.compile(r"(\.[a-z][a-z.]*)?", re.IGNORECASE)
_LAST = re.compile(rf"(.*[._-])?(last|latest)(-v[0-9]+)?{_ENDING.pattern}", re.IGNORECASE)
"""A save that each later one replaces, such as Lightning's `last.ckpt`."""
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)
"""A copy of the best step so far is none of the series."""
_PLAIN_STEP = re.compile(r"(global_?)?(checkpoint|ckpt|step|iter)?[_=-]?#", re.IGNORECASE)
_SPARSE = 2
"""Bare numbers count steps only if they lie this far apart on average. Ranks, models and encoders count by ones."""


@dataclass(frozen=True)
class Step:
    """A subfolder, or the files of one number, such as a model's and its optimizer's. The first is to resume from."""

    folder: Folder
    names: tuple[str, ...]
    number: int | None
    is_folder: bool
    is_last: bool = False
    """It is named `last` or `latest`, and its number is the step that it has stored, if any."""
    is_ahead: bool = False
    """It is named so, and is known to be newer than every step with a number in its name."""

    @property
    def kind(self) -> str:
        """What it has in common with its siblings."""
        return naming.template(self.names[0])

    @property
    def order(self) -> tuple[bool, list[int], list[str]]:
        """The epoch comes before the step, since some trainers count the steps of each epoch anew."""
        finest_first = naming.step_numbers(self.names[0]) or [-1 if self.number is None else self.number]
        return self.is_ahead, list(reversed(finest_first[:2])), natural_order(self.names[0])


def find_steps(folder: Folder, *, is_run: bool = False) -> list[Step]:
    """A folder's steps, the oldest first. `is_run` says that the user takes it for a run, so that any number counts."""
    names = [name for name in folder.names() if not name.startswith(".") and not _is_alias(folder, name)]
    names = [name for name in names if not _BEST.search(name)] or names
    last = [name for name in names if _LAST.fullmatch(name) and naming.step_number(name) is None]
    names = [name for name in names if name not in last]
    numbers = {name: number for name in names if (number := naming.step_number(name)) is not None}
    steps = _as_steps(folder, numbers) or _as_steps(folder, _bare_numbers(folder, names, is_run))
    # A step may name its own files and subfolders after itself, or after its ranks.
    own, found = naming.step_number(folder.store.resolve().name), [step.number for step in steps]
    counts_ranks = not is_run and all(step.names == (str(place),) for place, step in enumerate(steps))
    if own is not None and ({*found} == {own} or counts_ranks):
        return []
    if last and (steps or (is_run and not any(catalog.holds_tensors(folder, name) for name in names))):
        steps += _last_saves(folder, last, main_series(steps))
    return sorted(steps, key=lambda step: step.order)


def main_series(steps: Sequence[Step]) -> list[Step]:
    """The steps to resume from: those with plain names, or else the most numerous kind; and a newer `last` one."""
    kinds = Counter(step.kind for step in steps if not step.is_last)
    main = max(kinds, key=lambda kind: (bool(_PLAIN_STEP.fullmatch(kind)), kinds[kind], -len(kind)), default=None)
    return [step for step in steps if step.kind == main or step.is_ahead]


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
    """The numbers that may count steps though no word says so."""
    stems: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if not naming.has_count(name):
            stems[naming.template(name)][name] = naming.without_rank(name)
    may_count: Callable[[re.Match[str]], bool] = _is_last_word
    if is_run:  # Inside a step, a number in the middle of a name is a stage's or a layer's.
        may_count = bool if naming.step_number(folder.store.resolve().name) is None else _is_at_end
    numbers: dict[str, int] = {}
    series: list[set[int]] = []
    for alike in stems.values():
        own = {name: int(found[0]) for name, found in _find_counters(alike).items() if may_count(found)}
        numbers |= own
        series += [set(own.values())] if own else []
    # accelerate numbers a second model and optimizer after a first that has no number.
    is_declared = is_run and not any(name not in numbers and catalog.holds_tensors(folder, name) for name in names)
    counting = [own for own in series if is_declared or (len(own) > 1 and max(own) - min(own) >= _SPARSE * len(own))]
    return numbers if counting else {}


def _find_counters(stems: dict[str, str]) -> dict[str, re.Match[str]]:
    """In names that are alike, the first whole number that varies, as a date's month may. Else one at the end."""
    columns = zip(*(_NUMBER.finditer(stem) for stem in stems.values()), strict=False)
    whole = [column for column in columns if all(_WHOLE.fullmatch(found[0]) for found in column)]
    varying = [column for column in whole if len({found[0] for found in column}) > 1]
    at_end = [column for column in whole if _is_at_end(column[0])]
    return next((dict(zip(stems, column, strict=True)) for column in (*varying, *at_end)), {})


def _is_at_end(number: re.Match[str]) -> bool:
    return bool(_ENDING.fullmatch(number.string, number.end()))


def _is_last_word(number: re.Match[str]) -> bool:
    """Whether it ends a name and stands apart, as in `model_500.pt`, and not in `resnet50.pt` or `model_fp16`."""
    return _is_at_end(number) and not number.string[: number.start()][-1:].isalpha()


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
        steps.append(Step(folder, _model_first(group), number, is_folder=False))
    return sorted(steps, key=lambda step: step.order)


def _model_first(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (naming.is_only_state(name), "model" not in name.lower(), len(name))))


def _save_key(name: str, step: int | None) -> tuple[bool, tuple[str, ...]]:
    """What tells two saves of one step apart: a temporary mark, or further numbers, as in a rerun's `-v1`."""
    numbers = _WHOLE.findall(naming.without_rank(name))
    return naming.is_temporary(name), tuple(number for number in numbers if int(number) != step)


def _last_saves(folder: Folder, names: list[str], numbered: Sequence[Step]) -> list[Step]:
    """The saves that are named `last` or `latest`. A rerun may have left one behind, so its stored step decides."""
    saves: dict[object, list[str]] = defaultdict(list)
    for name in filter(partial(catalog.holds_tensors, folder), names):
        saves[name if folder.is_folder(name) else _save_key(name, None)].append(name)
    steps = []
    for group in map(_model_first, saves.values()):
        number = stored_step(folder, group[0])
        is_ahead = not numbered or (number is not None and number > _reached(numbered[-1]))
        steps.append(Step(folder, group, number, folder.is_folder(group[0]), is_last=True, is_ahead=is_ahead))
    return steps


def _reached(step: Step) -> int:
    """How far training had come. A name may count only epochs."""
    return stored_step(step.folder, step.names[0]) or step.number or 0
