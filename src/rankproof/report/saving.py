"""Writes a command's output files, whole or not at all."""

import os
from pathlib import Path

import msgspec

from rankproof.errors import UsageError
from rankproof.findings import Report


def check_writable(path: Path) -> None:
    """Refuse a bad path before the work, not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def save(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or device, such as /dev/stdout, must not be replaced.
            return
        final = path.resolve()
        draft = final.with_name(f".{final.name[:200]}.{os.getpid()}.part")
        try:
            draft.write_bytes(content)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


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
