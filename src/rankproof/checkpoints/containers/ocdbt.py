"""Where each key of an OCDBT store has its value. Tensorstore decodes the tree, and checks each node's CRC."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from rankproof.checkpoints import limits
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.results import BeyondLimit, DamageError
from rankproof.errors import UsageError

MANIFEST = "manifest.ocdbt"
# Tensorstore raises ValueError for everything. These status codes, which start its message, say nothing of the bytes.
_UNREADABLE = ("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")


@dataclass(frozen=True, slots=True)
class StoredValue:
    """Where a key's value lies: a range of `file`, or `held` inline by the index node in that file."""

    file: str
    start: int
    length: int
    held: bytes | None = None

    def read(self, folder: Folder, start: int, length: int) -> bytes:
        if self.held is not None:
            return self.held[start : start + length]
        with folder.open(self.file) as (read, _):
            return read(self.start + start, length)


class OcdbtStore:
    """One OCDBT store. `home` is its folder within the checkpoint: empty, or ending in a slash."""

    def __init__(self, checkpoint: Checkpoint, home: str) -> None:
        try:
            import tensorstore
        except ImportError:
            raise UsageError(
                f"{checkpoint.folder.location} is an Orbax checkpoint in OCDBT, which needs tensorstore: "
                'run `pip install tensorstore`, or `pip install ".[orbax]"` in rankproof\'s folder'
            ) from None
        self._checkpoint, self._home, self._dump = checkpoint, home, tensorstore.ocdbt.dump
        # Tensorstore is handed one node at a time, so that it opens no file or URL itself.
        self._nodes = tensorstore.KvStore.open({"driver": "memory"}).result()
        self._seen: set[str] = set()

    def read_keys(self, *, history: bool = False) -> dict[str, StoredValue]:
        """The keys of the latest version. With `history`, the nodes of the earlier versions are checked too."""
        keys: dict[str, StoredValue] = {}
        manifest = StoredValue(self._home + MANIFEST, 0, self._checkpoint.folder.size(self._home + MANIFEST))
        versions = self._decode(None, manifest).get("versions", [])
        for place, version in enumerate(reversed(versions if history else versions[-1:])):
            if location := version["root"].get("location"):
                self._walk(location, {} if place else keys)
        return keys

    def _walk(self, root: str, keys: dict[str, StoredValue]) -> None:
        """Add the keys of one version's B-tree to `keys`. A node that versions share is visited once."""
        pending = [(root, b"", self._home + MANIFEST)]
        while pending:
            location, prefix, parent = pending.pop()
            if location in self._seen:
                continue
            self._seen.add(location)
            node = self._locate(location, parent)
            if (size := self._checkpoint.folder.size(node.file)) < node.start + node.length:
                raise DamageError(
                    f"has {size:,} bytes, but {node.start + node.length:,} are needed", "truncated", node.file
                )
            for entry in self._decode(location, node)["entries"]:
                key = (prefix + entry["key"]).decode(errors="replace")
                if "location" in entry:
                    pending.append((entry["location"], prefix + entry["subtree_common_prefix"], node.file))
                elif "indirect_value" in entry:
                    keys[key] = self._locate(entry["indirect_value"], node.file)
                else:
                    keys[key] = StoredValue(node.file, 0, len(entry["inline_value"]), entry["inline_value"])
            if len(keys) > limits.CHUNKS:
                raise BeyondLimit(f"lists more chunks than rankproof's limit of {limits.CHUNKS:,}", node.file)

    def _locate(self, location: str, parent: str) -> StoredValue:
        _, base, path, start, length = location.split(":")
        try:
            return StoredValue(self._home + check_name(unquote(base + path)), int(start), int(length))
        except DamageError as damage:
            raise DamageError(damage.what, damage.kind, parent) from None

    def _decode(self, location: str | None, node: StoredValue) -> Any:
        """Have tensorstore decode a node, or the manifest if `location` is None."""
        file, key = node.file, MANIFEST
        limits.check_size("OCDBT index", node.length, limits.PICKLE_BYTES, file)
        if location is not None:
            kind, base, path, _, length = location.split(":")
            key, location = unquote(base + path), f"{kind}:{base}:{path}:0:{length}"
        content = node.read(self._checkpoint.folder, 0, node.length)
        try:
            self._nodes.write(key, content).result()
            return self._dump(self._nodes, location).result()
        except ValueError as error:
            if (status := str(error).partition(":")[0]) in _UNREADABLE:
                why = status.lower().replace("_", " ")
                raise UsageError(f"cannot read {self._checkpoint.folder.location / file}: {why}") from None
            raise DamageError(f"holds a damaged part of the OCDBT index ({_reason(error)})", "corrupt", file) from None


def _reason(error: Exception) -> str:
    """The innermost cause in one of tensorstore's long messages."""
    return re.split(r" \[|;", str(error))[0].rpartition(": ")[2][:200]
