"""The steps of an export: audit the structure, plan the folder and check the plan, then audit and write in one pass."""

from contextlib import closing
from dataclasses import dataclass
from math import inf
from pathlib import Path

from rankproof.checkpoints import destinations
from rankproof.checkpoints.auditing import Audit
from rankproof.checkpoints.checks.config.judge import check_config
from rankproof.checkpoints.checks.model import further_weights
from rankproof.checkpoints.containers.values import peek_object
from rankproof.checkpoints.dtypes import DType
from rankproof.checkpoints.export.assets import Assets, find_assets
from rankproof.checkpoints.export.draft import FolderDraft
from rankproof.checkpoints.export.layout import Layout, encode_index, lay_out
from rankproof.checkpoints.export.names import choose_tensors
from rankproof.checkpoints.formats import catalog
from rankproof.checkpoints.naming import CONFIG, is_adapter, is_vocabulary
from rankproof.checkpoints.results import finding
from rankproof.checkpoints.selection import Selection
from rankproof.checkpoints.stream.output import SafetensorsWriter
from rankproof.errors import UsageError
from rankproof.model.export import ExportReport
from rankproof.text import some
from rankproof.units import plural, rough_size


@dataclass
class Export:
    """One export of the checkpoint that `audit` reads. Without `assets`, those in its own folder are taken."""

    audit: Audit
    out: Path
    selection: Selection
    assets: Assets | None
    dtype: DType | None
    max_shard_size: int

    def run(self) -> ExportReport:
        audit, checkpoint = self.audit, self.audit.checkpoint
        destinations.check_export_output(self.out)
        layout: Layout = {}
        with closing(FolderDraft(self.out)) as draft:
            with audit.watching_for_changes():
                audit.check_structure()
                destinations.check_folder_not_added(checkpoint, self.out, is_sealed=audit.seal is not None)
                if self._is_sound():
                    layout = self._plan()
                writer = self._start_writing(draft, layout) if self._is_sound() else None
                audit.check_data(output=writer)
                if writer is not None:
                    self._check_overflows(writer)
            if audit.result().verdict != "pass" or not layout:
                return self._report({}, [])
            checkpoint.folder.progress.update("waiting for the disk", 0, 1)
            draft.commit()
        return self._report(layout, draft.names)

    def _is_sound(self) -> bool:
        checkpoint = self.audit.checkpoint
        return not checkpoint.findings and not checkpoint.beyond_limit

    def _plan(self) -> Layout:
        """Choose the tensors and their files, and hold them against the config before a byte is written."""
        checkpoint = self.audit.checkpoint
        if checkpoint.unmergeable or not checkpoint.tensors:
            reason = checkpoint.unmergeable or f"it holds no tensors{catalog.word_further_down(checkpoint.folder)}"
            raise UsageError(f"cannot export {self.audit.path}: {reason}")
        if self.assets:
            self._compare_with_own_config(self.assets)
        assets = self.assets = self.assets or find_assets(checkpoint.folder)
        config = assets.config if assets else {}
        if self.dtype and assets and assets.is_quantized:
            raise UsageError("the config says that the model is quantized, and --dtype would cast its scales")
        tensors = choose_tensors(checkpoint, str(self.audit.path), self.selection, str(config.get("model_type", "")))
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        result = check_config({} if assets and assets.is_adapter else config, shapes)
        checkpoint.findings += result.findings
        checkpoint.warnings += result.warnings
        checkpoint.notes += result.notes
        if others := further_weights(checkpoint):
            summary = f"{some(others)}: further weights of this model, which were not exported"
            checkpoint.warnings.append(finding("missing", summary, advice="copy them, or export each by its own path"))
        if assets is None:
            summary = f"there is no {CONFIG} to copy or to check the tensors against, and from_pretrained needs one"
            checkpoint.warnings.append(finding("config", summary, advice="give the model's folder as --config FOLDER"))
            return lay_out(tensors, self.dtype, "model", self.max_shard_size)
        # PEFT reads no index.
        return lay_out(tensors, self.dtype, assets.stem, inf if assets.is_adapter else self.max_shard_size)

    def _compare_with_own_config(self, given: Assets) -> None:
        """Object to a `--config` of another kind of model than the checkpoint's own says."""
        checkpoint = self.audit.checkpoint
        if not given.is_adapter and any(map(is_adapter, checkpoint.members)):
            raise UsageError(f"{self.audit.path} is an adapter, and --config a whole model's: leave that out")
        own, theirs = peek_object(checkpoint.folder, CONFIG).get("model_type"), given.config.get("model_type")
        if own and theirs and own != theirs:
            summary = f"--config is of a {theirs!s:.50} model, but the checkpoint's own {CONFIG} of a {own!s:.50} one"
            checkpoint.warnings.append(finding("config", summary, advice="check that --config is this model's"))

    def _start_writing(self, draft: FolderDraft, layout: Layout) -> SafetensorsWriter:
        """Write all but the tensors' values."""
        checkpoint, assets = self.audit.checkpoint, self.assets
        contents = assets.contents(self.dtype) if assets else {}
        if assets and not any(map(is_vocabulary, contents)):
            checkpoint.notes.append(f"{assets.folder.location} has no tokenizer to copy")
        if assets and assets.folder.has("modules.json"):
            checkpoint.notes.append("sentence-transformers' modules.json and its modules' folders were not copied")
        if len(layout) > 1:
            contents[f"{assets.stem if assets else 'model'}.safetensors.index.json"] = encode_index(layout)
        draft.reserve(len(layout) + len(contents))
        files = {draft.add(name): outputs for name, outputs in layout.items()}
        for name, content in contents.items():
            draft.add(name).write(content, 0)
        return SafetensorsWriter(files, checkpoint.header_metadata or {})

    def _check_overflows(self, writer: SafetensorsWriter) -> None:
        checkpoint = self.audit.checkpoint
        # Damage can make any value large.
        if checkpoint.findings or self.dtype is None:
            return
        for tensor in checkpoint.tensors:
            if count := writer.overflows[tensor]:
                summary = f"{plural(count, 'value')} of {tensor.name} would be infinite in {self.dtype.name}"
                advice = "leave out --dtype, or give one with a wider range; bfloat16 has nearly that of float32"
                checkpoint.findings.append(finding("non-finite", summary, tensor=tensor.name, advice=advice))

    def _report(self, layout: Layout, files: list[str]) -> ExportReport:
        outputs = [output for shard in layout.values() for output in shard]
        size = sum(output.size for output in outputs)
        if files:
            cast = f" as {self.dtype.name}" if self.dtype else ""
            wrote = f"wrote {plural(len(outputs), 'tensor')}{cast} ({rough_size(size)}) to {self.out}"
            audited = self.audit.result().report("export", f"{wrote}, in {plural(len(files), 'file')}", self.out)
        else:
            audited = self.audit.result().report("export", f"{self.out} was not written")
        return ExportReport(
            **vars(audited),
            select=self.selection.prefix,
            dtype=self.dtype.name if self.dtype else None,
            config=str(self.assets.folder.location / self.assets.config_file) if self.assets else None,
            exported_tensors=len(outputs),
            exported_bytes=size,
            exported_files=tuple(sorted(files)),
        )
