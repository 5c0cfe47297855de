"""What a `config.json` declares, under the many names that architectures give to the same few numbers."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_SIDED = ("{}_layers", "num_{}_layers", "{}_num_hidden_layers")
SIDED_LAYERS = tuple(key.format(side) for key in _SIDED for side in ("encoder", "decoder"))
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
HIDDEN = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim")
_TEXT_MODEL = ("text_config", "llm_config", "language_config", "decoder")
_QUANTIZATION = ("quantization_config", "quantization", "compression_config")
_DEEPEST = 4
"""Configs nest a model, its tower and that tower's backbone."""


@dataclass(frozen=True)
class Declared:
    """A positive number in a config, with its key and the keys that lead to it."""

    key: str
    value: int

    def __str__(self) -> str:
        return f"{self.key} = {self.value:,}"


@dataclass(frozen=True)
class Section:
    """A config, or one inside it, such as `text_config`. `path` is empty or ends in a dot."""

    path: str
    fields: dict[str, Any]

    def all(self, keys: tuple[str, ...]) -> list[Declared]:
        return [Declared(self.path + key, self.fields[key]) for key in keys if _is_count(self.fields.get(key))]

    def first(self, keys: tuple[str, ...]) -> Declared | None:
        return next(iter(self.all(keys)), None)

    def numbers(self, keys: str = "") -> set[int]:
        """The positive numbers under the keys that match a pattern. A list gives its numbers and its length."""
        numbers: set[int] = set()
        for key, value in self.fields.items():
            if re.search(keys, key):
                numbers.update(filter(_is_count, [*value, len(value)] if isinstance(value, list) else [value]))
        return numbers

    def sections(self) -> Iterator["Section"]:
        """This section and all those inside it."""
        yield self
        for key, value in self.fields.items():
            if isinstance(value, dict) and key not in _QUANTIZATION and self.path.count(".") < _DEEPEST:
                yield from Section(f"{self.path}{key}.", value).sections()

    def numbers_anywhere(self, keys: str = "") -> set[int]:
        return {number for section in self.sections() for number in section.numbers(keys)}

    def numbers_besides(self, keys: str, taken: Collection[str]) -> set[int]:
        """Like `numbers_anywhere`, without the full keys in `taken`."""
        numbers: set[int] = set()
        for section in self.sections():
            free = {key: value for key, value in section.fields.items() if section.path + key not in taken}
            numbers |= Section(section.path, free).numbers(keys)
        return numbers

    def main(self) -> "Section":
        """The section of the language model if there is one, and else this one."""
        key = next((key for key in _TEXT_MODEL if isinstance(self.fields.get(key), dict)), None)
        return Section(f"{self.path}{key}.", self.fields[key]) if key else self

    @property
    def is_quantized(self) -> bool:
        return any(section.fields.get(key) for section in self.sections() for key in _QUANTIZATION)

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.fields

    @property
    def architecture(self) -> str:
        names = self.fields.get("architectures")
        return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else ""


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 62
