"""Audit, merge and seal. Damage is a report that fails; a path that cannot be used raises `UsageError`."""

import os
from contextlib import closing
from pathlib import Path

from rankproof.checkpoints import sealing
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.examination import check_data, check_structure, conclude, verdict_of
from rankproof.checkpoints.results import BeyondLimit
from rankproof.checkpoints.stream.output import MergedFile
from rankproof.errors import UsageError
from rankproof.files import Draft
from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.progress import Progress
from rankproof.units import plural

__all__ = ["AuditReport", "ShardFinding", "audit", "merge", "seal"]

_Path = str | os.PathLike[str]


def audit(path: _Path, *, progress: Progress | None = None) -> AuditReport:
    """Check that the checkpoint's shards make up each tensor exactly once, and all else that its format can show."""
    examination = check_structure(Path(path), progress or Progress())
    check_data(examination)
    return conclude(examination, "audit")


def merge(path: _Path, out: _Path, *, progress: Progress | None = None) -> AuditReport:
    """Audit, and write the full tensors to one safetensors file in the same pass. Only a pass leaves a file."""
    out = Path(out)
    if os.path.exists(out) and not os.path.isfile(out):
        raise UsageError(f"cannot write {out}: it is {'a folder' if out.is_dir() else 'not a plain file'}")
    if not os.path.isdir(out.parent):
        raise UsageError(f"cannot write {out}: there is no folder {out.parent}")
    if os.path.exists(out) and not os.access(out, os.W_OK):
        raise UsageError(f"cannot write {out}: permission denied")
    with closing(Draft(out)) as draft:
        examination = check_structure(Path(path), progress or Progress())
        checkpoint = examination.checkpoint
        _check_apart(checkpoint, out, is_sealed=examination.seal is not None)
        may_pass = not checkpoint.findings and not checkpoint.beyond_limit
        if checkpoint.unmergeable and may_pass:
            raise UsageError(f"cannot merge {path}: {checkpoint.unmergeable}")
        check_data(examination, output=MergedFile(draft, checkpoint.tensors) if may_pass else None)
        if verdict_of(checkpoint) != "pass":
            return conclude(examination, "merge", f"{out} was not written")
        draft.commit()
    return conclude(examination, "merge", f"wrote {out}", out)


def seal(path: _Path, *, replace: bool = False, progress: Progress | None = None) -> AuditReport:
    """Audit, and on a pass write the files' digests into the folder. An earlier seal must hold, unless `replace`."""
    if os.path.isfile(path):
        raise UsageError(f"{path} is a file, and a seal is for a folder: give {Path(path).parent}")
    examination = check_structure(Path(path), progress or Progress(), heed_seal=not replace)
    checkpoint, manifest = examination.checkpoint, Path(path, sealing.NAME)
    with closing(Draft(manifest, follow_link=False)) as draft:
        sizes = {} if checkpoint.beyond_limit else sealing.sizes_of(checkpoint, checkpoint.members)
        scanned = check_data(examination, digest=sizes)
        if verdict_of(checkpoint) == "fail" or checkpoint.beyond_limit:
            return conclude(examination, "seal", "no seal was written")
        try:
            draft.write(sealing.encode_seal(sizes, scanned), 0)
        except BeyondLimit as limit:
            checkpoint.stop_at(limit)
            return conclude(examination, "seal", "no seal was written")
        draft.commit()
    return conclude(examination, "seal", f"sealed {plural(len(sizes), 'file')} in {manifest}", manifest)


def _check_apart(checkpoint: Checkpoint, out: Path, *, is_sealed: bool) -> None:
    """The output must not replace a part of the checkpoint, nor become one."""
    folder, final = checkpoint.folder.path, os.path.realpath(out)
    if os.path.exists(out) and any(os.path.realpath(folder / name) == final for name in checkpoint.members):
        raise UsageError(f"cannot write {out}: it is a file of the checkpoint itself")
    if os.path.dirname(final) != os.path.realpath(folder) or not final.endswith(".safetensors"):
        return
    if checkpoint.format == "DCP safetensors":
        raise UsageError(f"cannot write {out}: DCP's loader would read it as one more shard; choose another folder")
    if is_sealed and (checkpoint.format.startswith("Hugging Face") or out.name == "model.safetensors"):
        raise UsageError(f"cannot write {out}: added weights would break the folder's seal; choose another folder")
