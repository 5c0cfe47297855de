"""Values as MessagePack, with every bit and type kept. Unlike a pickle, a message cannot run code."""

from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
from msgspec import msgpack

from rankproof.aggregate.values import as_array, objects
from rankproof.errors import UsageError
from rankproof.typechecks import brief

_INTEGER, _FRACTION, _COMPLEX, _TUPLE, _DICT, _ARRAY, _SCALAR = range(7)
_NATIVE = frozenset({type(None), bool, float, str, bytes})


def encode(value: Any) -> bytes:
    return msgpack.encode(_pack(value))


def decode(message: Any) -> Any:
    return msgpack.decode(message, ext_hook=_unpack)


def _pack(value: Any) -> Any:
    """A value in the types that MessagePack has, with an extension type for each that it would change."""
    if type(value) in _NATIVE or (type(value) is int and -(2**63) <= value < 2**63):
        return value
    if isinstance(value, list):
        return [_pack(item) for item in value]
    if isinstance(value, dict):
        return msgpack.Ext(_DICT, encode(list(value.items())))
    if isinstance(value, tuple):
        return msgpack.Ext(_TUPLE, encode(list(value)))
    if isinstance(value, int):
        return msgpack.Ext(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if isinstance(value, Fraction):
        return msgpack.Ext(_FRACTION, encode([value.numerator, value.denominator]))
    if type(value) is complex:
        return msgpack.Ext(_COMPLEX, encode([value.real, value.imag]))
    if hasattr(value, "shape") and not (array := as_array(value, "a value")).dtype.names:
        content = list(array.flat) if array.dtype == object else array.tobytes()
        dtype = array.dtype.name if hasattr(ml_dtypes, array.dtype.name) else array.dtype.str
        return msgpack.Ext(_SCALAR if isinstance(value, np.generic) else _ARRAY, encode([dtype, array.shape, content]))
    raise UsageError(f"{brief(value)} cannot be sent to other ranks: use numbers, strings, lists, tuples or arrays")


def _unpack(code: int, content: memoryview) -> Any:
    if code == _INTEGER:
        return int.from_bytes(content, "little", signed=True)
    parts = decode(content)
    if code in (_TUPLE, _DICT):
        return tuple(parts) if code == _TUPLE else dict(parts)
    if code in (_FRACTION, _COMPLEX):
        return Fraction(*parts) if code == _FRACTION else complex(*parts)
    dtype, shape, items = parts
    array = (objects(items) if isinstance(items, list) else np.frombuffer(bytearray(items), dtype)).reshape(shape)
    return array[()] if code == _SCALAR else array
