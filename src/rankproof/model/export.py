"""What `export` reports."""

from dataclasses import dataclass

from rankproof.model.audit import AuditReport


@dataclass(frozen=True, kw_only=True)
class ExportReport(AuditReport):
    """The audit of the checkpoint that was exported, and what became of it. `written` is the new folder."""

    select: str | None
    dtype: str | None
    config: str | None
    """The config that the tensors were held against, if there was one."""
    exported_tensors: int
    exported_bytes: int
    exported_files: tuple[str, ...]
    """The names in the new folder. Like the two counts, empty unless it was written."""
