"""Reports as JSON, and the names of the files that single ranks write."""

import re
from pathlib import Path, PurePath

import msgspec

from rankproof.files import save
from rankproof.model.report import Report


def save_report(path: Path, report: Report) -> None:
    save(path, render_json(report))


def render_json(value: object) -> bytes:
    """Encode a report, or a document of one, as `--json` stores it."""
    return msgspec.json.format(msgspec.json.encode(_encodable(msgspec.to_builtins(value))), indent=1) + b"\n"


def _encodable(value: object) -> object:
    """Spell out the lone surrogates of file names that are not UTF-8, which JSON cannot hold."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value


def rank_file(path: Path, rank: int) -> Path:
    """Return NAME.rankN.json, which a rank that cannot reach rank 0 writes in place of NAME.json."""
    return path.with_suffix(f".rank{rank}.json")


def run_name(path: PurePath) -> str:
    """Return the NAME of NAME.json or NAME.rankN.json."""
    return re.sub(r"\.rank\d+$", "", path.stem)
