"""Finds and reads stored reports, and says why when a file is not one."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from rankproof.errors import UsageError
from rankproof.model.report import SCHEMA
from rankproof.report.stored import Document, StoredReport, parse_report
from rankproof.text import natural_order
from rankproof.units import MIB, rough_size

MAX_BYTES = 256 * MIB
# The views recurse into fields that they do not know.
_MAX_DEPTH = 64
_REQUIRED = ("schema", "verdict", "counts", "findings")
_FOREIGN = "is not a rankproof report"


def find_files(paths: Iterable[Path], *, output: Path | None = None) -> list[Path]:
    """List the files to read, each once.

    An earlier merge at `output` is left out of a folder, so that a rerun does not feed on it.
    """
    found: dict[str, Path] = {}
    for path in paths:
        for file in _in_folder(path, output) if os.path.isdir(path) else _with_rank_files(path):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def read_reports(path: Path) -> list[StoredReport]:
    """Read the report in a file; or, if `rankproof report` merged several into it, each of them."""
    document = _decode(path, _read_bytes(path))
    _check_header(path, document)
    try:
        reports = [_parse(document, path)]
        if reports[0].report.command == "report" and "reports" in document:
            reports = [_parse(part, path) for part in msgspec.convert(document["reports"], list[Document])]
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not reports:
        raise UsageError(f"{path} is damaged: it is a merge of no reports")
    return reports


def is_merge(path: Path) -> bool:
    """Whether `rankproof report --json` wrote this file."""
    with suppress(UsageError):
        # One that was interrupted has merged nothing, and is known by its command.
        return os.path.isfile(path) and all(
            "merged_from" in stored.document or stored.report.command == "report" for stored in read_reports(path)
        )
    return False


def _in_folder(folder: Path, output: Path | None) -> list[Path]:
    files = sorted(_walk(folder), key=_natural_order)
    if output is not None and is_merge(output):
        files = [file for file in files if os.path.realpath(file) != os.path.realpath(output)]
    if not files:
        raise UsageError(f"{folder} holds no .json file: write one with a command's --json FILE")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error

    # Hidden entries are other tools' business, such as the ._NAME.json that macOS leaves on a copy.
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if name.lower().endswith(".json") and name[0] != ".")


def _natural_order(path: Path) -> list[str]:
    return natural_order(str(path))


def _with_rank_files(path: Path) -> list[Path]:
    """Add the NAME.rankN.json of ranks that could not reach rank 0. NAME.json is then absent, partial or old."""
    pattern = re.compile(re.escape(path.stem) + r"\.rank\d+\.json")
    try:
        beside = sorted((file for file in path.parent.iterdir() if pattern.fullmatch(file.name)), key=_natural_order)
        if beside and not path.exists():
            return beside
        if beside and all(stored.report.verdict == "pass" for stored in read_reports(path)):
            # A pass has heard from every rank, so the files from before it belong to an earlier run.
            beside = [file for file in beside if file.stat().st_mtime >= path.stat().st_mtime]
    except OSError:
        return [path]
    return [path, *beside]


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so it is read up to the limit.
            if os.fstat(file.fileno()).st_size <= MAX_BYTES and len(content := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return content
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    raise UsageError(f"{path} is larger than {rough_size(MAX_BYTES)}, which is the limit for a report")


def _decode(path: Path, content: bytes) -> Document:
    """Decode a file as people save it: in UTF-8 or UTF-16, with any byte order mark and line ends."""
    encoding = json.detect_encoding(content)
    # A crash or a copy may leave zeros at the end.
    text = content.decode(encoding, "replace").lstrip("\ufeff").rstrip("\0 \t\r\n")
    if not text:
        raise UsageError(f"{path} is empty: the command that was to write it did not finish, or the copy failed")
    if not text.lstrip().startswith("{"):
        raise UsageError(f"{path} {_FOREIGN}: it holds no JSON object; give the file that --json wrote")
    try:
        document: Document = json.loads(text)
        content.decode(encoding)  # Only now, so that a file cut inside a character is called truncated.
        if _depth(document) <= _MAX_DEPTH:
            return document
    except json.JSONDecodeError as error:
        if error.pos == len(text) or not text.endswith("}"):
            raise UsageError(f"{path} is truncated: its JSON breaks off; copy it again, or rerun") from error
        raise UsageError(f"{path} is damaged: its JSON is malformed in line {error.lineno}") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is damaged: it is not UTF-8 or UTF-16 text") from error
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    except RecursionError:
        pass
    raise UsageError(f"{path} {_FOREIGN}: it is nested more than {_MAX_DEPTH} deep")


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _check_header(path: Path, document: Document) -> None:
    schema = document.get("schema")
    if type(schema) is int and schema > SCHEMA:
        writer = f"rankproof {document['version']}" if isinstance(document.get("version"), str) else "rankproof"
        raise UsageError(
            f"{path} has schema {schema}, from a newer {writer}; this release reads schema {SCHEMA}: upgrade rankproof"
        )
    if missing := [f'"{name}"' for name in _REQUIRED if name not in document]:
        raise UsageError(f"{path} {_FOREIGN}: it lacks {', '.join(missing)}")
    if type(schema) is not int or schema != SCHEMA:
        raise UsageError(f"{path} {_FOREIGN}: its schema is {json.dumps(schema)[:40]}, not {SCHEMA}")


def _parse(document: Document, path: Path) -> StoredReport:
    files = msgspec.convert(document.get("merged_from", ()), tuple[str, ...])
    stored = parse_report(document, files or (str(path),))
    if stored.report.verdict == "pass" and stored.report.findings:
        raise UsageError(f"{path} is damaged: its verdict is pass, but it lists findings")
    return stored
