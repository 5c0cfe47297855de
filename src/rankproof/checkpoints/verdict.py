"""The report on one audited checkpoint, its subfolders included."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from rankproof.checkpoints import limits
from rankproof.checkpoints.description import Checkpoint, Shard, Tensor
from rankproof.checkpoints.storage.location import Location
from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.model.report import Counts, Finding, Verdict
from rankproof.text import natural_order, some
from rankproof.units import plural, rough_size

_WHOLE_FILE = ("missing", "truncated", "lfs-pointer", "misplaced", "zeroed", "stale", "changed", "extra-bytes")
"""Kinds of finding that cost every tensor in the file."""
_UNREAD_SHOWN = 12


@dataclass
class AuditResult:
    """What an audit has come to. With `is_strict`, warnings fail."""

    path: Location
    checkpoint: Checkpoint
    changed_files: list[str]
    has_seal: bool
    is_strict: bool = False

    @property
    def verdict(self) -> Verdict:
        parts = [part for _, part in self.checkpoint.tree()]
        if any(part.findings or (self.is_strict and part.warnings) for part in parts):
            return "fail"
        if self.changed_files or self.beyond_limit:
            return "inconclusive"
        return "pass" if any(prod(tensor.extent) for tensor in self._tensors()) else "inconclusive"

    @property
    def beyond_limit(self) -> str:
        return next((prefix + part.beyond_limit for prefix, part in self.checkpoint.tree() if part.beyond_limit), "")

    def _tensors(self) -> list[Tensor]:
        return [tensor for _, part in self.checkpoint.tree() for tensor in (*part.tensors, *part.beside)]

    def report(self, command: str, outcome: str = "", written: Location | None = None) -> AuditReport:
        """`outcome` ends the summary, and says what the command did beyond the audit."""
        tensors, tree = self._tensors(), list(self.checkpoint.tree())
        findings, warnings, counts = self._gather()
        shards = sum(len(tensor.shards) for tensor in tensors)
        size = sum(prod(tensor.extent) * tensor.dtype.size for tensor in tensors)
        sealed = self.has_seal or (command == "seal" and written is not None)
        unread = [prefix + name for prefix, part in tree for name in part.unread | part.unsealed]
        unread.sort(key=natural_order)
        files = len(self.checkpoint.files()) - sum(len(part.unread) for _, part in tree)
        notes = [f"in {prefix[:-1]}, {note}" if prefix else note for prefix, part in tree for note in part.notes]
        if unread:
            notes.append(f"not read: {some(unread, _UNREAD_SHOWN)}")
        if unlisted := sorted(prefix + name for prefix, part in tree for name in part.unlisted):
            notes.append(f"not read, and too many to list: further files in {some(unlisted)}")
        if sealed and (unsealed := sorted(prefix + name for prefix, part in tree for name in part.unsealed)):
            notes.append(f"not sealed, as logs, links to folders and a run's steps never are: {some(unsealed)}")
        if self.verdict == "pass":
            summary = f"{plural(len(tensors), 'tensor')} ({rough_size(size)}) in {plural(shards, 'shard')}, "
            summary += "each covered exactly once" + (", and unchanged since the seal" if self.has_seal else "")
            blind_spots = dict.fromkeys(spot for _, part in tree for spot in part.blind_spots)
            if blind_spots and not sealed:
                notes.append(f"without a seal, this format cannot show: {'; '.join(blind_spots)}")
        elif self.verdict == "fail":
            summary = count_findings(findings)
            notes += self._limits_of_failure(findings)
        else:
            summary, doubt = self._word_doubt(len(tensors))
            notes += doubt
        return AuditReport(
            command=command,
            verdict=self.verdict,
            title=f"{self.path}: {self._kind()}, {plural(files, 'file')}",
            summary=summary + (f"; {outcome}" if outcome else ""),
            counts=counts,
            findings=tuple(findings[: limits.FINDINGS]),
            warnings=tuple(warnings[: limits.FINDINGS]),
            notes=tuple(dict.fromkeys(notes)),
            path=str(self.path),
            format=self.checkpoint.format_name,
            tensors=len(tensors),
            shards=shards,
            files=files,
            bytes=size,
            sealed=sealed,
            written=None if written is None else str(written),
            unread=tuple(unread),
        )

    def _kind(self) -> str:
        own, parts = self.checkpoint.format_name, list(self.checkpoint.parts)
        kind = own or ("sealed folder" if self.has_seal and not parts else "folder")
        return f"{kind} with {some(parts)}" if parts else kind

    def _gather(self) -> tuple[list[ShardFinding], list[ShardFinding], Counts]:
        findings, warnings, counts = [], [], Counts()
        for prefix, part in self.checkpoint.tree():
            own, failed = _attribute(part, [*part.findings, *(part.warnings if self.is_strict else ())])
            findings += [within(prefix, found) for found in own]
            warnings += [] if self.is_strict else [within(prefix, found) for found in dict.fromkeys(part.warnings)]
            passed = sum(tensor.name not in failed for tensor in (*part.tensors, *part.beside))
            counts += Counts(passed, len(failed), part.unsupported)
        return findings, warnings, counts

    def _limits_of_failure(self, findings: list[ShardFinding]) -> list[str]:
        notes = []
        if self.is_strict and any(part.warnings for _, part in self.checkpoint.tree()):
            notes.append("--strict counts warnings as findings")
        if len(findings) > limits.FINDINGS:
            notes.append(f"only the first {limits.FINDINGS:,} findings are listed")
        if self.beyond_limit:
            notes.append(f"there may be more: the audit stopped because {self.beyond_limit}")
        return notes

    def _word_doubt(self, tensors: int) -> tuple[str, list[str]]:
        """The summary and notes of an audit that is inconclusive."""
        if self.changed_files:
            note = "this is no sign of damage: wait until the save or copy has ended, and run the command again"
            return f"{some(self.changed_files)} changed while the checkpoint was being read", [note]
        if self.beyond_limit:
            note = "this is no sign of damage: rankproof stopped at a limit, and has not checked the tensors"
            return self.beyond_limit, [note]
        if tensors:
            return f"the files are whole, but their {plural(tensors, 'tensor')} hold no values", []
        return "the files are whole, but no tensor could be traced through them", []


def count_findings(findings: Sequence[Finding]) -> str:
    return f"{plural(len(findings), 'finding')} ({', '.join(dict.fromkeys(found.kind for found in findings))})"


def within(prefix: str, found: ShardFinding) -> ShardFinding:
    """A finding about a subfolder's checkpoint, as seen from above. `prefix` is empty or ends in a slash."""
    if not prefix:
        return found
    file = prefix + found.file if found.file else prefix[:-1]
    title = f"{found.tensor}{found.range}  {file}".strip()
    return replace(found, file=file, title=title, summary=f"in {prefix[:-1]}, {found.summary}")


def _attribute(checkpoint: Checkpoint, findings: list[ShardFinding]) -> tuple[list[ShardFinding], set[str]]:
    """The distinct findings, and the names of all that they touch.

    A finding about a whole file is completed with the tensors that lay in that file.
    """
    if not findings:
        return [], set()
    distinct, failed = [], set()
    shards_by_file: dict[str, dict[str, Shard]] = defaultdict(dict)
    for tensor in (*checkpoint.tensors, *checkpoint.beside):
        for shard in tensor.shards:
            shards_by_file[shard.file].setdefault(tensor.name, shard)
            if shard.record is None:
                failed.add(tensor.name)
    for found in dict.fromkeys(findings):
        if not found.tensor and found.kind in _WHOLE_FILE and (held := shards_by_file.get(found.file)):
            found = found.costing(list(held), next(iter(held.values())).box)
            failed.update(held)
        failed.add(found.tensor or found.summary)
        distinct.append(found)
    return distinct, failed
