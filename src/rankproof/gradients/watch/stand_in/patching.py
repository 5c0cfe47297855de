"""Replaces torch's functions in ways that torch itself does not notice.

A torch function mode would be shorter, but it would slow every operator and hide the gradients from `edits`.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType, ModuleType
from typing import Any

import torch
from torch.jit import _builtins

from rankproof.gradients.watch.stand_in.source import is_being_called
from rankproof.interception.script import delegate
from rankproof.interception.sites import origin

Handler = Callable[..., Any]
"""Takes the function that it replaces, and then that function's arguments."""


class _Function:
    """A replacement that passes for its original: it is equal to it, and has its type and attributes.

    So tables of torch's functions still find it, and the compiler puts it in the graph and does not trace into it.
    """

    __wrapped__: Any

    def __init__(self, original: Any, handler: Handler) -> None:
        update_wrapper(self, original, updated=())
        self._handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self.__wrapped__, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return delegate(getattr, self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[no-any-return]


class _Method(_Function):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def replace(owner: Any, name: str, handler: Handler) -> None:
    """Send calls of a module's function or a class's method to `handler`, if this release of torch has it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    replacement: Any
    if isinstance(owner, ModuleType):
        replacement = _Function(original, handler)
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
        if operator := _builtins._find_builtin(original):
            _builtins._register_builtin(replacement, operator)  # TorchScript knows functions by their ids.
    else:
        replacement = _Method(original, handler)
        replacement.__module__, replacement.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    setattr(owner, name, replacement)


def edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
    """Have `edit` change a Python function's arguments, which it gets by name, before each call."""
    original = getattr(owner, name, None)
    if original is None:
        return
    signature = inspect.signature(original)

    @wraps(original)
    def edited(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                pass  # The call below refuses them in torch's own words.
            else:
                bound.apply_defaults()
                edit(bound.arguments)
                args, kwargs = bound.args, bound.kwargs
        return delegate(original, *args, **kwargs)

    setattr(owner, name, edited)


def replace_constructors(module: Any, handlers: dict[str, Handler]) -> None:
    """Send the script's calls of these classes, as in `torch.device(0)`, to their handlers.

    The classes are immutable, and any substitute would break `type(x) is torch.device`, hints and pickles. So each use
    gets the real class, but for an attribute in the user's own source that is called at once.
    """
    classes = {name: vars(module).pop(name) for name in handlers if name in vars(module)}
    otherwise = module.__getattr__

    def get(name: str) -> Any:
        if name not in classes:
            return delegate(otherwise, name)
        frame = sys._getframe().f_back
        if frame and origin(frame) == "user" and is_being_called(frame):
            return partial(handlers[name], classes[name])
        return classes[name]

    module.__getattr__ = get
    module.__dir__ = lambda: [*vars(module), *classes]
    # torch reads its own deprecated attributes, and silences them by the reader's module, which is now ours.
    warnings.filterwarnings("ignore", r"'has_\w+' is deprecated", module=delegate.__module__)
