"""Applies the rules to one config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rankproof.checkpoints.checks import weights
from rankproof.checkpoints.checks.config import layers, names, sizes
from rankproof.checkpoints.checks.config.declared import HIDDEN, Declared, Section
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.naming import CONFIG
from rankproof.model.audit import ShardFinding
from rankproof.text import some


@dataclass
class ConfigResult:
    """What holding a model against its config has shown."""

    findings: list[ShardFinding] = field(default_factory=list)
    warnings: list[ShardFinding] = field(default_factory=list)
    checked: list[Declared] = field(default_factory=list)
    """The numbers that the tensors were held against."""
    unchecked: list[Declared] = field(default_factory=list)
    """Numbers of layers that no list of modules could be paired with, as when layers share their weights."""

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.checked and not self.findings:
            notes.append(f"the tensors fit {CONFIG}: {some([str(number) for number in self.checked], 6)}")
        if self.unchecked:
            notes.append(f"no tensors could be held against {some([str(number) for number in self.unchecked])}")
        return notes


def is_model_config(config: Mapping[str, Any]) -> bool:
    """Whether transformers or diffusers wrote it. Other programs use the file's name too, and mean other things."""
    return bool(config.keys() & {"model_type", "architectures", "_class_name"})


def check_config(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> ConfigResult:
    """Hold the shapes of one whole model, by name, against its parsed `config.json`.

    The checks of `weights` are included: empty weights fail, and a wrapper's prefix warns.
    """
    result = ConfigResult(
        [*weights.check_empty(shapes), *weights.check_adapter_pairs(shapes)], list(weights.check_prefixes(shapes))
    )
    top = Section("", dict(config))
    if result.findings or not shapes or not is_model_config(config):
        return result
    result.warnings += names.check_foreign_names(top, shapes)
    _check_sizes(top, shapes, result)
    if not result.findings:
        _check_stacks(top, shapes, result)
    result.checked = list(dict.fromkeys(result.checked))
    return result


def _check_sizes(config: Section, shapes: Mapping[str, Shape], result: ConfigResult) -> None:
    main = config.main()
    if config.is_diffusers:
        return  # A diffusers model's widths are products of its numbers.
    if hidden := main.first(HIDDEN):
        result.findings += sizes.check_flattened(config, hidden, shapes)
        if any(hidden.value in shape for shape in shapes.values()):
            doubts = [] if result.findings or config.is_quantized else list(sizes.check_widths(config, hidden, shapes))
            result.warnings += doubts
            if not doubts:
                result.checked.append(hidden)
        elif not result.findings and main.first(("vocab_size", "num_hidden_layers")):
            result.findings.append(sizes.absent_width(hidden))
    if (vocabulary := main.first(("vocab_size",))) and not result.findings:
        result.findings += sizes.check_vocabulary(config, vocabulary, shapes)
        if any(vocabulary.value in shape for shape in shapes.values()):
            result.checked.append(vocabulary)


def _check_stacks(config: Section, shapes: Mapping[str, Shape], result: ConfigResult) -> None:
    stacks, counted = layers.find_stacks(shapes), set()
    for count, stack, agrees in layers.match_layers(config, stacks):
        if stack is None:
            result.unchecked.append(count)
            if found := layers.find_lost_stack(config, count, shapes):
                (result.warnings if layers.is_of_tower(count) else result.findings).append(found)
            continue
        result.checked.append(count)
        counted.add(stack.name)
        result.findings += layers.check_holes(count, stack)
        result.warnings += layers.check_alike(stack, may_end_early=config.is_diffusers)
        if not agrees:
            result.findings.append(layers.wrong_length(count, stack))
    for stack in stacks:
        if stack.name not in counted:
            result.warnings += layers.check_uncounted(stack)
    result.findings += layers.check_experts(config, stacks)
