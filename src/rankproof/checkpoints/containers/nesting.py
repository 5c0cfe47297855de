"""Finds the tensors in whatever was pickled, and names each by the keys that lead to it."""

from collections.abc import Iterator

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers.pickles import Global, PickledCall, as_text
from rankproof.checkpoints.results import BeyondLimit

_MODULE_FIELDS = ("_modules", "_parameters", "_buffers")
"""Left out of names, so that a pickled module's tensors are named as in its state dict."""
_TENSOR_MAKERS = ("torch._utils", "torch._tensor", "torch.tensor")
_CONTAINERS = (dict, list, tuple, PickledCall)


def find_tensors(top: object) -> Iterator[tuple[str, PickledCall]]:
    """Each pickled tensor under its keys, joined by dots. A bare tensor is called `tensor`.

    A container that is shared counts under each of its names, as a tied module does. One that holds itself counts once.
    """
    barren: set[int] = set()
    """Containers that are known to hold no tensor, which keeps shared configs from being walked again and again."""
    levels: list[tuple[str, int, int, Iterator[tuple[str, object]]]] = [("", 0, 0, iter([("", top)]))]
    on_path: set[int] = set()
    found = visits = 0
    while levels:
        prefix, own_id, found_before, children = levels[-1]
        if (child := next(children, None)) is None:
            levels.pop()
            on_path.discard(own_id)
            if found == found_before:
                barren.add(own_id)
            continue
        key, value = child
        name = f"{prefix}.{key}" if prefix and key else prefix or key
        if (visits := visits + 1) > limits.PICKLE_STACK or len(levels) > limits.PICKLE_NESTING:
            raise BeyondLimit("holds state that is nested or repeated beyond rankproof's limits")
        if isinstance(value, PickledCall) and _is_tensor(value):
            found += 1
            yield name or "tensor", value
        elif id(value) not in on_path and id(value) not in barren:
            on_path.add(id(value))
            levels.append((name, id(value), found, _children(value)))


def _is_tensor(call: PickledCall) -> bool:
    maker = call.maker
    return isinstance(maker, Global) and maker.module in _TENSOR_MAKERS and maker.name.startswith("_rebuild")


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, PickledCall):
        # An object's fields, items and arguments all count as its own.
        parts = value.state if type(value.state) is tuple else (value.state,)
        yield from (("", part) for part in (*parts, value.items, value.args) if type(part) in _CONTAINERS)
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            if type(item) in _CONTAINERS:
                text = _key_text(key, place)
                yield "" if text in _MODULE_FIELDS else text, item
    elif isinstance(value, list | tuple):
        yield from ((str(place), item) for place, item in enumerate(value) if type(item) in _CONTAINERS)


def _key_text(key: object, place: int) -> str:
    """A key that is neither text nor a plain number, as a parameter is in an optimizer, is named by its place."""
    if (text := as_text(key)) is not None:
        return text
    return str(key) if isinstance(key, int | float) and abs(key) < 1 << 63 else f"#{place}"
