"""Reads from the user's source whether a script that asks for a GPU insists on one, or can do without.

`torch.cuda.is_available()` must be true in `assert torch.cuda.is_available()`, and stay false in
`"cuda" if torch.cuda.is_available() else "cpu"`. Only the code around the call tells them apart.
"""

import ast
import linecache
import opcode
import re
import warnings
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from types import CodeType, FrameType

from rankproof.interception.sites import origin

_DEVICE_NAME = re.compile(r"'(cuda|cpu)\b")
_EXITS = frozenset("exit quit _exit abort".split())

Position = tuple[int, int]
"""The line and column at which an expression ends. Where it starts is not kept for a call of several lines."""


@dataclass(frozen=True)
class _Guard:
    """An `assert`, or an `if` with a branch that gives up."""

    test: ast.expr
    refusals: list[ast.stmt]


@dataclass
class _Outline:
    guards: list[_Guard] = field(default_factory=list)
    choices: list[ast.expr] = field(default_factory=list)
    """The expressions whose truth is tested."""
    results: list[ast.Assign | ast.AnnAssign | ast.Return] = field(default_factory=list)
    called: set[Position] = field(default_factory=set)


def is_being_called(frame: FrameType) -> bool:
    """Whether the attribute that a frame is looking up is about to be called."""
    return _position(frame.f_code, frame.f_lasti) in _outline(frame.f_code.co_filename).called


def is_choice(frame: FrameType) -> bool:
    """Whether the truth of the value that a frame is computing picks a branch."""
    position = _position(frame.f_code, frame.f_lasti)
    return any(_holds(test, position) for test in _outline(frame.f_code.co_filename).choices)


def is_demand(frame: FrameType) -> bool:
    """Whether a guard tests the value that a frame is computing: at once, by a variable, or in the frame's caller."""
    if _in_guard(frame):
        return True
    outline, position = _outline(frame.f_code.co_filename), _position(frame.f_code, frame.f_lasti)
    result = next((result for result in outline.results if _holds(result, position)), None)
    if result is None:
        return False
    targets = {ast.unparse(node) for node in ast.walk(result) if isinstance(getattr(node, "ctx", None), ast.Store)}
    tests = [guard.test for guard in outline.guards if targets & _variables(guard.test)]
    # A variable that is set by a choice holds a device, and guards test those for many other reasons.
    if any(isinstance(node, ast.IfExp) for node in ast.walk(result)):
        return any(_DEVICE_NAME.search(ast.unparse(test)) for test in tests)
    if tests:
        return True
    return frame.f_back is not None and origin(frame.f_back) == "user" and _in_guard(frame.f_back)


def failed_test(code: CodeType, instruction: int) -> str:
    """The test of the guard that gives up at this instruction, or "" if none does."""
    outline, position = _outline(code.co_filename), _position(code, instruction)
    for guard in outline.guards:
        if any(_gives_up_at(refusal, code, instruction, position) for refusal in guard.refusals):
            return ast.unparse(guard.test)
    return ""


def _gives_up_at(refusal: ast.stmt, code: CodeType, instruction: int, position: Position) -> bool:
    # An exception in the test of an `assert` is not its failure.
    raises = code.co_code[instruction] == opcode.opmap["RAISE_VARARGS"]
    return _holds(refusal, position) and (raises or isinstance(refusal, ast.Expr))


def _in_guard(frame: FrameType) -> bool:
    position = _position(frame.f_code, frame.f_lasti)
    return any(_holds(guard.test, position) for guard in _outline(frame.f_code.co_filename).guards)


def _variables(test: ast.expr) -> set[str]:
    return {ast.unparse(node) for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute)}


@cache
def _position(code: CodeType, instruction: int) -> Position:
    _, line, _, column = next(islice(code.co_positions(), instruction // 2, None))
    return line or 0, column or 0


def _end(node: ast.expr | ast.stmt) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _holds(node: ast.expr | ast.stmt, position: Position) -> bool:
    return (node.lineno, node.col_offset) < position <= _end(node)


@cache
def _outline(path: str) -> _Outline:
    outline = _Outline()
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them once.
            tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return outline
    for node in ast.walk(tree):
        match node:
            case ast.Assert():
                outline.guards.append(_Guard(node.test, [node]))
            case ast.If() if refusals := _refusals(node):
                outline.guards.append(_Guard(node.test, refusals))
            case ast.If() | ast.IfExp():
                outline.choices.append(node.test)
            case ast.BoolOp():
                outline.choices += node.values[:-1]
            case ast.Assign() | ast.AnnAssign() | ast.Return():
                outline.results.append(node)
            case ast.Call(func=ast.Attribute()):
                outline.called.add(_end(node.func))
    return outline


def _refusals(choice: ast.If) -> list[ast.stmt]:
    """The statements by which the branches of an `if` give up."""
    found = []
    for branch in (choice.body, choice.orelse):
        match branch:
            case [ast.If() as other] if branch is choice.orelse:
                found += _refusals(other)
            case [*_, ast.Raise()]:
                found.append(branch[-1])
            case [*_, ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name)))] if name in _EXITS:
                found.append(branch[-1])
            case [*_, ast.Expr(ast.Call()), ast.Return(None)]:  # It says why, and returns.
                found.append(branch[-1])
    return found
