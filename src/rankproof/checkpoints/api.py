"""Audit, merge and seal.

Damage gives a report that fails. A file that changes while it is read gives one that is inconclusive. A path or an
argument that cannot be used raises `UsageError`.
"""

import os
from contextlib import closing

from rankproof.checkpoints import destinations, sealing
from rankproof.checkpoints.auditing import Audit
from rankproof.checkpoints.results import BeyondLimit
from rankproof.checkpoints.stream.output import MergedFile
from rankproof.errors import UsageError
from rankproof.files import Draft
from rankproof.model.audit import AuditReport, ShardFinding
from rankproof.progress import Progress
from rankproof.typechecks import as_flag, as_path, as_progress
from rankproof.units import plural

__all__ = ["AuditReport", "ShardFinding", "audit", "merge", "seal"]

_Path = str | os.PathLike[str]


def audit(path: _Path, *, progress: Progress | None = None) -> AuditReport:
    """Check that the checkpoint's shards make up each tensor exactly once, and all else that its format can show."""
    run = Audit(as_path(path, "path"), as_progress(progress))
    with run.watching_for_changes():
        run.check_structure()
        run.check_data()
    return run.report("audit")


def merge(path: _Path, out: _Path, *, progress: Progress | None = None) -> AuditReport:
    """Audit, and write the full tensors to one safetensors file in the same pass. Only a pass leaves a file."""
    out = as_path(out, "out")
    run = Audit(as_path(path, "path"), as_progress(progress))
    checkpoint = run.checkpoint
    destinations.check_merge_output(run.path, out)
    with closing(Draft(out)) as draft:
        with run.watching_for_changes():
            run.check_structure()
            destinations.check_not_a_member(checkpoint, out)
            destinations.check_not_added(checkpoint, out, is_sealed=run.seal is not None)
            may_pass = not checkpoint.findings and not checkpoint.beyond_limit
            if checkpoint.unmergeable and may_pass:
                raise UsageError(f"cannot merge {path}: {checkpoint.unmergeable}")
            run.check_data(output=MergedFile(draft, checkpoint.tensors) if may_pass else None)
        if run.verdict != "pass":
            return run.report("merge", f"{out} was not written")
        draft.commit()
    return run.report("merge", f"wrote {out}", out)


def seal(path: _Path, *, replace: bool = False, progress: Progress | None = None) -> AuditReport:
    """Audit, and on a pass write the files' digests into the folder. An earlier seal must hold, unless `replace`."""
    replace = as_flag(replace, "replace")
    run = Audit(as_path(path, "path"), as_progress(progress))
    if not run.is_folder:
        raise UsageError(f"{path} is a file, and a seal is for a folder: give {run.path.parent}")
    checkpoint, manifest = run.checkpoint, run.path / sealing.NAME
    destinations.check_seal_output(run.path, manifest)
    with closing(Draft(manifest, follow_link=False)) as draft:
        with run.watching_for_changes():
            run.check_structure(heed_seal=not replace)
            destinations.check_not_a_member(checkpoint, manifest)
            sizes = {} if checkpoint.beyond_limit else checkpoint.folder.sizes(checkpoint.members)
            scanned = run.check_data(digest=sizes)
        if run.verdict == "fail" or run.changed_files or checkpoint.beyond_limit:
            return run.report("seal", "no seal was written")
        try:
            draft.write(sealing.encode_seal(sizes, scanned), 0)
        except BeyondLimit as limit:
            checkpoint.stop_at(limit)
            return run.report("seal", "no seal was written")
        draft.commit()
    return run.report("seal", f"sealed {plural(len(sizes), 'file')} in {manifest}", manifest)
