"""Names that another program gave to the weights, and that a config's own class does not know."""

import re
from collections.abc import Collection, Iterator

from rankproof.checkpoints.checks.config.declared import Section
from rankproof.checkpoints.naming import CONFIG
from rankproof.checkpoints.results import finding
from rankproof.model.audit import ShardFinding
from rankproof.text import some

_UNMERGED = ".base_layer."
"""What PEFT puts into the name of each weight that it adapts."""
_GGUF_LAYER = re.compile(r"blk\.[0-9]+\.")


def check_foreign_names(config: Section, names: Collection[str]) -> Iterator[ShardFinding]:
    """Warn of names that the class which a config declares cannot have."""
    effect = "from_pretrained passes over them, and starts the model's own weights at random"
    has_own_adapters = any("lora" in key for section in config.sections() for key in section.fields)
    if (adapted := [name for name in names if _UNMERGED in name]) and not has_own_adapters:
        summary = f"{some(adapted, 2)}: named as in a PEFT model whose adapter has not been merged"
        advice = "call merge_and_unload() and save again, or save the adapter alone"
        yield finding("prefix", summary, effect, tensor=adapted[0], advice=advice)
    if converted := list(filter(_GGUF_LAYER.match, names)):
        summary = f"{some(converted, 2)}: named as in llama.cpp, and not as in the model of {CONFIG}"
        advice = "load the GGUF file with from_pretrained(gguf_file=...), which renames and reorders the weights"
        yield finding("prefix", summary, effect, tensor=converted[0], advice=advice)
