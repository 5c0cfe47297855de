"""Which of a checkpoint's tensors `diff` and `export` take, and under which names."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rankproof.errors import UsageError
from rankproof.text import natural_order, some
from rankproof.typechecks import brief
from rankproof.units import plural

_PREFIXES_SHOWN = 8
_SEPARATORS = "./"


@dataclass(frozen=True)
class Selection:
    """Takes the names that start with `prefix` and with none of `excluded`, and cuts the prefix off."""

    prefix: str | None = None
    excluded: tuple[str, ...] = ()

    @classmethod
    def of(cls, select: object, exclude: object) -> "Selection":
        """Check the arguments of the Python API."""
        if not isinstance(select, str | None):
            raise UsageError(f"select must be a string or None, not {brief(select)}")
        excluded = (exclude,) if isinstance(exclude, str) else exclude
        if not isinstance(excluded, list | tuple) or not all(isinstance(item, str) and item for item in excluded):
            raise UsageError(f"exclude takes prefixes, as strings that are not empty, not {brief(exclude)}")
        return cls(select, tuple(excluded))

    def matches(self, names: Iterable[str]) -> bool:
        """Whether any of the names has the prefix."""
        return any(name.startswith(self.prefix or "") for name in names)

    def apply(self, names: Collection[str]) -> dict[str, str]:
        """Each name that is taken, and what becomes of it. If none has the prefix, they stay as they are."""
        prefix = (self.prefix or "") if self.matches(names) else ""
        taken = [name for name in names if name.startswith(prefix) and not name.startswith(self.excluded)]
        # `--select model` means `model.`, and should take no `model_ema.weight` along.
        for separator in _SEPARATORS:
            if prefix and (whole_word := [name for name in taken if name.startswith(prefix + separator)]):
                taken, prefix = whole_word, prefix + separator
                break
        return {name: name.removeprefix(prefix) or name for name in taken}

    def apply_to_pair(self, a: Collection[str], b: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
        """Like `apply`, to both sides of a comparison, unless more names then match with one side left whole.

        A model's own names may start with `model.`, and a checkpoint keep it under `model.` once more.
        """
        uncut = Selection(None, self.excluded)
        choices = [(self.apply(a), self.apply(b)), (self.apply(a), uncut.apply(b)), (uncut.apply(a), self.apply(b))]
        return max(choices, key=lambda pair: len({*pair[0].values()} & {*pair[1].values()}))

    def check_used(self, names: Collection[str], where: str) -> None:
        """Refuse a prefix that no name has, which is most likely a slip of the keys."""
        given = [("--select", self.prefix or ""), *(("--exclude", prefix) for prefix in self.excluded)]
        for flag, prefix in given:
            if names and not any(name.startswith(prefix) for name in names):
                raise UsageError(f"{flag} {prefix}: no name in {where} starts so; {describe_prefixes(names)}")


def shared_prefix(names: Collection[str]) -> str:
    """What all names start with, up to a dot."""
    prefix, last = min(names, default=""), max(names, default="")
    while prefix and not (prefix.endswith(".") and last.startswith(prefix)):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return prefix


def branches(names: Collection[str]) -> dict[str, list[str]]:
    """The names by their prefix, up to the first dot after they part ways."""
    start = len(shared_prefix(names))
    groups = defaultdict(list)
    for name in sorted(names, key=natural_order):
        groups[name[: name.find(".", start) + 1 or None]].append(name)
    return groups


def describe_prefixes(names: Collection[str]) -> str:
    listed = [f"{prefix} ({plural(len(below), 'tensor')})" for prefix, below in branches(names).items()]
    return f"the prefixes are {some(listed, _PREFIXES_SHOWN)}"
