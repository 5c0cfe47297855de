"""The steps of one audit, which `merge` and `seal` share: the structure, then the data, then the report."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path

from rankproof.checkpoints import limits, sealing
from rankproof.checkpoints.checks import contents, copies, cover, steps
from rankproof.checkpoints.description import Checkpoint, Shard
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.sealing import Seal
from rankproof.checkpoints.stream.output import MergedFile
from rankproof.checkpoints.stream.scan import Scan, scan
from rankproof.errors import UsageError
from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.model.report import Counts, Verdict
from rankproof.progress import Progress
from rankproof.text import some
from rankproof.units import plural, rough_size

_INFERRED = ("stale", "copied", "disagreement")
"""Kinds of finding that rest on a file's values, and so mean nothing if those fail their CRC."""
_WHOLE_FILE = ("missing", "truncated", "lfs-pointer", "misplaced", "zeroed", "stale", "changed", "extra-bytes")
"""Kinds of finding that cost every tensor in the file."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the cycle collector, which would walk the description's millions of objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Audit:
    """One audit of a checkpoint's folder, or of one file in it."""

    def __init__(self, path: Path, progress: Progress) -> None:
        if not os.path.lexists(path):
            raise UsageError(f"there is no {path}")
        self.path = path
        self.is_folder = os.path.isdir(path)
        self.checkpoint = Checkpoint(Folder(path if self.is_folder else path.parent, progress))
        self.seal: Seal | None = None
        self.changed_files: list[str] = []

    @contextmanager
    def watching_for_changes(self) -> Iterator[None]:
        """Make the audit inconclusive if a file of the checkpoint changes during the block, which does all reading.

        Whatever was seen is then dropped, exceptions included. Most findings compare files with each other, so one
        about a file that stood still may come from a file that did not.
        """
        try:
            yield
        except Exception:
            self._look_for_changes()
            if not self.changed_files:
                raise
        else:
            self._look_for_changes()

    def _look_for_changes(self) -> None:
        seen = self.checkpoint
        self.changed_files = seen.folder.changed_files(seen.is_part)
        if self.changed_files:
            self.checkpoint = Checkpoint(
                seen.folder, seen.format, seen.format_name, members=seen.members, unsupported=len(seen.tensors) or 1
            )

    def check_structure(self, *, heed_seal: bool = True) -> None:
        """Read the metadata and any seal, and check that each tensor's shards cover it."""
        checkpoint = self.checkpoint
        with _collector_paused():
            catalog.describe(checkpoint, self.path)
            seal = sealing.find_seal(checkpoint) if heed_seal else None
            if not (checkpoint.format or checkpoint.findings or checkpoint.beyond_limit or seal):
                raise catalog.no_checkpoint(checkpoint.folder)
            for done, tensor in enumerate(checkpoint.tensors):
                checkpoint.folder.progress.update("checking the cover", done, len(checkpoint.tensors))
                checkpoint.findings += cover.check_tensor(tensor)
        # The folder's seal says nothing about a single file that it does not list.
        if seal and (self.is_folder or checkpoint.members <= seal.files.keys()):
            self.seal = seal

    def check_data(self, *, digest: dict[str, int] | None = None, output: MergedFile | None = None) -> Scan:
        """Read every stored byte once, and run the checks that need values.

        `digest` gives the sizes of further files whose SHA-256 is wanted. `output` is written during the same pass.
        """
        checkpoint, seal = self.checkpoint, self.seal
        sealed = checkpoint.folder.sizes(seal.files if self.is_folder else checkpoint.members) if seal else {}
        with _collector_paused():
            scanned = scan(checkpoint, sealed | (digest or {}), output)
            broken = list(contents.check_records(checkpoint, scanned))
            broken_files = {found.file for found in broken}
            checkpoint.findings = [
                found for found in checkpoint.findings if found.kind not in _INFERRED or found.file not in broken_files
            ]
            checkpoint.findings += broken
            checkpoint.findings += copies.check_replicas(checkpoint, scanned)
            copies.check_shadowed(checkpoint, scanned)
            # A seal knows better than any inference whether the files are those that were saved.
            if seal:
                checkpoint.findings += list(sealing.check_seal(checkpoint, seal, scanned, whole=self.is_folder))
            else:
                steps.check_steps(checkpoint, scanned)
                if checkpoint.anonymous:
                    copies.check_twins(checkpoint, scanned)
            checkpoint.warnings += contents.check_finite(checkpoint, scanned)
        return scanned

    @property
    def verdict(self) -> Verdict:
        checkpoint = self.checkpoint
        if checkpoint.findings:
            return "fail"
        if self.changed_files or checkpoint.beyond_limit:
            return "inconclusive"
        only_other_state = checkpoint.records and not checkpoint.unsupported
        return "pass" if checkpoint.tensors or only_other_state else "inconclusive"

    def report(self, command: str, outcome: str = "", written: Path | None = None) -> AuditReport:
        """The result. `outcome` ends the summary, and says what the command did beyond the audit."""
        checkpoint = self.checkpoint
        tensors = (*checkpoint.tensors, *checkpoint.beside)
        findings, failed = _attribute(checkpoint)
        shards = sum(len(tensor.shards) for tensor in tensors)
        size = sum(prod(tensor.extent) * tensor.dtype.size for tensor in tensors)
        sealed = self.seal is not None or (command == "seal" and written is not None)
        if self.verdict == "pass":
            summary = f"{plural(len(tensors), 'tensor')} ({rough_size(size)}) in {plural(shards, 'shard')}, "
            summary += "each covered exactly once" + (", and unchanged since the seal" if self.seal else "")
            blind_spots = "; ".join(dict.fromkeys(checkpoint.blind_spots))
            notes = [] if sealed else [f"without a seal, this format cannot show: {blind_spots}"]
        elif self.verdict == "fail":
            summary, notes = self._word_failure(findings)
        else:
            summary, notes = self._word_doubt()
        kind = checkpoint.format_name or ("folder" if self.changed_files else "sealed folder")
        return AuditReport(
            command=command,
            verdict=self.verdict,
            title=f"{self.path}: {kind}, {plural(len(checkpoint.members), 'file')}",
            summary=summary + (f"; {outcome}" if outcome else ""),
            counts=Counts(sum(tensor.name not in failed for tensor in tensors), len(failed), checkpoint.unsupported),
            findings=tuple(findings[: limits.FINDINGS]),
            warnings=tuple(checkpoint.warnings[: limits.FINDINGS]),
            notes=(*checkpoint.notes, *notes),
            path=str(self.path),
            format=checkpoint.format_name,
            tensors=len(tensors),
            shards=shards,
            files=len(checkpoint.members),
            bytes=size,
            sealed=sealed,
            written=None if written is None else str(written),
        )

    def _word_failure(self, findings: list[ShardFinding]) -> tuple[str, list[str]]:
        """The summary and notes of an audit that fails."""
        kinds = ", ".join(dict.fromkeys(found.kind for found in findings))
        notes = []
        if len(findings) > limits.FINDINGS:
            notes.append(f"only the first {limits.FINDINGS:,} findings are listed")
        if self.checkpoint.beyond_limit:
            notes.append(f"there may be more: the audit stopped because {self.checkpoint.beyond_limit}")
        return f"{plural(len(findings), 'finding')} ({kinds})", notes

    def _word_doubt(self) -> tuple[str, list[str]]:
        """The summary and notes of an audit that is inconclusive."""
        if self.changed_files:
            note = "this is no sign of damage: wait until the save or copy has ended, and run the command again"
            return f"{some(self.changed_files)} changed while the checkpoint was being read", [note]
        if self.checkpoint.beyond_limit:
            note = "this is no sign of damage: rankproof stopped at a limit, and has not checked the tensors"
            return self.checkpoint.beyond_limit, [note]
        return "the files are whole, but no tensor could be traced through them", []


def _attribute(checkpoint: Checkpoint) -> tuple[list[ShardFinding], set[str]]:
    """The distinct findings, and the names of all that they touch.

    A finding about a whole file is completed with the tensors that lay in that file.
    """
    findings, failed = [], set()
    shards_by_file: dict[str, dict[str, Shard]] = defaultdict(dict)
    for tensor in (*checkpoint.tensors, *checkpoint.beside) if checkpoint.findings else ():
        for shard in tensor.shards:
            shards_by_file[shard.file].setdefault(tensor.name, shard)
            if shard.record is None:
                failed.add(tensor.name)
    for found in dict.fromkeys(checkpoint.findings):
        if not found.tensor and found.kind in _WHOLE_FILE and (held := shards_by_file.get(found.file)):
            found = found.costing(list(held), next(iter(held.values())).box)
            failed.update(held)
        failed.add(found.tensor or found.summary)
        findings.append(found)
    return findings, failed
