"""The steps of one audit, which every command shares: the structure, then the data."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from rankproof.checkpoints import companions, sealing
from rankproof.checkpoints.checks import contents, copies, cover, hub, model, steps, zeros
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import Folder, open_folder
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.results import BeyondLimit, NoCheckpoint, Unsupported
from rankproof.checkpoints.sealing import Seal
from rankproof.checkpoints.storage.location import Location
from rankproof.checkpoints.stream.output import SafetensorsWriter
from rankproof.checkpoints.stream.scan import Scan, scan
from rankproof.checkpoints.verdict import AuditResult
from rankproof.progress import Progress

_INFERRED = ("stale", "copied", "disagreement")
"""Kinds of finding that rest on a file's values, and so mean nothing if those fail their CRC."""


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
    """One audit of a checkpoint's folder, or of one `file` in it."""

    def __init__(self, folder: Folder, file: str = "") -> None:
        self.file, self.is_folder = file, not file
        self.path = folder.location / file if file else folder.location
        self.checkpoint = Checkpoint(folder)
        self.seal: Seal | None = None
        self.changed_files: list[str] = []
        self._parts: dict[str, Audit] = {}

    @classmethod
    def at(cls, path: Location, progress: Progress) -> "Audit":
        return cls(*open_folder(path, progress))

    def result(self, *, strict: bool = False) -> AuditResult:
        return AuditResult(self.path, self.checkpoint, self.changed_files, self.seal is not None, strict)

    @contextmanager
    def watching_for_changes(self) -> Iterator[None]:
        """Make the audit inconclusive if a file of the checkpoint has changed by the end of the block.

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
        changed = [prefix + name for prefix, part in seen.tree() for name in part.folder.changed_files(part.is_part)]
        if changed:
            self.changed_files, self._parts = list(dict.fromkeys(changed)), {}
            self.checkpoint = Checkpoint(seen.folder, seen.format, seen.format_name, seen.home, members=seen.members)
            self.checkpoint.unsupported = len(seen.tensors) or 1

    def check_structure(self, *, heed_seal: bool = True) -> None:
        """Read the tensors' metadata and any seal, and check that each tensor's shards cover it."""
        self._describe(heed_seal)
        self._require_checkpoint()

    def check_model_structure(self) -> None:
        """Like `check_structure`, for all the weights of a model that has several sets, such as a pipeline."""
        checkpoint, folder = self.checkpoint, self.checkpoint.folder
        self._describe(heed_seal=True)
        further = model.further_weights(checkpoint) if self.is_folder else []
        for name in further:
            part = Audit(folder.at(""), name) if folder.is_file(name) else Audit(folder.at(name))
            part.check_structure()
            self._parts[name], checkpoint.parts[name] = part, part.checkpoint
        self._require_checkpoint()

    def check_whole_structure(
        self, *, heed_seal: bool = True, steps: Collection[str] = (), depth: int = companions.READ_DEPTH
    ) -> None:
        """Like `check_structure`, for all that loading or resuming needs.

        A run's `steps` are left out, and its folder then need not hold a checkpoint of its own.
        """
        checkpoint = self.checkpoint
        self._describe(heed_seal)
        model.check_model(checkpoint)
        if self.is_folder and not checkpoint.beyond_limit:
            reader, described = companions.FolderReader(checkpoint, depth), len(checkpoint.beside)
            try:
                with _collector_paused():
                    reader.read(leaving_out=steps)
            except BeyondLimit as limit:
                checkpoint.stop_at(limit)
            for tensor in checkpoint.beside[described:]:
                checkpoint.findings += cover.check_tensor(tensor)
            for name in reader.subfolders:
                self._add_part(name, heed_seal, depth - name.count("/") - 1)
            hub.check_downloaded(checkpoint)
            model.check_folder(checkpoint, has_steps=bool(steps), is_subfolder=depth < companions.READ_DEPTH)
        if not steps:
            self._require_checkpoint()

    def _describe(self, heed_seal: bool) -> None:
        checkpoint = self.checkpoint
        with _collector_paused():
            catalog.describe(checkpoint, self.file)
            seal = sealing.find_seal(checkpoint) if heed_seal else None
            for done, tensor in enumerate(checkpoint.tensors):
                checkpoint.folder.progress.update("checking the cover", done, len(checkpoint.tensors))
                checkpoint.findings += cover.check_tensor(tensor)
        # The folder's seal says nothing about a single file that it does not list.
        if seal and (self.is_folder or checkpoint.members <= seal.files.keys()):
            self.seal = seal

    def _require_checkpoint(self) -> None:
        checkpoint = self.checkpoint
        if checkpoint.format or checkpoint.beyond_limit or self.seal or checkpoint.folder.has(sealing.NAME):
            return
        # Subfolders make a checkpoint if they lie directly in the folder, or if a config there declares them.
        has_parts = any("/" not in name for name in self._parts)
        if not has_parts and not (checkpoint.findings and model.declared_folders(checkpoint)):
            raise NoCheckpoint(catalog.word_absence(checkpoint.folder))

    def _add_part(self, name: str, heed_seal: bool, depth: int) -> None:
        """Audit a subfolder's structure. One that no config declares may be unfetched, or in a foreign format."""
        checkpoint, part = self.checkpoint, Audit(self.checkpoint.folder.at(name))
        is_optional = checkpoint.format is not None and name not in model.declared_folders(checkpoint)
        try:
            part.check_whole_structure(heed_seal=heed_seal, depth=depth)
            is_unfetched = {found.kind for found in part.checkpoint.findings} == {"lfs-pointer"}
        except Unsupported:
            if not is_optional:
                raise
            is_unfetched = True
        if is_optional and is_unfetched:
            checkpoint.unread.update(checkpoint.folder.walk(name, depth + 1))
        else:
            self._parts[name], checkpoint.parts[name] = part, part.checkpoint

    def check_data(self, *, digest: dict[str, int] | None = None, output: SafetensorsWriter | None = None) -> Scan:
        """Read every stored byte once, and run the checks that need values.

        `digest` gives the sizes of further files whose SHA-256 is wanted. `output` is written during the same pass.
        """
        checkpoint, seal, folder = self.checkpoint, self.seal, self.checkpoint.folder
        hashes = hub.find_hashes(checkpoint)
        wanted = (digest or {}) | folder.sizes(name for name, known in hashes.items() if known.is_sha256)
        if seal:
            wanted |= folder.sizes(seal.files if self.is_folder else checkpoint.members)
        digests = self._check_parts(wanted)
        with _collector_paused():
            scanned = scan(checkpoint, {name: size for name, size in wanted.items() if name not in digests}, output)
            scanned.digests |= digests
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
            elif checkpoint.anonymous:
                copies.check_twins(checkpoint, scanned)
            if hub.check_hashes(checkpoint, hashes, scanned.digests) >= {record.file for record in scanned.holds}:
                checkpoint.blind_spots.clear()
            steps.check_steps(checkpoint, scanned, is_sealed=seal is not None)
            contents.check_finite(checkpoint, scanned)
            checkpoint.warnings += zeros.check_zero_tails(checkpoint, scanned)
        return scanned

    def _check_parts(self, wanted: dict[str, int]) -> dict[str, str]:
        """Read the subfolders' data, and return the digests of the `wanted` files that lie in them."""
        digests: dict[str, str] = {}
        for folder, part in self._parts.items():
            prefix = f"{folder}/"
            own = {name.removeprefix(prefix): size for name, size in wanted.items() if name.startswith(prefix)}
            digests |= {prefix + name: digest for name, digest in part.check_data(digest=own).digests.items()}
        return digests
