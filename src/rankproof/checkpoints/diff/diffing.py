"""The steps of a comparison: audit both sides, compare the tensors of one name, then look for the rest by value."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace

from rankproof.checkpoints.diff.explain.explanation import DiffExplanation, SideName
from rankproof.checkpoints.diff.explain.names import NameMatch, TensorIndex, find_changes, sorted_shape
from rankproof.checkpoints.diff.explain.tensors import TensorDifference, compare_tensors
from rankproof.checkpoints.diff.sides import Side
from rankproof.checkpoints.diff.stored import StoredView
from rankproof.checkpoints.selection import Selection
from rankproof.checkpoints.stream.threads import count_threads, run_threads
from rankproof.errors import UsageError
from rankproof.progress import Progress
from rankproof.text import natural_order, some
from rankproof.units import KIB, rough_size

_MOST_THREADS = 4
"""Each holds a few tiles, so this bounds the memory."""
_SMALL_TENSOR = 256 * KIB


class Comparison:
    """The comparison of two checkpoints. `earlier` is a third, which a stale part would be from."""

    def __init__(self, a: Side, b: Side, earlier: Side | None, selection: Selection, progress: Progress) -> None:
        self.a, self.b, self._earlier, self.selection, self._progress = a, b, earlier, selection, progress
        self.sides = [side for side in (a, b, earlier) if side is not None]
        self.equal: list[str] = []
        self.differences: dict[str, TensorDifference] = {}
        """By the name in A, or in B for a tensor that only B has."""
        self._bytes_done = 0

    def run(self) -> None:
        with ExitStack() as stack:
            for side in self.sides:
                stack.enter_context(side.audit.watching_for_changes())
                side.audit.check_model_structure()
            if not any(side.audit.result().beyond_limit for side in self.sides):
                self._read_sides()
                common = [name for name in self._readable(self.a, self.b) if name in self.b.tensors]
                self._compare_all(common)
                self._find_misplaced()
                self._find_renamed()

    def _read_sides(self) -> None:
        names = [side.all_tensors().keys() for side in self.sides]
        if not self.a.damage and not self.b.damage:
            self.selection.check_used(names[0] | names[1], "A or B")
        taken = [*self.selection.apply_to_pair(names[0], names[1]), *map(self.selection.apply, names[2:])]
        for side, own in zip(self.sides, taken, strict=True):
            side.select(own)
        for side in self.sides:
            side.check_data()
        if self._earlier is not None and self._earlier.damage:
            raise UsageError(f"--earlier {self._earlier.audit.path} is damaged: {self._earlier.damage[0].summary}")

    @staticmethod
    def _readable(side: Side, other: Side) -> list[str]:
        """A side's names, less those that cannot be read on either side."""
        return sorted(side.tensors.keys() - side.unreadable - other.unreadable, key=natural_order)

    def _compare_all(self, names: Collection[str]) -> None:
        total = sum(map(self.a.size, names))
        is_remote = any(side.audit.checkpoint.folder.store.is_remote for side in self.sides)
        threads = count_threads(_MOST_THREADS, is_remote=is_remote, is_small_work=total <= _SMALL_TENSOR * len(names))
        queue = iter(sorted(names, key=self.a.size, reverse=True))

        def show_progress() -> None:
            self._progress.update(f"comparing {rough_size(total)}", self._bytes_done, total)

        run_threads(threads, lambda: self._compare_queued(queue), show_progress, self._stop)

    def _stop(self) -> None:
        for side in self.sides:
            side.stop.set()

    def _compare_queued(self, queue: Iterator[str]) -> None:
        for name in queue:
            with self.a.open(name) as a, self.b.open(name) as b, ExitStack() as stack:
                difference = compare_tensors(a, b, self._open_earlier(name, stack))
            if difference is None:
                self.equal.append(name)
            else:
                self.differences[name] = difference
            self._bytes_done += self.a.size(name)

    def _open_earlier(self, name: str, stack: ExitStack) -> StoredView | None:
        if self._earlier is None or name not in self._earlier.tensors:
            return None
        return stack.enter_context(self._earlier.open(name))

    def _search(
        self, index: TensorIndex, side: Side, names: list[str], *, as_it_is: bool
    ) -> Iterator[tuple[str, NameMatch]]:
        """Those of a side's tensors that equal one in the index."""
        for done, name in enumerate(names):
            self._progress.update("looking for equal tensors under other names", done, len(names))
            with side.open(name) as view:
                match = index.find(name, view, as_it_is=as_it_is)
            if match is not None:
                yield name, match

    @staticmethod
    def _index(side: Side, names: Collection[str], seeker: Side, sought: Collection[str]) -> TensorIndex:
        """An index of those of a side's tensors whose shape could be that of a sought one."""
        wanted = {sorted_shape(seeker.tensors[name].shape) for name in sought}
        return TensorIndex(side.open, [name for name in names if sorted_shape(side.tensors[name].shape) in wanted])

    def _find_misplaced(self) -> None:
        """Find the names under which B holds another of A's tensors."""
        sought = [name for name, found in self.differences.items() if found.may_be_another_tensor]
        sought.sort(key=natural_order)
        index = self._index(self.a, self._readable(self.a, self.b), self.b, sought)
        matches = self._search(index, self.b, sought, as_it_is=True)
        origins = {name: match for name, match in matches if match.is_varied}
        # Values do not tell which tensor a constant one is, but they do if its partner has taken its place.
        for name, match in list(origins.items()):
            if match.name in self.differences:
                with self.b.open(match.name) as held, self.a.open(name) as own:
                    if (changes := find_changes(held, own, as_it_is=True)) is not None:
                        origins[match.name] = NameMatch(name, changes, is_varied=True)
        for name, match in origins.items():
            summary = f"B holds under this name what A calls {match.name}{_and(match.changes)}"
            if ring := _ring_through(name, origins):
                how = "the two are exchanged" if len(ring) == 2 else f"these have changed places: {some(ring)}"
                explanation = DiffExplanation("exchanged", f"{summary}; {how}", other=match.name)
            else:
                explanation = DiffExplanation("misplaced", summary, other=match.name)
            self.differences[name] = replace(self.differences[name], explanation=explanation)

    def _find_renamed(self) -> None:
        """Pair the tensors that only one side has, and report the rest."""
        only_a = [name for name in self._readable(self.a, self.b) if name not in self.b.tensors]
        only_b = dict.fromkeys(name for name in self._readable(self.b, self.a) if name not in self.a.tensors)
        index = self._index(self.b, only_b, self.a, only_a)
        for name, match in self._search(index, self.a, only_a, as_it_is=False):
            index.take(match.name)
            del only_b[match.name]
            doubt = () if match.is_varied else ("it has so few distinct values that it may equal the other by chance",)
            summary = f"B calls it {match.name}, with the same values{_and(match.changes)}"
            self.differences[name] = TensorDifference(DiffExplanation("renamed", summary, doubt, other=match.name))
        self._report_lone("a", [name for name in only_a if name not in self.differences])
        self._report_lone("b", list(only_b))

    def _report_lone(self, label: SideName, names: list[str]) -> None:
        side, other = (self.a, self.b) if label == "a" else (self.b, self.a)
        shared = [name for name in self._readable(side, other) if name in other.tensors] if names else []
        twins = dict(self._search(self._index(side, shared, side, names), side, names, as_it_is=True))
        for name in names:
            details = ["it may have been lost to the other side's damage"] if other.damage else []
            if (twin := twins.get(name)) and twin.is_varied and not twin.changes:
                details.append(
                    f"it equals {twin.name} there, which both sides have: many saves keep a tied weight once"
                )
            summary = f"only {label.upper()} has it"
            explanation = DiffExplanation("only-in-a" if label == "a" else "only-in-b", summary, tuple(details), label)
            self.differences[name] = TensorDifference(explanation)


def _and(changes: tuple[str, ...]) -> str:
    return f", {' and '.join(changes)}" if changes else ""


def _ring_through(start: str, origins: dict[str, NameMatch]) -> list[str]:
    """The names that each hold the next one's values, if that leads back to `start`."""
    ring, name = {start: None}, origins[start].name
    while name in origins and name not in ring:
        ring[name], name = None, origins[name].name
    return list(ring) if name == start else []
