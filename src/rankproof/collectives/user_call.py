"""Which function takes the place of which op, in a form that other processes and a replay token can follow."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from rankproof.errors import UsageError

SPELLING = "OP=MODULE:FUNCTION, such as all_reduce=my_kernels:fused_sum"


@dataclass(frozen=True)
class UserCall:
    op: str
    module: str
    """A module's name, or the path of its file."""
    name: str
    function: Callable[..., Any] | None = field(default=None, compare=False)
    """The function itself, if this process was given it and need not import it."""
    search_path: tuple[str, ...] = field(default=(), compare=False)
    """Where the process that launched the ranks would look for the module."""

    @classmethod
    def of(cls, op: str, given: object) -> "UserCall":
        """From "module:function", or from the function itself."""
        if callable(given):
            named = given if hasattr(given, "__qualname__") else type(given)
            return cls(op, _home(named.__module__), named.__qualname__, given)
        module, _, name = (part.strip() for part in given.rpartition(":")) if isinstance(given, str) else ("", "", "")
        if not module or not name:
            raise UsageError(f"{given!r} names no function: --call takes {SPELLING}")
        return cls(op, module, name)

    @property
    def target(self) -> str:
        return f"{self.module}:{self.name}"

    def __str__(self) -> str:
        return f"{self.op}={self.target}"

    def for_launch(self) -> "UserCall":
        """The call as it is sent to ranks that we start, which import the function for themselves."""
        if self.function is not None and not self._is_importable():
            raise UsageError(
                f"the ranks cannot import {self.name}: give its name as 'module:function', with the function at "
                "the top level of that module, or call sweep on every rank of a job that is running already"
            )
        return replace(self, function=None, search_path=tuple(map(os.path.abspath, sys.path)))

    def _is_importable(self) -> bool:
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        found: object = reduce(lambda holder, name: getattr(holder, name, None), self.name.split("."), module)
        return found is self.function and self.module != "__main__"


def _home(module: str | None) -> str:
    """What to import for this module. A script, and a test that pytest has loaded by its path, have only their file."""
    name = module or "builtins"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    top = name.partition(".")[0]
    is_on_path = name != "__main__" and any(
        os.path.exists(os.path.join(folder, entry)) for folder in sys.path for entry in (top, f"{top}.py")
    )
    is_in_package = bool(getattr(sys.modules.get(top), "__file__", None)) and top != name
    return name if is_on_path or is_in_package or not file.endswith(".py") else os.path.relpath(file)
