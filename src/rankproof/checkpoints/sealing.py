"""The seal: a manifest of digests, which shows what the formats themselves cannot."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rankproof.checkpoints import limits, naming
from rankproof.checkpoints.checks.contents import MOST_EXPLAINED, explain
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.description import Checkpoint, Record
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.checkpoints.stream.scan import Scan
from rankproof.errors import UsageError
from rankproof.model.audit import ShardFinding
from rankproof.text import natural_order, some
from rankproof.units import rough_size

NAME = "rankproof.seal.json"
VERSION = 1
_CRC_DIGITS = 8
_FEW_DAMAGED = 8
"""With this many changed shards, a file was rewritten, and no flipped bit or run of zeros is looked for."""


@dataclass(frozen=True)
class SealedFile:
    """What a seal records of one file."""

    size: int
    sha256: str
    parts: str
    """The CRC32 of each record that has none of its own, in the file's order. They only help to name what changed."""


@dataclass(frozen=True)
class Seal:
    """A seal's entries, by name relative to the checkpoint's folder."""

    files: dict[str, SealedFile]
    has_every_file: bool
    """False for one that covers only the shards and their metadata."""
    scope: str = ""
    """The subfolder that it speaks for."""


def find_seal(checkpoint: Checkpoint) -> Seal | None:
    """Read the seal that covers a checkpoint, if there is one. A damaged seal becomes a finding.

    DeepSpeed's checkpoint has two folders, the step's and the one above, and either may have been sealed.
    """
    folder, home = checkpoint.folder, checkpoint.home
    try:
        if folder.has(NAME):
            return _read_seal(folder, NAME)
        if home and folder.has(home + NAME):
            seal = _read_seal(folder, home + NAME)
            return replace(seal, files={home + name: sealed for name, sealed in seal.files.items()}, scope=home)
        if (
            checkpoint.format is not None
            and checkpoint.format.may_be_sealed_above
            and folder.has(above := f"../{NAME}")
        ):
            prefix = f"{folder.store.resolve().name}/"
            seal = _read_seal(folder, above)
            own = {name.removeprefix(prefix): sealed for name, sealed in seal.files.items() if name.startswith(prefix)}
            return replace(seal, files=own) if own else None
    except DamageError as damage:
        checkpoint.findings.append(finding("seal", f"{NAME} {damage.what}", file=NAME))
    except BeyondLimit as limit:
        checkpoint.stop_at(BeyondLimit(limit.what, NAME))
    return None


def _read_seal(folder: Folder, name: str) -> Seal:
    content = values.read_json(folder, name)
    version = values.whole(content.get("rankproof_seal"), "version")
    if version > VERSION:
        raise UsageError(f"{folder.location / name} is a seal of version {version}, which needs a newer rankproof")
    files = {
        check_name(file): SealedFile(
            values.take(entry, "size", int),
            values.take(entry, "sha256", str),
            values.expect(entry.get("parts", ""), str, "parts"),
        )
        for file, entry in values.take(content, "files", dict).items()
    }
    if version != VERSION or content.get("sha256") != _digest(files):
        raise DamageError("does not match its own digest, so it has been changed")
    return Seal(files, content.get("every_file") is True)


def _digest(files: dict[str, SealedFile]) -> str:
    """The seal's digest of its own entries, which tells a damaged seal from damaged files."""
    rows = sorted((name, sealed.size, sealed.sha256, sealed.parts) for name, sealed in files.items())
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _records_without_crc(scan: Scan) -> dict[str, list[Record]]:
    """Each file's records that have no CRC of their own, in the order in which `parts` lists them."""
    records: dict[str, list[Record]] = defaultdict(list)
    for record in scan.holds:
        if record.crc is None and not (record.wrapping and record.wrapping.held):
            records[record.file].append(record)
    for held in records.values():
        held.sort(key=lambda record: ((record.wrapping or record).start, record.start, record.label))
    return records


def encode_seal(sizes: dict[str, int], scan: Scan) -> bytes:
    """The content of a seal for the files in `sizes`, whose digests `scan` has taken."""
    records = _records_without_crc(scan)
    files = {
        name: SealedFile(size, scan.digests[name], "".join(f"{scan.crcs[record]:08x}" for record in records[name]))
        for name, size in sizes.items()
    }
    entries = {
        name: {"size": sealed.size, "sha256": sealed.sha256} | ({"parts": sealed.parts} if sealed.parts else {})
        for name, sealed in files.items()
    }
    fields = {"rankproof_seal": VERSION, "every_file": True, "sha256": _digest(files), "files": entries}
    content = json.dumps(fields, indent=1) + "\n"
    if len(content) > limits.JSON_BYTES:  # No later audit could read it.
        what = f"would have {len(content):,} bytes, above rankproof's limit of {rough_size(limits.JSON_BYTES)}"
        raise BeyondLimit(what, NAME)
    return content.encode()


def check_seal(checkpoint: Checkpoint, seal: Seal, scan: Scan, *, whole: bool) -> Iterator[ShardFinding]:
    """Findings for files that are changed, missing or added since the seal, unless already reported.

    `whole` is false when one file of a folder is audited by itself.
    """
    known = {
        prefix + found.file for prefix, part in checkpoint.tree() for found in part.findings if found.kind != "copied"
    }
    owners = {sealed.sha256: name for name, sealed in seal.files.items()}
    records, explained = _records_without_crc(scan), 0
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
            yield _changed(checkpoint, scan, name, sealed, records[name], explained <= MOST_EXPLAINED)
    if whole:
        yield from _check_added(checkpoint, seal, known)


def _check_added(checkpoint: Checkpoint, seal: Seal, known: set[str]) -> Iterator[ShardFinding]:
    """A file that was added fails if a loader would read it. Any other is only named as not covered."""
    weights = {prefix + name for prefix, part in checkpoint.tree() for name in part.members}
    uncovered = []
    for name in sorted(checkpoint.files() - seal.files.keys() - known, key=natural_order):
        is_loaded = name in weights or naming.is_loaded(name.rpartition("/")[2])
        would_be_sealed = name in checkpoint.members or (seal.has_every_file and is_loaded)
        if not would_be_sealed or not name.startswith(seal.scope):
            uncovered.append(name)
        elif checkpoint.folder.is_file(name):
            yield finding("added", f"{name} was not there when the checkpoint was sealed", file=name)
    if uncovered:
        checkpoint.notes.append(f"the seal does not cover {some(uncovered)}; sealing again would")


def _changed(
    checkpoint: Checkpoint, scan: Scan, name: str, sealed: SealedFile, records: list[Record], closely: bool
) -> ShardFinding:
    """The finding for a file whose digest differs, which names the first changed shard if the sealed CRCs allow."""
    size = checkpoint.folder.sizes([name]).get(name, 0)
    summary = f"{name} has changed since it was sealed"
    if size != sealed.size:
        return finding("changed", f"{summary}: it has {size:,} bytes, and had {sealed.size:,}", file=name)
    parts = [sealed.parts[at : at + _CRC_DIGITS] for at in range(0, len(sealed.parts), _CRC_DIGITS)]
    pairs = zip(records, parts, strict=True) if len(records) == len(parts) else ()
    wrong = [(record, part) for record, part in pairs if record in scan.crcs and f"{scan.crcs[record]:08x}" != part]
    if not wrong or wrong[0][1].strip("0123456789abcdef"):
        return finding("changed", summary, file=name)
    record, crc = wrong[0]
    cause = explain(checkpoint, scan, record, int(crc, 16), closely=closely and len(wrong) < _FEW_DAMAGED)
    detail = f"{len(wrong):,} of its {len(records):,} shards differ, the first being {cause.tensor}{cause.box}"
    found = finding("changed", summary, detail, *cause.evidence, file=name, tensor=cause.tensor, box=cause.box)
    # The kind is made exact afterwards, so that the advice stays that for a broken seal.
    return replace(found, kind=cause.kind or "changed")
