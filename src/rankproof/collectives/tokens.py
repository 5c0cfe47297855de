"""Replay tokens: a finding's calls in a few dozen characters that survive a chat window.

Version 1 is `rp1-` and the base 32 of a MessagePack list and its CRC-32. The list is
[backend, ranks, trials, settings], a trial is [calls, seed, serial, *the case's fields] with trailing defaults left
out, and a word in `_WORDS` stands as its index.
Old tokens must keep working: append to `_WORDS` and `_FIELDS`, and never reorder them.
"""

import base64
import binascii
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import MAX_REPEAT
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, LAYOUTS, OPS, PACES, REDUCING_OPS, VALUES, Case

_VERSION = 1
_LONGEST = 20_000
_MOST_RANKS = 1 << 20
_WORDS = """
    mpi gloo nccl mlx-ring mlx-mpi mlx-jaccl mlx-jaccl-ring jax sim
    all_reduce all_gather reduce_scatter broadcast reduce gather scatter all_to_all send_recv
    int32 float32 uint8 bfloat16 float16 int64 float64 int8 int16 uint16 uint32 uint64 bool complex64 complex128
    sum max min prod avg band bor bxor land lor lxor whole full subnormal infinite nan overflow
    contiguous offset unaligned strided column transposed 3d plain blocking
    special runs zeros steady burst burst-overwrite skewed burst-skewed
""".split()
_FIELDS = """
    op dtype count reduce root input_layout output_layout values api mode in_place uneven group pace partner
""".split()
_WORD_FIELDS = frozenset({"op", "dtype", "reduce", "input_layout", "output_layout", "values", "api", "mode", "pace"})
_PLAIN = Case("", "", -1)


@dataclass(frozen=True)
class Replay:
    """What a token holds."""

    backend: str
    ranks: int
    trials: tuple[Trial, ...]
    """The last is the case that failed; any before it lead up to it."""
    settings: dict[str, str] = field(default_factory=dict)
    """What else the run needs, such as the simulator's fault or a forced algorithm."""

    @property
    def calls(self) -> dict[str, str]:
        """The user's functions by op, which are the settings that are named after one."""
        return {op: target for op, target in self.settings.items() if op in OPS}

    @property
    def library_settings(self) -> dict[str, str]:
        return {name: value for name, value in self.settings.items() if name not in OPS}


def encode(replay: Replay) -> str:
    trials = [[trial.calls, trial.seed, trial.serial, *_pack_case(trial.case)] for trial in replay.trials]
    body = msgspec.msgpack.encode([_pack(replay.backend), replay.ranks, trials, replay.settings])
    return f"rp{_VERSION}-{_base32(body + zlib.crc32(body).to_bytes(4))}"


def decode(token: str) -> Replay:
    """Read a token, whatever case, quotes and line breaks it has picked up. Raises `UsageError` if it is not one."""
    match = re.fullmatch(r"rp(\d{1,4})-(.*)", "".join(token[:_LONGEST].split()).strip("'\"`").lower())
    if match is None:
        raise UsageError(f"{token[:60]!r} is not a replay token: one starts with rp{_VERSION}-, and ends trial finding")
    if int(match[1]) != _VERSION:
        raise UsageError(f"this token has version {match[1]}, and this rankproof reads {_VERSION}: mistyped, or newer")
    try:
        packed = base64.b32decode(match[2].upper() + "=" * (-len(match[2]) % 8))
    except (binascii.Error, ValueError):
        packed = b""
    body = packed[:-4]
    if not body or _base32(body + zlib.crc32(body).to_bytes(4)) != match[2]:
        raise UsageError("the token fails its checksum, so it is mistyped or cut short: copy all of it again")
    try:
        backend, ranks, trials, settings = msgspec.msgpack.decode(body)
        fields = {"backend": _unpack(backend), "ranks": ranks, "settings": settings}
        replay = msgspec.convert(fields | {"trials": [_unpack_trial(trial) for trial in trials]}, Replay)
    except (ValueError, TypeError, IndexError, msgspec.MsgspecError) as error:
        raise UsageError(f"the token is from a newer rankproof, or none at all: {error}") from error
    if not (1 <= replay.ranks <= _MOST_RANKS and replay.trials and all(map(_is_sound, replay.trials))):
        raise UsageError("the token names a call that this rankproof does not know: it may be from a newer one")
    return replay


def _base32(packed: bytes) -> str:
    return base64.b32encode(packed).decode().rstrip("=").lower()


def _pack(word: Any) -> Any:
    return _WORDS.index(word) if word in _WORDS else word


def _unpack(word: Any) -> Any:
    return _WORDS[word] if isinstance(word, int) else word


def _pack_case(case: Case) -> list[Any]:
    """A case's fields, without the trailing ones that have their default."""
    kept = 1 + max(index for index, name in enumerate(_FIELDS) if getattr(case, name) != getattr(_PLAIN, name))
    return [_pack(getattr(case, name)) if name in _WORD_FIELDS else getattr(case, name) for name in _FIELDS[:kept]]


def _unpack_trial(packed: list[Any]) -> dict[str, Any]:
    calls, seed, serial, *values = packed
    named = zip(_FIELDS[: len(values)], values, strict=True)
    case = {name: _unpack(value) if name in _WORD_FIELDS else value for name, value in named}
    return {"case": case, "calls": calls, "seed": seed, "serial": serial}


def _is_sound(trial: Trial) -> bool:
    """Whether a decoded trial can be run without breaking an assumption of the code."""
    return (
        1 <= trial.calls <= MAX_REPEAT
        and min(trial.seed, trial.serial) >= 0
        and all(map(_is_sound_case, (trial.case, trial.case.swapped())))
    )


def _is_sound_case(case: Case) -> bool:
    return (
        case.op in OPS
        and case.pace in PACES
        and (case.partner is None or case.pace == "burst")
        and case.dtype in DTYPES
        and case.reduce in (DTYPES[case.dtype].reductions if case.op in REDUCING_OPS else (None,))
        and case.values in VALUES
        and {case.input_layout, case.output_layout} <= set(LAYOUTS)
        and min(case.count, case.root, *(case.group or ())) >= 0
        and (case.group is None or len(set(case.group)) == len(case.group) > 1)
    )
