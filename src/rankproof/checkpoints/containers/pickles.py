"""Reads a pickle as data. A class or function stays a name, and a call stays a record of that call.

The standard unpickler is not used even with stand-ins: a few crafted bytes make it allocate gigabytes for its memo,
or overflow the C stack while it hashes a key.

Every way in which a pickle can be wrong is tested for, and none is left to an IndexError or the like. Any exception
but `DamageError` and `BeyondLimit` is therefore a bug here, and is not taken for damage.
"""

import pickle
import re
import struct
from dataclasses import dataclass
from typing import Any

from rankproof.checkpoints import limits
from rankproof.checkpoints.results import BeyondLimit, DamageError
from rankproof.progress import Progress


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a pickle names. It is never imported."""

    module: str
    name: str


@dataclass(slots=True, eq=False, repr=False)
class PickledCall:
    """The object that `maker(*args)` would have made. A persistent id is a call without a maker."""

    maker: Any
    args: tuple[Any, ...]
    state: Any = None

    @property
    def name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


@dataclass(frozen=True, slots=True)
class Pickle:
    """A pickle's value, and every global that it names."""

    value: Any
    names: frozenset[Global]


# Only the opcodes are taken from `pickle`, as integers, which is what indexing bytes gives.
_MEMOIZE = ord(pickle.MEMOIZE)
_BINGET = ord(pickle.BINGET)
_LONG_BINGET = ord(pickle.LONG_BINGET)
_BINPUT = ord(pickle.BINPUT)
_LONG_BINPUT = ord(pickle.LONG_BINPUT)
_MARK = ord(pickle.MARK)
_TUPLE = ord(pickle.TUPLE)
_EMPTY_DICT = ord(pickle.EMPTY_DICT)
_EMPTY_LIST = ord(pickle.EMPTY_LIST)
_EMPTY_SET = ord(pickle.EMPTY_SET)
_FROZENSET = ord(pickle.FROZENSET)
_SETITEM = ord(pickle.SETITEM)
_SETITEMS = ord(pickle.SETITEMS)
_APPEND = ord(pickle.APPEND)
_APPENDS = ord(pickle.APPENDS)
_ADDITEMS = ord(pickle.ADDITEMS)
_REDUCE = ord(pickle.REDUCE)
_NEWOBJ = ord(pickle.NEWOBJ)
_NEWOBJ_EX = ord(pickle.NEWOBJ_EX)
_BUILD = ord(pickle.BUILD)
_BINPERSID = ord(pickle.BINPERSID)
_GLOBAL = ord(pickle.GLOBAL)
_STACK_GLOBAL = ord(pickle.STACK_GLOBAL)
_PROTO = ord(pickle.PROTO)
_FRAME = ord(pickle.FRAME)
_STOP = ord(pickle.STOP)
_POP = ord(pickle.POP)
_POP_MARK = ord(pickle.POP_MARK)

_NUMBERS = {
    ord(pickle.BININT1): struct.Struct("B"),
    ord(pickle.BININT2): struct.Struct("<H"),
    ord(pickle.BININT): struct.Struct("<i"),
    ord(pickle.BINFLOAT): struct.Struct(">d"),
}
_TEXTS = {ord(pickle.SHORT_BINUNICODE): 1, ord(pickle.BINUNICODE): 4, ord(pickle.BINUNICODE8): 8}
_BYTES = {
    ord(pickle.SHORT_BINBYTES): 1,
    ord(pickle.BINBYTES): 4,
    ord(pickle.BINBYTES8): 8,
    ord(pickle.BYTEARRAY8): 8,
    ord(pickle.SHORT_BINSTRING): 1,
    ord(pickle.BINSTRING): 4,
}
_LONGS = {ord(pickle.LONG1): 1, ord(pickle.LONG4): 4}
_COUNTED = _TEXTS | _BYTES | _LONGS
"""The opcodes that are followed by a length and then that many bytes, with the width of that length."""
_CONSTANTS = {
    ord(pickle.NONE): None,
    ord(pickle.NEWTRUE): True,
    ord(pickle.NEWFALSE): False,
    ord(pickle.EMPTY_TUPLE): (),
}
_TUPLES = {ord(pickle.TUPLE1): 1, ord(pickle.TUPLE2): 2, ord(pickle.TUPLE3): 3}
_OPERANDS = {
    **_TUPLES,
    **dict.fromkeys((_MEMOIZE, _BINPUT, _LONG_BINPUT, _BINPERSID, _POP), 1),
    **dict.fromkeys((_REDUCE, _NEWOBJ, _BUILD, _APPEND, _STACK_GLOBAL), 2),
    **dict.fromkeys((_SETITEM, _NEWOBJ_EX), 3),
}
_STACK_NEEDED = [_OPERANDS.get(op, 0) for op in range(256)]
_TWO_LINES = re.compile(rb"([^\n]*)\n([^\n]*)\n")
_NEWEST_PROTOCOL = 5
_OPCODES_PER_CHECK = 1 << 14
"""How often the stack's size is checked and progress is reported. Doing so for each opcode would be slow."""
_GARBLED = "holds a pickle that is cut short or garbled"


def load(data: bytes, progress: Progress | None = None) -> Pickle:
    """Read a pickle of protocol 2 to 5.

    An operation that lacks what it needs matches no branch, and is reported as garbled.
    """
    if not data or data[-1] != _STOP:
        raise DamageError(_GARBLED)
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    names: set[Global] = set()
    at = frame_end = 0
    end = len(data)
    while True:
        for _ in range(_OPCODES_PER_CHECK):
            if at >= end or len(stack) < _STACK_NEEDED[op := data[at]]:
                raise DamageError(_GARBLED)
            at += 1
            # The commonest come first.
            if op == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif op == _BINGET and data[at] in memo:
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
            elif op in (_REDUCE, _NEWOBJ):
                args = stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _EMPTY_DICT:
                stack.append({})
            elif op == _BUILD:
                state = stack.pop()
                if type(stack[-1]) is PickledCall:
                    stack[-1].state = state
            elif op == _SETITEMS and marks and marks[-1]:
                items, stack = stack, marks.pop()
                _set_items(stack[-1], items)
            elif op == _LONG_BINGET and (number := int.from_bytes(data[at : at + 4], "little")) in memo:
                stack.append(memo[number])
                at += 4
            elif op in (_BINPUT, _LONG_BINPUT):
                start, at = at, at + (1 if op == _BINPUT else 4)
                memo[int.from_bytes(data[start:at], "little")] = stack[-1]
            elif op in _COUNTED:
                start = at + _COUNTED[op]
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(_counted(op, data[start:at]))
            elif op in (_TUPLE, _FROZENSET) and marks:
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif op in (_EMPTY_LIST, _EMPTY_SET):
                stack.append([])
            elif op in (_APPENDS, _ADDITEMS) and marks and marks[-1]:
                items, stack = stack, marks.pop()
                _extend(stack[-1], items)
            elif op == _APPEND:
                items = [stack.pop()]
                _extend(stack[-1], items)
            elif op == _SETITEM:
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
            elif op == _BINPERSID:
                stack[-1] = PickledCall(None, (stack[-1],))
            elif op == _NEWOBJ_EX:
                _, args = stack.pop(), stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == _POP:
                stack.pop()
            elif op == _POP_MARK and marks:
                stack = marks.pop()
            elif op == _PROTO and data[at] <= _NEWEST_PROTOCOL:
                at += 1
            elif op == _FRAME and at > frame_end:
                frame_end = at + 8 + int.from_bytes(data[at : at + 8], "little")
                at += 8
            elif op == _STOP and at == end >= frame_end and len(stack) == 1 and not marks:
                return Pickle(stack[0], frozenset(names))
            else:
                raise DamageError(f"holds a pickle that is garbled at byte {at - 1:,}")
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
        raise DamageError(_GARBLED) from None


def _call(maker: object, args: object) -> object:
    """Stand in for a call. Only `torch.Size` and the dict classes become values; any other stays a `PickledCall`."""
    if type(args) is not tuple or type(maker) not in (Global, PickledCall):
        raise DamageError(_GARBLED)
    if type(maker) is Global:
        if maker.name == "Size" and maker.module == "torch":
            return args[0] if args else ()
        if maker.name in ("OrderedDict", "defaultdict") and maker.module == "collections":
            return {}
    return PickledCall(maker, args)


def _extend(target: object, items: list[Any]) -> None:
    if type(target) is list:
        target += items
    elif type(target) is not PickledCall:
        raise DamageError(_GARBLED)


def _set_items(target: object, items: list[Any]) -> None:
    if type(target) is dict and not len(items) % 2:
        for place in range(0, len(items), 2):
            if type(items[place]) in (tuple, list, dict):
                _check_key(items[place])
            target[items[place]] = items[place + 1]
    elif type(target) is not PickledCall:
        raise DamageError(_GARBLED)


def _check_key(key: object) -> None:
    """Refuse a dict key that cannot be hashed, or not cheaply.

    Hashing a tuple recurses without a guard, and visits a shared member once for each way to it.
    """
    parts = [key]
    for part in parts:
        if type(part) in (list, dict):
            raise DamageError(_GARBLED)
        parts += part if type(part) is tuple else ()
        if len(parts) > limits.PICKLE_KEY_PARTS:
            raise BeyondLimit(f"holds a pickle with a key beyond rankproof's limit of {limits.PICKLE_KEY_PARTS} parts")
