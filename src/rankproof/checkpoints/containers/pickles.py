"""Reads a pickle as data. A class or function stays a name, and a call stays a record of that call.

The standard unpickler is not used even with stand-ins: a few crafted bytes make it allocate gigabytes for its memo,
or overflow the C stack while it hashes a key.

Every way in which a pickle can be wrong is tested for, and none is left to an IndexError or the like. Any exception
but `Damage` and `BeyondLimit` is therefore a bug here, and is not taken for damage.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.results import BeyondLimit, Damage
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
_OPERANDS = {
    **_TUPLES,
    **dict.fromkeys((_MEMOIZE, _PUT, _LONG_PUT, _PERSISTENT, _POP), 1),
    **dict.fromkeys((_REDUCE, _NEW, _BUILD, _APPEND, _STACK_GLOBAL), 2),
    **dict.fromkeys((_SET_ITEM, _NEW_EX), 3),
}
_STACK_NEEDED = [_OPERANDS.get(op, 0) for op in range(256)]
_TWO_LINES = re.compile(rb"([^\n]*)\n([^\n]*)\n")
_GARBLED = "holds a pickle that is cut short or garbled"


def load(data: bytes, progress: Progress | None = None) -> Pickle:
    """Protocols 2 to 5. An operation that lacks what it needs matches no branch, and is reported as garbled."""
    if not data or data[-1] != _STOP:
        raise Damage(_GARBLED)
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    names: set[Global] = set()
    at = frame_end = 0
    end = len(data)
    while True:
        for _ in range(1 << 14):
            if at >= end or len(stack) < _STACK_NEEDED[op := data[at]]:
                raise Damage(_GARBLED)
            at += 1
            # The commonest come first.
            if op == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif op == _GET and data[at] in memo:
                stack.append(memo[data[at]])
                at += 1
            elif op in _TUPLES:
                count = _TUPLES[op]
                stack[-count:] = [tuple(stack[-count:])]
            elif op in _NUMBERS and at + _NUMBERS[op].size < end:
                stack.append(_NUMBERS[op].unpack_from(data, at)[0])
                at += _NUMBERS[op].size
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == _MARK:
                marks.append(stack)
                stack = []
                if len(marks) > limits.PICKLE_NESTING:
                    raise BeyondLimit(f"holds a pickle nested beyond rankproof's limit of {limits.PICKLE_NESTING:,}")
            elif op in (_REDUCE, _NEW):
                args = stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _DICT:
                stack.append({})
            elif op == _BUILD:
                state = stack.pop()
                if type(stack[-1]) is Call:
                    stack[-1].state = state
            elif op == _SET_ITEMS and marks and marks[-1]:
                items, stack = stack, marks.pop()
                _set_items(stack[-1], items)
            elif op == _LONG_GET and (number := int.from_bytes(data[at : at + 4], "little")) in memo:
                stack.append(memo[number])
                at += 4
            elif op in (_PUT, _LONG_PUT):
                start, at = at, at + (1 if op == _PUT else 4)
                memo[int.from_bytes(data[start:at], "little")] = stack[-1]
            elif op in _COUNTED:
                start = at + _COUNTED[op]
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(_counted(op, data[start:at]))
            elif op in (_TUPLE, _FROZENSET) and marks:
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif op in (_LIST, _SET):
                stack.append([])
            elif op in (_APPENDS, _ADD_ITEMS) and marks and marks[-1]:
                items, stack = stack, marks.pop()
                _extend(stack[-1], items)
            elif op == _APPEND:
                items = [stack.pop()]
                _extend(stack[-1], items)
            elif op == _SET_ITEM:
                items = [stack.pop(-2), stack.pop()]
                _set_items(stack[-1], items)
            elif op == _GLOBAL and (lines := _TWO_LINES.match(data, at)):
                stack.append(Global(_decode(lines[1]), _decode(lines[2])))
                at = lines.end()
                names.add(stack[-1])
            elif op == _STACK_GLOBAL and all(type(word) is str for word in stack[-2:]):
                name, module = stack.pop(), stack.pop()
                stack.append(Global(module, name))
                names.add(stack[-1])
            elif op == _PERSISTENT:
                stack[-1] = Call(None, (stack[-1],))
            elif op == _NEW_EX:
                _, args = stack.pop(), stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _POP:
                stack.pop()
            elif op == _POP_MARK and marks:
                stack = marks.pop()
            elif op == _PROTOCOL and data[at] <= 5:
                at += 1
            elif op == _FRAME and at > frame_end:
                frame_end = at + 8 + int.from_bytes(data[at : at + 8], "little")
                at += 8
            elif op == _STOP and at == end >= frame_end and len(stack) == 1 and not marks:
                return Pickle(stack[0], frozenset(names))
            else:
                raise Damage(f"holds a pickle that is garbled at byte {at - 1:,}")
        if len(stack) > limits.PICKLE_STACK:
            raise BeyondLimit(
                f"holds a pickle with more loose values than rankproof's limit of {limits.PICKLE_STACK:,}"
            )
        if progress:
            progress.update("reading the metadata", min(at, end), end)


def _counted(op: int, content: bytes) -> object:
    if op in _TEXTS:
        return _decode(content)
    return int.from_bytes(content, "little", signed=True) if op in _LONGS else content


def _decode(content: bytes) -> str:
    try:
        return content.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise Damage(_GARBLED) from None


def _call(maker: object, args: object) -> object:
    if type(args) is not tuple or type(maker) not in (Global, Call):
        raise Damage(_GARBLED)
    if type(maker) is Global:
        if maker.name == "Size" and maker.module == "torch":
            return args[0] if args else ()
        if maker.name in ("OrderedDict", "defaultdict") and maker.module == "collections":
            return {}
    return Call(maker, args)


def _extend(target: object, items: list[Any]) -> None:
    if type(target) is list:
        target += items
    elif type(target) is not Call:
        raise Damage(_GARBLED)


def _set_items(target: object, items: list[Any]) -> None:
    if type(target) is dict and not len(items) % 2:
        for place in range(0, len(items), 2):
            if type(items[place]) in (tuple, list, dict):
                _check_key(items[place])
            target[items[place]] = items[place + 1]
    elif type(target) is not Call:
        raise Damage(_GARBLED)


def _check_key(key: object) -> None:
    """Hashing a tuple recurses without a guard, and visits a shared member once for each way to it."""
    parts = [key]
    for part in parts:
        if type(part) in (list, dict):
            raise Damage(_GARBLED)
        parts += part if type(part) is tuple else ()
        if len(parts) > limits.PICKLE_KEY_PARTS:
            raise BeyondLimit(f"holds a pickle with a key beyond rankproof's limit of {limits.PICKLE_KEY_PARTS} parts")
