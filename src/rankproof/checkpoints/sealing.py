"""The seal: a manifest of digests, which shows what the formats themselves cannot."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rankproof.checkpoints import limits
from rankproof.checkpoints.checks.contents import explain
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.description import Checkpoint, Record
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.results import BeyondLimit, Damage, finding
from rankproof.checkpoints.stream.scan import Scan
from rankproof.errors import UsageError
from rankproof.model.audit import ShardFinding
from rankproof.units import rough_size

NAME = "rankproof.seal.json"
VERSION = 1
_EXPLAINED = 16


@dataclass(frozen=True)
class Sealed:
    size: int
    sha256: str
    parts: str
    """The CRC32 of each record that has none of its own, in the file's order. They only help to name what changed."""


@dataclass(frozen=True)
class Seal:
    files: dict[str, Sealed]
    scope: str = ""
    """The subfolder that it speaks for."""


def find_seal(checkpoint: Checkpoint) -> Seal | None:
    """DeepSpeed's checkpoint has two folders, the step's and the one above, and either may have been sealed."""
    folder, home = checkpoint.folder, checkpoint.home
    try:
        if folder.has(NAME):
            return Seal(_read(folder, NAME))
        if home and folder.has(home + NAME):
            return Seal({home + name: sealed for name, sealed in _read(folder, home + NAME).items()}, home)
        path = folder.path.resolve()
        if checkpoint.format.startswith("DeepSpeed") and (above := Folder(path.parent, folder.progress)).has(NAME):
            own = {name: sealed for name, sealed in _read(above, NAME).items() if name.startswith(f"{path.name}/")}
            return Seal({name.partition("/")[2]: sealed for name, sealed in own.items()}) if own else None
    except Damage as damage:
        checkpoint.findings.append(finding("seal", f"{NAME} {damage.what}", file=NAME))
    except BeyondLimit as limit:
        checkpoint.stop_at(BeyondLimit(limit.what, NAME))
    return None


def _read(folder: Folder, name: str) -> dict[str, Sealed]:
    content = values.read_json(folder, name)
    version = values.whole(content.get("rankproof_seal"), "version")
    if version > VERSION:
        raise UsageError(f"{folder.path / name} is a seal of version {version}, which needs a newer rankproof")
    files = {
        check_name(file): Sealed(
            values.take(entry, "size", int),
            values.take(entry, "sha256", str),
            values.expect(entry.get("parts", ""), str, "parts"),
        )
        for file, entry in values.take(content, "files", dict).items()
    }
    if version != VERSION or content.get("sha256") != _digest(files):
        raise Damage("does not match its own digest, so it has been changed")
    return files


def _digest(files: dict[str, Sealed]) -> str:
    rows = sorted((name, sealed.size, sealed.sha256, sealed.parts) for name, sealed in files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def sizes_of(checkpoint: Checkpoint, names: set[str]) -> dict[str, int]:
    """Of those that are there."""
    return {
        name: os.path.getsize(path) for name in sorted(names) if os.path.isfile(path := checkpoint.folder.path / name)
    }


def _unchecked(scan: Scan) -> dict[str, list[Record]]:
    records: dict[str, list[Record]] = defaultdict(list)
    for record in scan.holds:
        if record.crc is None and not (record.wrapping and record.wrapping.held):
            records[record.file].append(record)
    for held in records.values():
        held.sort(key=lambda record: ((record.wrapping or record).start, record.start, record.label))
    return records


def encode_seal(sizes: dict[str, int], scan: Scan) -> bytes:
    records = _unchecked(scan)
    files = {
        name: Sealed(size, scan.digests[name], "".join(f"{scan.crcs[record]:08x}" for record in records[name]))
        for name, size in sizes.items()
    }
    entries = {
        name: {"size": sealed.size, "sha256": sealed.sha256} | ({"parts": sealed.parts} if sealed.parts else {})
        for name, sealed in files.items()
    }
    content = json.dumps({"rankproof_seal": VERSION, "sha256": _digest(files), "files": entries}, indent=1) + "\n"
    if len(content) > limits.JSON_BYTES:  # No later audit could read it.
        what = f"would have {len(content):,} bytes, above rankproof's limit of {rough_size(limits.JSON_BYTES)}"
        raise BeyondLimit(what, NAME)
    return content.encode()


def check_seal(checkpoint: Checkpoint, seal: Seal, scan: Scan, *, whole: bool) -> Iterator[ShardFinding]:
    """`whole` is false when one file of a folder is audited by itself."""
    known = {found.file for found in checkpoint.findings if found.kind != "copied"}
    owners = {sealed.sha256: name for name, sealed in seal.files.items()}
    records, explained = _unchecked(scan), 0
    for name, sealed in seal.files.items():
        digest = scan.digests.get(name)
        if name in known or digest == sealed.sha256 or not (whole or name in checkpoint.members):
            continue
        if digest is None:
            yield finding("missing", f"{name} was sealed, and is missing", file=name)
        elif digest in owners:
            yield finding("misplaced", f"{name} holds what was sealed as {owners[digest]}", file=name)
        else:
            explained += 1
            yield _changed(checkpoint, scan, name, sealed, records[name], explained <= _EXPLAINED)
    for name in sorted(checkpoint.members - seal.files.keys() - known):
        if whole and name.startswith(seal.scope) and os.path.isfile(checkpoint.folder.path / name):
            yield finding("added", f"{name} was not there when the checkpoint was sealed", file=name)


def _changed(
    checkpoint: Checkpoint, scan: Scan, name: str, sealed: Sealed, records: list[Record], closely: bool
) -> ShardFinding:
    size = sizes_of(checkpoint, {name}).get(name, 0)
    summary = f"{name} has changed since it was sealed"
    if size != sealed.size:
        return finding("changed", f"{summary}: it has {size:,} bytes, and had {sealed.size:,}", file=name)
    parts = [sealed.parts[at : at + 8] for at in range(0, len(sealed.parts), 8)]
    pairs = zip(records, parts, strict=True) if len(records) == len(parts) else ()
    wrong = [(record, part) for record, part in pairs if record in scan.crcs and f"{scan.crcs[record]:08x}" != part]
    if not wrong or wrong[0][1].strip("0123456789abcdef"):
        return finding("changed", summary, file=name)
    close = explain(checkpoint, scan, wrong[0][0], int(wrong[0][1], 16), closely=closely and len(wrong) < 8)
    detail = f"{len(wrong):,} of its {len(records):,} shards differ, the first being {close.tensor}{close.range}"
    found = finding("changed", summary, detail, *close.details[:-1], file=name, tensor=close.tensor, box=close.range)
    return replace(found, kind="changed" if close.kind == "corrupt" else close.kind)
