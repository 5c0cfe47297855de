"""Writes a command's output files, whole or not at all."""

from pathlib import Path

import msgspec

from rankproof.files import save
from rankproof.model.report import Report


def save_report(path: Path, report: Report) -> None:
    save_json(path, msgspec.to_builtins(report))


def save_json(path: Path, document: object) -> None:
    save(path, msgspec.json.format(msgspec.json.encode(_encodable(document)), indent=1) + b"\n")


def _encodable(value: object) -> object:
    """File names that are not UTF-8 reach us with lone surrogates, which JSON cannot hold."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value
