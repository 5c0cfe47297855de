"""Finds a step that is unfinished by what it lacks of the steps around it.

A save that dies leaves less than the one before it. People thin out old steps too, by deleting their optimizers, so a
step is held against earlier ones, and against later ones only if it is the first.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from rankproof.checkpoints import naming
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.formats import huggingface
from rankproof.checkpoints.results import finding
from rankproof.model.audit import ShardFinding
from rankproof.text import natural_order, some

_ADDED_LATER = re.compile(
    r"(?<![a-z])(eval(uation)?|result|metric|score|prediction|sample|generation(?!_config)|readme|note)s?(?![a-z])",
    re.IGNORECASE,
)
"""Files that an evaluation or a person puts beside some steps."""
_MARKER = re.compile(r"[._]?(success|complete|completed|done|finished|commit_success)(\.txt)?", re.IGNORECASE)
_RESHARDED = 0.9
"""Fewer files that hold this share of the bytes are a save from fewer ranks, and not one that has lost some."""


@dataclass
class FileGroup:
    """The files of a step whose names differ only in numbers."""

    names: list[str] = field(default_factory=list)
    size: int = 0
    is_checked: bool = False

    @property
    def is_needed(self) -> bool:
        return self.is_progress or naming.is_loaded(self.names[0].rpartition("/")[2])

    @property
    def is_progress(self) -> bool:
        """Whether only the trainer's own save writes it. Anybody may add a config or a tokenizer to a step."""
        base = self.names[0].rpartition("/")[2]
        return naming.is_state(base) or base.endswith("state.json") or bool(_MARKER.fullmatch(base))


@dataclass
class Inventory:
    """What a step holds, by names from which the step's own number is gone."""

    label: str
    number: int | None
    files: dict[str, FileGroup] = field(default_factory=lambda: defaultdict(FileGroup))
    tensors: dict[str, str] = field(default_factory=dict)
    """Each with its full name."""
    inferred_sizes: dict[str, int] = field(default_factory=dict)
    """The elements of each tensor that lost ranks would only make shorter."""
    is_whole: bool = True
    """False if damage may have hidden some of the tensors."""

    def add(self, top: Checkpoint, file: str) -> None:
        """Take in a checkpoint whose structure has been read: the step's folder, or one `file` of the step."""
        for prefix, part in top.tree():
            self.is_whole &= not part.findings and not part.beyond_limit
            self._add_files(part, prefix, markers=[] if file else list(filter(_MARKER.fullmatch, part.folder.names())))
            if not _ADDED_LATER.search(prefix + file):
                self._add_tensors(part, f"{file}/" if file else prefix)

    def _add_files(self, part: Checkpoint, prefix: str, markers: list[str]) -> None:
        # A format knows its own subfolders, and weights may be cut into any number of files.
        members = [name for name in part.members if "/" not in name]
        for name in sorted({*members, *part.companions, *part.unread, *markers}, key=natural_order):
            is_main_weights = naming.is_other_copy(huggingface.set_name(name)) and not naming.has_rank(name)
            if not is_main_weights and not _ADDED_LATER.search(prefix + name):
                group, status = self.files[naming.template(prefix + name)], part.folder.status(name)
                group.names.append(prefix + name)
                group.size += status.size if status else 0
                group.is_checked |= name not in part.unread

    def _add_tensors(self, part: Checkpoint, prefix: str) -> None:
        for tensor in part.tensors:
            home, _, name = (prefix + tensor.name).rpartition("/")
            # Counters, scores and each rank's own state come and go.
            if prod(tensor.shape) > 1 and not naming.has_rank(name):
                key = f"{naming.template(home)}/{name}" if home else name
                self.tensors[key] = prefix + tensor.name
                if part.format is not None and part.format.infers_shapes:
                    self.inferred_sizes[key] = prod(tensor.shape)

    def renumber(self, group: FileGroup, sibling: "Inventory") -> list[str]:
        """What a sibling's files would be called in this step. A low step's number may be in a name by chance."""
        places = [sibling._find_number(name) for name in group.names]
        counts_steps = any(all(map(self._find_number, own.names)) for own in self.files.values())
        if not counts_steps or not all(places):
            return group.names
        return [
            f"{found.string[: found.start()]}{self.number:0{len(found[0])}}{found.string[found.end() :]}"
            for found in filter(None, places)
        ]

    def _find_number(self, name: str) -> re.Match[str] | None:
        """Where a name has the step's number, other than as a rank."""
        pattern = rf"(?<![0-9])0*{self.number}(?![0-9])"
        is_there = self.number is not None and re.search(pattern, naming.without_rank(name))
        return re.search(pattern, name) if is_there else None


@dataclass(frozen=True)
class Siblings:
    """The nearest steps on each side of one, each the nearest first."""

    earlier: Sequence[Inventory]
    later: Sequence[Inventory]

    @property
    def reference(self) -> Sequence[Inventory]:
        """Those that the step is held against."""
        return self.earlier or self.later

    def is_usual(self, holders: int) -> bool:
        """Whether a thing that so many of the reference have is to be expected."""
        return 2 * holders > len(self.earlier) if self.earlier else holders == len(self.later)

    def undamaged(self) -> "Siblings":
        return Siblings(*([step for step in side if step.is_whole] for side in (self.earlier, self.later)))


def find_shortfall(step: Inventory, siblings: Siblings) -> ShardFinding | None:
    """The first thing that a step lacks: files, some ranks' files, tensors, or a part of them."""
    found = _lost_files(step, siblings) or _lost_ranks(step, siblings)
    if found is None and step.is_whole:
        found = _lost_tensors(step, siblings.undamaged()) or _short_tensors(step, siblings.undamaged())
    return found


def _lacks(names: list[str], sibling: Inventory) -> ShardFinding:
    return finding("unfinished", f"the step lacks {some(names)}, which {sibling.label} has", file=names[0])


def _lost_files(step: Inventory, siblings: Siblings) -> ShardFinding | None:
    """Find the kinds of file that a step should have, and has none of."""
    lost: dict[str, Inventory] = {}
    for kind in dict.fromkeys(kind for other in siblings.reference for kind in other.files if kind not in step.files):
        holders = [other for other in siblings.reference if kind in other.files]
        group = holders[0].files[kind]
        # A file of no known use that one step has may be a stray.
        is_repeated = sum(kind in other.files for other in (*siblings.earlier, *siblings.later)) > 1
        is_usual = (group.is_checked or group.is_needed or is_repeated) and siblings.is_usual(len(holders))
        if is_usual or (group.is_progress and siblings.earlier):
            lost |= dict.fromkeys(step.renumber(group, holders[0]), holders[0])
    return _lacks(list(lost), next(iter(lost.values()))) if lost else None


def _lost_ranks(step: Inventory, siblings: Siblings) -> ShardFinding | None:
    """Find a series that has fewer files than in the nearest step. If the next has as few, the job has shrunk."""
    if not siblings.reference:
        return None
    nearest, following = siblings.reference[0], siblings.later[:1] if siblings.earlier else []
    for kind, group in step.files.items():
        usual = nearest.files.get(kind, group)
        is_short = len(group.names) < len(usual.names) and group.size < _RESHARDED * usual.size
        has_shrunk = any(len(other.files.get(kind, usual).names) == len(group.names) for other in following)
        if is_short and group.is_checked and not has_shrunk:
            return _lacks([name for name in step.renumber(usual, nearest) if name not in group.names], nearest)
    return None


def _lost_tensors(step: Inventory, siblings: Siblings) -> ShardFinding | None:
    holders = Counter(name for other in siblings.reference for name in other.tensors.keys() - step.tensors.keys())
    if not (lost := sorted((name for name in holders if siblings.is_usual(holders[name])), key=natural_order)):
        return None
    sibling = next(other for other in siblings.reference if lost[0] in other.tensors)
    names = [sibling.tensors[key] for key in lost if key in sibling.tensors]
    summary = f"the step lacks {len(names):,} of the tensors that {sibling.label} has: {some(names, 3)}"
    return finding("unfinished", summary, tensor=names[0])


def _short_tensors(step: Inventory, siblings: Siblings) -> ShardFinding | None:
    for nearest in siblings.reference[:1]:
        usual = nearest.inferred_sizes
        if short := [step.tensors[key] for key, size in step.inferred_sizes.items() if size < usual.get(key, 0)]:
            summary = f"{some(short, 3)}: shorter than in {nearest.label}, as when the last ranks' files are lost"
            return finding("unfinished", summary, tensor=short[0])
    return None
