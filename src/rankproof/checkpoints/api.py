"""Audit, merge, seal, diff and export.

Damage gives a report that fails. A file that changes while it is read gives one that is inconclusive. A path or an
argument that cannot be used raises `UsageError`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rankproof.checkpoints import destinations, limits, sealing
from rankproof.checkpoints.auditing import Audit
from rankproof.checkpoints.checks.model import check_model, has_weights
from rankproof.checkpoints.folder import Folder, open_folder
from rankproof.checkpoints.results import BeyondLimit
from rankproof.checkpoints.runs import survey
from rankproof.checkpoints.runs.steps import find_steps
from rankproof.checkpoints.runs.verdict import conclude_all, conclude_latest
from rankproof.checkpoints.selection import Selection
from rankproof.checkpoints.storage.location import as_location
from rankproof.checkpoints.storage.remote import RemoteStore
from rankproof.checkpoints.stream.output import OutputTensor, SafetensorsWriter
from rankproof.errors import UsageError
from rankproof.files import Draft, cannot_write
from rankproof.model.audit import AuditedPath, AuditReport, ShardFinding
from rankproof.model.diff import DiffFinding, DiffReport
from rankproof.model.export import ExportReport
from rankproof.progress import Progress
from rankproof.text import natural_order, some
from rankproof.typechecks import as_flag, as_progress
from rankproof.units import parse_size, plural

__all__ = [
    "AuditReport",
    "AuditedPath",
    "DiffFinding",
    "DiffReport",
    "ExportReport",
    "ShardFinding",
    "audit",
    "diff",
    "export",
    "merge",
    "seal",
]

_Path = str | os.PathLike[str]


def audit(
    path: _Path, *more: _Path, strict: bool = False, latest_good: bool = False, progress: Progress | None = None
) -> AuditReport:
    """Check that a checkpoint's shards make up each tensor exactly once, and every other file that it needs.

    A run's folder has each of its steps checked. With `strict`, warnings fail. With `latest_good`, the steps are
    checked from the newest back, up to the first that can be resumed from, which the report's `latest_good` names.
    """
    strict, progress = as_flag(strict, "strict"), as_progress(progress)
    locations = list(dict.fromkeys(as_location(given, "path") for given in (path, *more)))
    paths, places = list(map(str, locations)), [open_folder(location, progress) for location in locations]
    if as_flag(latest_good, "latest_good"):
        return conclude_latest(paths, *survey.audit_from_newest(places, strict=strict))
    audited = [target for folder, file in places for target in survey.audit_all(folder, file, strict=strict)]
    if len(audited) == 1 and audited[0].step is None:
        return audited[0].reports[0]
    return conclude_all(paths, audited)


def merge(path: _Path, out: _Path, *, progress: Progress | None = None) -> AuditReport:
    """Audit, and write the full tensors to one safetensors file in the same pass. Only a pass leaves a file."""
    out = _as_output(out, "out")
    audited = Audit.at(as_location(path, "path"), as_progress(progress))
    checkpoint = audited.checkpoint
    destinations.check_merge_output(Path(str(audited.path)), out)  # A URL names no file on disk.
    with closing(Draft(out)) as draft:
        with audited.watching_for_changes():
            audited.check_structure()
            check_model(checkpoint)
            if isinstance(audited.path, Path):
                destinations.check_not_a_member(checkpoint, out)
                destinations.check_not_added(checkpoint, out, is_sealed=audited.seal is not None)
            may_pass = not checkpoint.findings and not checkpoint.beyond_limit
            if checkpoint.unmergeable and may_pass:
                raise UsageError(f"cannot merge {path}: {checkpoint.unmergeable}")
            files = {draft: [OutputTensor.of(tensor) for tensor in checkpoint.tensors]}
            audited.check_data(output=SafetensorsWriter(files, checkpoint.header_metadata or {}) if may_pass else None)
        if audited.result().verdict != "pass":
            return audited.result().report("merge", f"{out} was not written")
        draft.commit(durable=True)
    return audited.result().report("merge", f"wrote {out}", out)


def diff(
    a: _Path,
    b: _Path,
    *,
    select: str | None = None,
    exclude: Sequence[str] = (),
    allow_cast: bool = False,
    earlier: _Path | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare two checkpoints' tensors bit for bit, whatever their formats and shardings, and explain what differs.

    `earlier` is a third checkpoint, against which a differing part can be shown to be stale.
    """
    from rankproof.checkpoints.diff import diffing, sides, verdict

    selection, allow_cast = Selection.of(select, exclude), as_flag(allow_cast, "allow_cast")
    progress = as_progress(progress)
    side_a, side_b = sides.Side(as_location(a, "a"), progress), sides.Side(as_location(b, "b"), progress)
    before = None if earlier is None else sides.Side(as_location(earlier, "earlier"), progress)
    comparison = diffing.Comparison(side_a, side_b, before, selection, progress)
    comparison.run()
    return verdict.conclude(comparison, allow_cast=allow_cast)


def export(
    path: _Path,
    folder: _Path,
    *,
    select: str | None = None,
    exclude: Sequence[str] = (),
    config: _Path | None = None,
    dtype: str | None = None,
    max_shard_size: int | str = "5GB",
    progress: Progress | None = None,
) -> ExportReport:
    """Audit, and in the same pass write the model as a folder that `from_pretrained` loads. Only a pass leaves one.

    `config` is the folder that has the config and the tokenizer, if the checkpoint's own does not.
    """
    from rankproof.checkpoints.export import assets, exporting, layout

    out, selection, progress = _as_output(folder, "folder"), Selection.of(select, exclude), as_progress(progress)
    if not (size := parse_size(max_shard_size, "max_shard_size")):
        raise UsageError("the largest size of a shard must be above 0")
    cast_to = None if dtype is None else layout.choose_dtype(dtype)
    given = None if config is None else assets.given_assets(as_location(config, "config"), progress)
    return exporting.Export(Audit.at(as_location(path, "path"), progress), out, selection, given, cast_to, size).run()


def seal(path: _Path, *, replace: bool = False, progress: Progress | None = None) -> AuditReport:
    """Audit, and on a pass write the files' digests into the folder. An earlier seal must hold, unless `replace`."""
    replace = as_flag(replace, "replace")
    audited = Audit.at(as_location(path, "path"), as_progress(progress))
    if not audited.is_folder:
        raise UsageError(f"{path} is a file, and a seal is for a folder: give {audited.path.parent}")
    checkpoint, manifest = audited.checkpoint, audited.path / sealing.NAME
    with _seal_writer(checkpoint.folder) as write:
        with audited.watching_for_changes():
            steps = {name for step in find_steps(checkpoint.folder) if step.is_folder for name in step.names}
            audited.check_whole_structure(heed_seal=not replace, steps=steps)
            if steps and not has_weights(checkpoint):
                raise UsageError(f"{path} holds only the steps {some(sorted(steps, key=natural_order))}: seal each")
            if any(part.unlisted for _, part in checkpoint.tree()):
                what = f"has more other files than rankproof's limit of {limits.OTHER_FILES:,}"
                checkpoint.stop_at(BeyondLimit(what, "the folder"))
            if isinstance(manifest, Path):
                destinations.check_not_a_member(checkpoint, manifest)
            sizes = {} if audited.result().beyond_limit else checkpoint.folder.sizes(checkpoint.files())
            scanned = audited.check_data(digest=sizes)
        if audited.result().verdict == "fail" or audited.changed_files or audited.result().beyond_limit:
            return audited.result().report("seal", "no seal was written")
        try:
            write(sealing.encode_seal(sizes, scanned))
        except BeyondLimit as limit:
            checkpoint.stop_at(limit)
            return audited.result().report("seal", "no seal was written")
    return audited.result().report("seal", f"sealed {plural(len(sizes), 'file')} in {manifest}", manifest)


def _as_output(value: object, name: str) -> Path:
    if not isinstance(out := as_location(value, name), Path):
        raise UsageError(f"cannot write {out}: give a local path, and upload the result")
    return out


@contextmanager
def _seal_writer(folder: Folder) -> Iterator[Callable[[bytes], None]]:
    """Give a function that writes the folder's seal whole. On disk, one that cannot be written is refused first."""
    store = folder.store
    if isinstance(store, RemoteStore):

        def put(content: bytes) -> None:
            try:
                store.write(sealing.NAME, content)
            except OSError as error:
                raise cannot_write(folder.location / sealing.NAME, error) from error

        yield put
        return
    destinations.check_seal_output(folder.path, folder.path / sealing.NAME)
    with closing(Draft(folder.path / sealing.NAME, follow_link=False)) as draft:

        def commit(content: bytes) -> None:
            draft.write(content, 0)
            draft.commit(durable=True)

        yield commit
