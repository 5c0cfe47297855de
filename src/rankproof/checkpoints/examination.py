"""One audit from start to end, which `merge` and `seal` ride on."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

from rankproof.checkpoints import limits, sealing
from rankproof.checkpoints.checks import contents, copies, cover, steps
from rankproof.checkpoints.description import Checkpoint, Shard
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.sealing import Seal
from rankproof.checkpoints.stream.output import MergedFile
from rankproof.checkpoints.stream.scan import Scan, scan
from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.model.report import Counts, Verdict
from rankproof.progress import Progress
from rankproof.units import plural, rough_size

_INFERRED = ("stale", "copied", "disagreement")
_WHOLE_FILE = ("missing", "truncated", "lfs-pointer", "misplaced", "zeroed", "stale", "changed", "extra-bytes")


@dataclass(frozen=True)
class Examination:
    path: Path
    checkpoint: Checkpoint
    seal: Seal | None

    @property
    def is_folder(self) -> bool:
        return self.path == self.checkpoint.folder.path


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The description is millions of objects without cycles, which the collector would walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def check_structure(path: Path, progress: Progress, *, heed_seal: bool = True) -> Examination:
    with _collector_paused():
        checkpoint = catalog.describe(path, progress)
        seal = sealing.find_seal(checkpoint) if heed_seal else None
        if not (checkpoint.format or checkpoint.findings or checkpoint.beyond_limit) and seal is None:
            raise catalog.no_checkpoint(checkpoint.folder)
        for done, tensor in enumerate(checkpoint.tensors):
            progress.update("checking the cover", done, len(checkpoint.tensors))
            checkpoint.findings += cover.check_tensor(tensor)
    examination = Examination(path, checkpoint, seal)
    if seal and not examination.is_folder and not checkpoint.members <= seal.files.keys():
        return Examination(path, checkpoint, None)
    return examination


def check_data(
    examination: Examination, *, digest: dict[str, int] | None = None, output: MergedFile | None = None
) -> Scan:
    """`digest` gives the sizes of further files whose digests are wanted."""
    checkpoint, seal, whole = examination.checkpoint, examination.seal, examination.is_folder
    sealed = sealing.sizes_of(checkpoint, set(seal.files) if whole else checkpoint.members) if seal else {}
    with _collector_paused():
        scanned = scan(checkpoint, sealed | (digest or {}), output)
        broken = list(contents.check_records(checkpoint, scanned))
        # What a reader inferred from values that then fail their CRC says nothing.
        files = {found.file for found in broken}
        checkpoint.findings[:] = [f for f in checkpoint.findings if f.kind not in _INFERRED or f.file not in files]
        checkpoint.findings += broken
        checkpoint.findings += copies.check_replicas(checkpoint, scanned)
        copies.check_shadowed(checkpoint, scanned)
        # A seal knows better than any inference whether the files are those that were saved.
        if seal:
            checkpoint.findings += list(sealing.check_seal(checkpoint, seal, scanned, whole=whole))
        else:
            steps.check_steps(checkpoint, scanned)
            if checkpoint.anonymous:
                copies.check_twins(checkpoint, scanned)
        checkpoint.warnings += contents.check_finite(checkpoint, scanned)
    return scanned


def verdict_of(checkpoint: Checkpoint) -> Verdict:
    if checkpoint.findings:
        return "fail"
    if checkpoint.beyond_limit:
        return "inconclusive"
    only_other_state = checkpoint.records and not checkpoint.unsupported
    return "pass" if checkpoint.tensors or only_other_state else "inconclusive"


def conclude(examination: Examination, command: str, outcome: str = "", written: Path | None = None) -> AuditReport:
    """`outcome` ends the summary, with what the command did beyond the audit."""
    checkpoint, verdict = examination.checkpoint, verdict_of(examination.checkpoint)
    tensors = (*checkpoint.tensors, *checkpoint.beside)
    findings, failed = _attribute(checkpoint)
    shards = sum(len(tensor.shards) for tensor in tensors)
    size = sum(prod(tensor.extent) * tensor.dtype.size for tensor in tensors)
    sealed = examination.seal is not None or (command == "seal" and written is not None)
    notes = list(checkpoint.notes)
    if verdict == "fail":
        kinds = ", ".join(dict.fromkeys(found.kind for found in findings))
        summary = f"{plural(len(findings), 'finding')} ({kinds})"
        if len(findings) > limits.FINDINGS:
            notes.append(f"only the first {limits.FINDINGS:,} findings are listed")
        if checkpoint.beyond_limit:
            notes.append(f"there may be more: the audit stopped because {checkpoint.beyond_limit}")
    elif checkpoint.beyond_limit:
        summary = checkpoint.beyond_limit
        notes.append("this is no sign of damage: rankproof stopped at a limit, and has not checked the tensors")
    elif verdict == "inconclusive":
        summary = "the files are whole, but no tensor could be traced through them"
    else:
        summary = f"{plural(len(tensors), 'tensor')} ({rough_size(size)}) in {plural(shards, 'shard')}, "
        summary += "each covered exactly once" + (", and unchanged since the seal" if examination.seal else "")
        if not sealed:
            notes.append(f"without a seal, this format cannot show: {'; '.join(dict.fromkeys(checkpoint.blind_spots))}")
    passed = sum(tensor.name not in failed for tensor in tensors)
    return AuditReport(
        command=command,
        verdict=verdict,
        title=f"{examination.path}: {checkpoint.format or 'sealed folder'}, {plural(len(checkpoint.members), 'file')}",
        summary=summary + (f"; {outcome}" if outcome else ""),
        counts=Counts(passed, len(failed), checkpoint.unsupported),
        findings=tuple(findings[: limits.FINDINGS]),
        warnings=tuple(checkpoint.warnings[: limits.FINDINGS]),
        notes=tuple(notes),
        path=str(examination.path),
        format=checkpoint.format,
        tensors=len(tensors),
        shards=shards,
        files=len(checkpoint.members),
        bytes=size,
        sealed=sealed,
        written=None if written is None else str(written),
    )


def _attribute(checkpoint: Checkpoint) -> tuple[list[ShardFinding], set[str]]:
    """The findings, those about a whole file told what lay in it, and the names of all that they touch."""
    findings, failed = [], set()
    lay: dict[str, dict[str, Shard]] = defaultdict(dict)
    for tensor in (*checkpoint.tensors, *checkpoint.beside) if checkpoint.findings else ():
        for shard in tensor.shards:
            lay[shard.file].setdefault(tensor.name, shard)
            if shard.record is None:
                failed.add(tensor.name)
    for found in dict.fromkeys(checkpoint.findings):
        if not found.tensor and found.kind in _WHOLE_FILE and (held := lay.get(found.file)):
            found = found.costing(list(held), next(iter(held.values())).box)
            failed.update(held)
        failed.add(found.tensor or found.summary)
        findings.append(found)
    return findings, failed
