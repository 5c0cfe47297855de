"""One of the checkpoints that are compared: its audit, and the tensors that are taken from it."""

import threading
from math import prod

from rankproof.checkpoints import limits
from rankproof.checkpoints.auditing import Audit
from rankproof.checkpoints.description import Checkpoint, Record, Tensor
from rankproof.checkpoints.diff.stored import StoredView, TensorSource
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.storage.location import Location
from rankproof.checkpoints.verdict import within
from rankproof.errors import UsageError
from rankproof.model.audit import ShardFinding
from rankproof.model.diff import DiffSide
from rankproof.progress import Progress

_BAD_COVER = ("gap", "overlap", "overrun", "duplicate")


class Side:
    """A checkpoint, with its tensors by the names under which they are compared."""

    def __init__(self, location: Location, progress: Progress) -> None:
        self.audit = Audit.at(location, progress)
        self.tensors: dict[str, Tensor] = {}
        self.unreadable: set[str] = set()
        """The names of the tensors whose values are not defined, since a shard is lost or two claim one place."""
        self.stop = threading.Event()
        self._homes: dict[Tensor, Checkpoint] = {}

    def all_tensors(self) -> dict[str, Tensor]:
        """Its tensors by their own names. Those of a further set or a subfolder have that before them."""
        tree = self.audit.checkpoint.tree()
        return {prefix + tensor.name: tensor for prefix, part in tree for tensor in part.tensors}

    def select(self, names: dict[str, str]) -> None:
        """Take the tensors that `names` has, under what it gives for each."""
        for _, part in self.audit.checkpoint.tree():
            # Unsupported tensors are counted, and the others can still be compared.
            is_ambiguous = part.unmergeable and not part.unsupported
            has_repeats = len({tensor.name for tensor in part.tensors}) < len(part.tensors) and not part.findings
            if is_ambiguous or has_repeats:
                raise UsageError(f"cannot compare {self.audit.path}: {part.unmergeable or 'it has a name twice'}")
            self._homes |= dict.fromkeys(part.tensors, part)
        by_name = self.all_tensors()
        self.tensors = {name: by_name[own] for own, name in names.items()}
        if len(self.tensors) < len(names):
            raise UsageError(f"--select gives two tensors of {self.audit.path} one name: end the prefix with its dot")

    def check_data(self) -> None:
        """Finish the audit. A tensor that fails its CRC can still be read, and the comparison shows what it holds."""
        lost: set[Record | None] = {None, *self.audit.check_data().unreadable}
        miscovered = {found.tensor for found in self.damage if found.kind in _BAD_COVER}
        for name, tensor in self.tensors.items():
            home = self._homes[tensor]
            is_lost = tensor.has_holes or any(shard.count and shard.record in lost for shard in tensor.shards)
            if home.findings and (home is not self.audit.checkpoint or is_lost or tensor.name in miscovered):
                self.unreadable.add(name)

    def other_tensor_files(self) -> list[str]:
        """The folder's files and subfolders that hold tensors, and are no part of the model that is compared."""
        checkpoint = self.audit.checkpoint
        read = {name.partition("/")[0] for name in (*checkpoint.members, *checkpoint.parts)}
        names = checkpoint.folder.names()[: limits.OTHER_FILES] if self.audit.is_folder else []
        others = [name for name in names if name not in read and not name.startswith(".")]
        return [name for name in others if catalog.holds_tensors(checkpoint.folder, name)]

    @property
    def damage(self) -> list[ShardFinding]:
        tree = self.audit.checkpoint.tree()
        return list(dict.fromkeys(within(prefix, found) for prefix, part in tree for found in part.findings))

    @property
    def unsupported(self) -> int:
        return sum(part.unsupported for _, part in self.audit.checkpoint.tree())

    def open(self, name: str) -> StoredView:
        tensor = self.tensors[name]
        return StoredView(TensorSource(self._homes[tensor].folder, self.stop), tensor)

    def size(self, name: str) -> int:
        return prod(self.tensors[name].extent) * self.tensors[name].dtype.size

    def describe(self) -> DiffSide:
        return DiffSide(
            path=str(self.audit.path),
            format=self.audit.checkpoint.format_name,
            tensors=len(self.tensors),
            bytes=sum(map(self.size, self.tensors)),
        )
