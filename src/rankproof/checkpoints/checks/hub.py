"""Holds files against the hashes that huggingface_hub keeps of its downloads.

In its cache, a file is a link to a blob that is named by the hash. A download into a local folder leaves a record of
each file under `.cache`. The hash is SHA-256 for a large file, and git's own for a small one.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from rankproof.checkpoints import limits, naming
from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.naming import CONFIG
from rankproof.checkpoints.results import finding
from rankproof.units import KIB, plural

_HASH = r"([0-9a-f]{64}|[0-9a-f]{40})"
_BLOB = re.compile(rf"(?:^|/)blobs/{_HASH}$")
_RECORD = re.compile(rf'\s*\S+\s+"?{_HASH}"?\s+[0-9.]+\s*')
"""The commit, the file's hash and the time, a line each."""
_RECORDS = ".cache/huggingface/download"
_LEVELS = 3
"""How far above a file its download's own folder is looked for."""
_SHA256_DIGITS = 64


@dataclass(frozen=True)
class HubHash:
    digest: str
    record: str = ""
    """The file that has the hash, unless it is the blob's name."""

    @property
    def is_sha256(self) -> bool:
        return len(self.digest) == _SHA256_DIGITS


def find_hashes(checkpoint: Checkpoint) -> dict[str, HubHash]:
    """The hashes of the files that are read anyway, and of the vocabularies, which have no other check."""
    folder, vocabularies = checkpoint.folder, set(filter(naming.is_loaded, checkpoint.unread))
    names = (checkpoint.members - checkpoint.unread) | checkpoint.companions | vocabularies
    if not isinstance(home := folder.store.resolve(), Path):
        return {}
    records, is_cached = _find_records(folder, home), "snapshots" in home.parts
    if not records and not is_cached:
        return {}
    hashes = {}
    for name in sorted(names):
        if blob := _BLOB.search(folder.store.link_target(name) or ""):
            hashes[name] = HubHash(blob[1])
        elif records:
            record = f"{records}/{name}.metadata"
            if found := _RECORD.fullmatch(folder.peek(record, KIB).decode("utf-8-sig", errors="replace")):
                hashes[name] = HubHash(found[1], record)
    return hashes


def _find_records(folder: Folder, home: Path) -> str:
    """Where the records of this folder's files are, as a name relative to it. Empty if there are none."""
    for levels in range(min(_LEVELS, len(home.parts))):
        records = "/".join([*[".."] * levels, _RECORDS, *home.parts[len(home.parts) - levels :]])
        if folder.is_folder(records):
            return records
    return ""


def check_hashes(checkpoint: Checkpoint, hashes: dict[str, HubHash], digests: dict[str, str]) -> set[str]:
    """Report the files that differ from what was downloaded, and return those that do not."""
    folder, known, intact = checkpoint.folder, {found.file for found in checkpoint.findings}, set()
    is_resaved = _is_rewritten(folder, CONFIG, hashes) and _git_hash(folder, CONFIG) != hashes[CONFIG].digest
    for name, expected in hashes.items():
        actual = digests.get(name) if expected.is_sha256 else _git_hash(folder, name)
        if actual == expected.digest:
            intact.add(name)
        elif actual is not None and name not in known:
            summary = f"{name} is not what was downloaded: its hash is {actual[:12]}, not {expected.digest[:12]}"
            advice = "download it again, with force_download=True or `hf download --force-download`"
            if expected.record:
                advice += f"; if the change was meant, delete {expected.record}"
            # People edit configs, and save a tuned model over the one that they downloaded.
            may_be_meant = name not in checkpoint.members and not expected.is_sha256
            may_be_meant |= is_resaved and _is_rewritten(folder, name, hashes)
            found = finding("changed", summary, file=name, advice=advice)
            (checkpoint.warnings if may_be_meant else checkpoint.findings).append(found)
    checkpoint.companions |= intact & checkpoint.unread
    checkpoint.unread -= intact
    if intact:
        checkpoint.notes.append(f"the hashes that were kept of the download hold for {plural(len(intact), 'file')}")
    return intact


def check_downloaded(checkpoint: Checkpoint) -> None:
    """Warn of a config or a tokenizer's file that a local download has a record of, and that is gone."""
    folder = checkpoint.folder
    if not isinstance(home := folder.store.resolve(), Path) or not (records := _find_records(folder, home)):
        return
    for name in (record.removesuffix(".metadata") for record in folder.names(records)):
        if naming.is_loaded(name) and not folder.has(name):
            checkpoint.warnings.append(finding("missing", f"{name} was downloaded, and is gone", file=name))


def _git_hash(folder: Folder, name: str) -> str | None:
    content = folder.peek(name, limits.JSON_BYTES + 1)
    if not 0 < len(content) <= limits.JSON_BYTES:
        return None
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def _is_rewritten(folder: Folder, name: str, hashes: dict[str, HubHash]) -> bool:
    """Whether a file was written after the record of its download."""
    if name not in hashes or not hashes[name].record:
        return False
    file, record = folder.status(name), folder.status(hashes[name].record)
    return file is not None and record is not None and file.modified > record.modified
