"""Finds and reads stored reports, and says why when a file is not one."""

import codecs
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
from rankproof.units import KIB, MIB, rough_size

MAX_BYTES = 256 * MIB
_MAX_DEPTH = 64
_REQUIRED = ("schema", "verdict", "counts", "findings")
_FOREIGN = "is not a rankproof report"


def find_files(paths: Iterable[Path], *, output: Path | None = None) -> list[Path]:
    """Each file once. An earlier merge at `output` is left out of a folder, so that a rerun does not feed on it."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _in_folder(path, output) if os.path.isdir(path) else _with_rank_files(path):
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def read_reports(path: Path) -> list[StoredReport]:
    """The report in a file; or, if `rankproof report` merged several into it, each of them."""
    document = _decode(path, _read_text(path))
    _check_header(path, document)
    try:
        reports = [_parse(document, path)]
        if reports[0].command == "report":
            reports = [_parse(part, path) for part in msgspec.convert(document.get("reports"), list[Document])]
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not reports:
        raise UsageError(f"{path} is damaged: it is a merge of no reports")
    return reports


def is_merge(path: Path) -> bool:
    """Whether `rankproof report --json` wrote this file."""
    with suppress(UsageError):
        return path.is_file() and all("merged_from" in report.document for report in read_reports(path))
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
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _with_rank_files(path: Path) -> list[Path]:
    """Ranks that cannot reach rank 0 write NAME.rankN.json, and then NAME.json is absent, partial or an old one."""
    pattern = re.compile(re.escape(path.stem) + r"\.rank\d+\.json")
    try:
        beside = sorted((file for file in path.parent.iterdir() if pattern.fullmatch(file.name)), key=_natural_order)
        if beside and not path.exists():
            return beside
        if beside and all(report.verdict == "pass" for report in read_reports(path)):
            # A pass has heard from every rank, so the files from before it belong to an earlier run.
            beside = [file for file in beside if file.stat().st_mtime >= path.stat().st_mtime]
    except OSError:
        return [path]
    return [path, *beside]


def _read_text(path: Path) -> str:
    too_large = UsageError(f"{path} is larger than {rough_size(MAX_BYTES)}, which is the limit for a report")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise too_large
            content = file.read(4 * KIB)
            encoding = json.detect_encoding(content)
            if content.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")[:1] not in ("{", ""):
                raise UsageError(f"{path} {_FOREIGN}: it holds no JSON object; give the file that --json wrote")
            content += file.read(MAX_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise too_large
    try:
        # Incremental, so that a file cut inside a character is called truncated like any other.
        return codecs.getincrementaldecoder(encoding)().decode(content).lstrip("\ufeff")
    except UnicodeError as error:
        raise UsageError(f"{path} is damaged: it is not UTF-8 or UTF-16 text ({error})") from error


def _decode(path: Path, text: str) -> Document:
    if not text.strip():
        raise UsageError(f"{path} is empty: the command that was to write it did not finish, or the copy failed")
    content = text.rstrip("\0 \t\r\n").encode()
    try:
        document = msgspec.json.decode(content, type=dict)
    except RecursionError:
        raise UsageError(f"{path} {_FOREIGN}: it is nested more than {_MAX_DEPTH} deep") from None
    except msgspec.DecodeError as error:
        place = re.search(r" \(byte (\d+)\)", str(error))
        if "truncated" in str(error) or (place and int(place[1]) >= len(content) - 1 and content[-1:] != b"}"):
            raise UsageError(f"{path} is truncated: its JSON breaks off; copy it again, or rerun") from error
        line = content.count(b"\n", 0, int(place[1])) + 1 if place else 0
        reason = str(error).replace(place[0], f" in line {line}") if place else error
        raise UsageError(f"{path} is damaged: {reason}") from error
    if _is_too_deep(document):
        raise UsageError(f"{path} {_FOREIGN}: it is nested more than {_MAX_DEPTH} deep")
    return document


def _is_too_deep(document: Document) -> bool:
    level: list[Document | list[object]] = [document]
    for _ in range(_MAX_DEPTH):
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]
    return bool(level)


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
    report = parse_report(document, files or (str(path),))
    if report.verdict == "pass" and report.findings:
        raise UsageError(f"{path} is damaged: its verdict is pass, but it lists findings")
    return report
