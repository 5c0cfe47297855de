"""Reads a pickle as data. A class or function stays a name, and a call stays a record of that call.

The standard unpickler is not used even with stand-ins: a few crafted bytes make it allocate gigabytes for its memo,
or overflow the C stack while it hashes a key.
"""

import struct
from dataclasses import dataclass
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.results import Damage
from rankproof.progress import Progress


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """The object that `maker(*args)` would have made. A persistent id is a call without a maker."""

    maker: Any
    args: tuple[Any, ...]
    state: Any = None

    @property
    def name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


@dataclass(frozen=True, slots=True)
class Pickle:
    value: Any
    names: frozenset[Global]


_NUMBERS = {
    ord(code): struct.Struct(layout) for code, layout in {"K": "B", "M": "<H", "J": "<i", "G": ">d"}.items()
}  # fmt: skip
_TEXTS = {0x8C: 1, ord("X"): 4, 0x8D: 8}
_BYTES = {ord("C"): 1, ord("B"): 4, 0x8E: 8, 0x96: 8, ord("U"): 1, ord("T"): 4}
_LONGS = {0x8A: 1, 0x8B: 4}
_COUNTED = _TEXTS | _BYTES | _LONGS
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_TUPLES = {0x85: 1, 0x86: 2, 0x87: 3}
_MEMOIZE, _GET, _LONG_GET, _PUT, _LONG_PUT = 0x94, *b"hjqr"
_MARK, _TUPLE, _DICT, _LIST, _SET, _FROZENSET = *b"(t}]", 0x8F, 0x91
_SET_ITEM, _SET_ITEMS, _APPEND, _APPENDS, _ADD_ITEMS = *b"suae", 0x90
_REDUCE, _NEW, _NEW_EX, _BUILD, _PERSISTENT = ord("R"), 0x81, 0x92, *b"bQ"
_GLOBAL, _STACK_GLOBAL, _PROTOCOL, _FRAME, _STOP, _POP, _POP_MARK = ord("c"), 0x93, 0x80, 0x95, *b".01"
_LARGEST_KEY = 256


def load(content: bytes, progress: Progress | None = None) -> Pickle:
    """Protocols 2 to 5."""
    try:
        return _run(content, progress)
    except (IndexError, KeyError, ValueError, TypeError, struct.error):
        raise Damage("holds a pickle that is cut short or garbled") from None


def _run(data: bytes, progress: Progress | None) -> Pickle:
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    names: set[Global] = set()
    at = frame_end = 0
    while True:
        for _ in range(1 << 14):
            op = data[at]
            at += 1
            # The commonest come first.
            if op == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif op == _GET:
                stack.append(memo[data[at]])
                at += 1
            elif op in _TUPLES:
                count = _TUPLES[op]
                if len(stack) < count:
                    raise IndexError
                stack[-count:] = [tuple(stack[-count:])]
            elif op in _NUMBERS:
                stack.append(_NUMBERS[op].unpack_from(data, at)[0])
                at += _NUMBERS[op].size
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == _MARK:
                marks.append(stack)
                stack = []
                if len(marks) > limits.NESTING:
                    raise Damage(f"holds a pickle nested more than the limit of {limits.NESTING:,} deep")
            elif op in (_REDUCE, _NEW):
                args = stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _DICT:
                stack.append({})
            elif op == _BUILD:
                state = stack.pop()
                if type(stack[-1]) is Call:
                    stack[-1].state = state
            elif op == _SET_ITEMS:
                items, stack = stack, marks.pop()
                _set_items(stack[-1], items)
            elif op == _LONG_GET:
                stack.append(memo[int.from_bytes(data[at : at + 4], "little")])
                at += 4
            elif op in (_PUT, _LONG_PUT):
                start, at = at, at + (1 if op == _PUT else 4)
                memo[int.from_bytes(data[start:at], "little")] = stack[-1]
            elif op in _COUNTED:
                start = at + _COUNTED[op]
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(_counted(op, data[start:at]))
            elif op in (_TUPLE, _FROZENSET):
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif op in (_LIST, _SET):
                stack.append([])
            elif op in (_APPENDS, _ADD_ITEMS):
                items, stack = stack, marks.pop()
                _extend(stack[-1], items)
            elif op == _APPEND:
                items = [stack.pop()]
                _extend(stack[-1], items)
            elif op == _SET_ITEM:
                items = [stack.pop(-2), stack.pop()]
                _set_items(stack[-1], items)
            elif op == _GLOBAL:
                start, at = at, data.index(b"\n", data.index(b"\n", at) + 1) + 1
                stack.append(Global(*data[start : at - 1].decode().split("\n")))
                names.add(stack[-1])
            elif op == _STACK_GLOBAL:
                name, module = stack.pop(), stack.pop()
                if type(name) is not str or type(module) is not str:
                    raise TypeError
                stack.append(Global(module, name))
                names.add(stack[-1])
            elif op == _PERSISTENT:
                stack[-1] = Call(None, (stack[-1],))
            elif op == _NEW_EX:
                _, args = stack.pop(), stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _POP:
                stack.pop()
            elif op == _POP_MARK:
                stack = marks.pop()
            elif op == _PROTOCOL and data[at] <= 5:
                at += 1
            elif op == _FRAME and at > frame_end:
                frame_end = at + 8 + int.from_bytes(data[at : at + 8], "little")
                at += 8
            elif op == _STOP and at == len(data) >= frame_end and len(stack) == 1 and not marks:
                return Pickle(stack[0], frozenset(names))
            else:
                raise Damage(f"holds a pickle that is garbled at byte {at - 1:,}")
        if len(stack) > limits.PICKLE_STACK:
            raise Damage(f"holds a pickle with more than the limit of {limits.PICKLE_STACK:,} loose values")
        if progress:
            progress.update("reading the metadata", at, len(data))


def _counted(op: int, content: bytes) -> object:
    if op in _TEXTS:
        return content.decode(errors="surrogatepass")
    return int.from_bytes(content, "little", signed=True) if op in _LONGS else content


def _call(maker: object, args: object) -> object:
    if type(args) is not tuple or type(maker) not in (Global, Call):
        raise TypeError
    if type(maker) is Global:
        if maker.name == "Size" and maker.module == "torch":
            return args[0]
        if maker.name in ("OrderedDict", "defaultdict") and maker.module == "collections":
            return {}
    return Call(maker, args)


def _extend(target: object, items: list[Any]) -> None:
    if type(target) is list:
        target += items
    elif type(target) is not Call:
        raise TypeError


def _set_items(target: object, items: list[Any]) -> None:
    if type(target) is dict and not len(items) % 2:
        for place in range(0, len(items), 2):
            if type(items[place]) is tuple:
                _check_key(items[place])
            target[items[place]] = items[place + 1]
    elif type(target) is not Call:
        raise TypeError


def _check_key(key: tuple[Any, ...]) -> None:
    """Hashing a tuple recurses without a guard, and visits a shared member once for each way to it."""
    parts = [key]
    for part in parts:
        parts += part if type(part) is tuple else ()
        if len(parts) > _LARGEST_KEY:
            raise Damage(f"holds a pickle with a key of more than the limit of {_LARGEST_KEY} parts")
