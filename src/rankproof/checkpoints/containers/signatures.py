"""Tells a file's container from its first bytes, whatever its name."""

import re
from typing import Literal

from rankproof.checkpoints import naming
from rankproof.checkpoints.containers import gguf, legacy_torch, zips
from rankproof.checkpoints.folder import LFS_POINTER, Folder
from rankproof.units import KIB

Container = Literal["torch", "safetensors", "gguf", "pickle", "report"]

_FIRST_ENTRY = re.compile(re.escape(zips.MAGIC) + rb".{26}[^/]*/data\.pkl", re.DOTALL)
_SAFETENSORS = re.compile(rb'.{4}\0{4}\{\s*["}]', re.DOTALL)
_OWN_REPORT = re.compile(rb'\{\s*"schema": [0-9]+,\s*"command": ')
_PICKLE = re.compile(rb"\x80[\2-\5]")


def identify(folder: Folder, name: str) -> Container | None:
    """A file's container. If its start is lost, the one that its name promises, whose reader reports the damage."""
    start, base = folder.peek(name, KIB), name.rpartition("/")[2].lower()
    if _FIRST_ENTRY.match(start) or legacy_torch.has_magic(start):
        return "torch"
    if _SAFETENSORS.match(start) or base.endswith(".safetensors"):
        return "safetensors"
    if start.startswith(gguf.MAGIC) or base.endswith(".gguf"):
        return "gguf"
    if _OWN_REPORT.match(start):
        return "report"
    if _PICKLE.match(start) and (naming.promises_torch(base) or base.endswith((".pkl", ".pickle"))):
        return "pickle"
    if naming.promises_torch(base) and (naming.must_be_torch(base) or _has_lost_its_start(folder, name, start)):
        return "torch"
    return None


def _has_lost_its_start(folder: Folder, name: str, start: bytes) -> bool:
    """Whether a file is a torch zip that is cut, zeroed or unfetched. Other programs use torch's endings too."""
    if zips.MAGIC.startswith(start[: len(zips.MAGIC)]) or not any(start[:16]) or LFS_POINTER.match(start):
        return True
    return b"/data.pkl" in start or zips.END_MAGIC in folder.peek(name, KIB, from_end=True)
