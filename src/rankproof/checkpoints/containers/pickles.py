"""Reads a pickle as data. A class or function stays a name, and a call stays a record of that call.

The standard unpickler is not used even with stand-ins: a few crafted bytes make it allocate gigabytes for its memo,
or overflow the C stack while it hashes a key.

Every way in which a pickle can be wrong is tested for, and none is left to an IndexError or the like. Any exception
but `DamageError` and `BeyondLimit` is therefore a bug here, and is not taken for damage.
"""

import pickle
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankproof.checkpoints import limits
from rankproof.checkpoints.folder import ReadAt
from rankproof.checkpoints.results import BeyondLimit, DamageError
from rankproof.progress import Progress
from rankproof.units import KIB, MIB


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
    items: dict[Any, Any] | list[Any] | None = None
    """What was put into it, if it is a subclass of dict or list."""

    @property
    def name(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


@dataclass(frozen=True, slots=True)
class Pickle:
    """A pickle's value, every global that it names, its persistent ids, and its length in bytes."""

    value: Any
    names: frozenset[Global]
    references: list[Any]
    length: int


Condensers = Mapping[str, Callable[[PickledCall], object]]
"""By the name of a class, a function that gives a smaller stand-in for each finished object of it."""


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
_WINDOW = MIB
"""How much of a pickle is in memory at a time."""
_LONGEST_OPERATION = 4 * KIB
"""The window moves on while this much is left, which holds any opcode but a long string."""
_GARBLED = "holds a pickle that is cut short or garbled"


def load(data: bytes) -> Pickle:
    """Read a pickle of protocol 2 to 5."""
    return read_pickle(lambda start, length: data[start : start + length], len(data))


def has_end(read: ReadAt, size: int) -> bool:
    return size > 0 and read(size - 1, 1) == pickle.STOP


def read_pickle(
    read: ReadAt,
    size: int,
    *,
    is_followed: bool = False,
    condensers: Condensers | None = None,
    progress: Progress | None = None,
) -> Pickle:
    """Read the pickle that takes `size` bytes, or only the first of them if it `is_followed` by other data.

    An operation that lacks what it needs matches no branch, and is reported as garbled.
    """
    if not is_followed and not has_end(read, size):
        raise DamageError(_GARBLED)
    recalled = _find_recalled(read, size) if condensers and size > _WINDOW else None
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    names: set[Global] = set()
    references = []
    # `data` is the window, and starts at byte `base`. `at`, `end` and `move_at` count within it.
    data = b""
    base = at = end = move_at = frame_end = memoized = 0
    while True:
        for _ in range(_OPCODES_PER_CHECK):
            if at >= move_at:
                base, at = base + at, 0
                if base >= size:
                    raise DamageError(_GARBLED)
                move_at = end = min(_WINDOW, size - base)
                data = read(base, end) + b"\0"  # So that the last opcode's operand can be looked at.
                if base + end < size:
                    move_at -= _LONGEST_OPERATION
            if len(stack) < _STACK_NEEDED[op := data[at]]:
                raise DamageError(_GARBLED)
            at += 1
            # The commonest come first.
            if op == _MEMOIZE:
                if recalled is None or recalled[memoized]:
                    memo[memoized] = stack[-1]
                memoized += 1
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
                    if condensers and (condense := condensers.get(stack[-1].name)):
                        stack[-1] = condense(stack[-1])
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
                if base + at > size:
                    raise DamageError(_GARBLED)
                limits.check_size("one string", at - start, limits.PICKLE_BYTES)
                stack.append(_counted(op, data[start:at] if at <= end else read(base + start, at - start)))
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
                references.append(stack[-1])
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
            elif op == _FRAME and base + at > frame_end:
                frame_end = base + at + 8 + int.from_bytes(data[at : at + 8], "little")
                at += 8
            elif op == _STOP and (is_followed or base + at == size) and base + at >= frame_end and len(stack) == 1:
                if marks:
                    raise DamageError(_GARBLED)
                return Pickle(stack[0], frozenset(names), references, base + at)
            else:
                raise DamageError(f"holds a pickle that is garbled at byte {base + at - 1:,}")
        if len(stack) > limits.PICKLE_STACK:
            raise BeyondLimit(
                f"holds a pickle with more loose values than rankproof's limit of {limits.PICKLE_STACK:,}"
            )
        if progress:
            progress.update("reading the metadata", min(base + at, size), size)


def _find_recalled(read: ReadAt, size: int) -> memoryview:
    """For each number in the memo, whether the pickle may ask for that object again.

    Pickle memoizes every object and recalls few, so a full memo would keep everything alive that has been condensed.
    Any byte that looks like the opcode for a recall is taken for one, which errs only by keeping too much.
    """
    recalled = np.zeros(size, np.bool_)
    recalled[:256] = True  # These are recalled by another opcode.
    for start in range(0, size, _WINDOW):
        window = read(start, min(_WINDOW + 4, size - start))
        if len(window) > 4:
            operands = np.ndarray((len(window) - 4,), "<u4", window, 1, (1,))
            numbers = operands[np.frombuffer(window, np.uint8)[:-4] == _LONG_BINGET]
            recalled[numbers[numbers < size]] = True
    return recalled.data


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
            return _from_pairs(args[0]) if args and type(args[0]) is list else {}
    return PickledCall(maker, args)


def _from_pairs(pairs: list[Any]) -> dict[Any, Any]:
    """Python 2 pickled an ordered dict as the list of its items."""
    made: dict[Any, Any] = {}
    for pair in pairs:
        if type(pair) not in (list, tuple):
            raise DamageError(_GARBLED)
        _set_items(made, list(pair))
    return made


def as_text(value: object) -> str | None:
    """A pickled string, which Python 2 wrote as bytes. None for anything else."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def _extend(target: object, items: list[Any]) -> None:
    if isinstance(call := target, PickledCall):
        target = call.items = call.items or []
    if type(target) is not list:
        raise DamageError(_GARBLED)
    target += items


def _set_items(target: object, items: list[Any]) -> None:
    if isinstance(call := target, PickledCall):
        target = call.items = call.items or {}
    if type(target) is not dict or len(items) % 2:
        raise DamageError(_GARBLED)
    for place in range(0, len(items), 2):
        if type(items[place]) in (tuple, list, dict):
            _check_key(items[place])
        target[items[place]] = items[place + 1]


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
