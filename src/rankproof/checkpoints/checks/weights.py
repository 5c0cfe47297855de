"""What a whole model's names and shapes show by themselves: weights without values, and a wrapper's prefix."""

import re
from collections.abc import Collection, Iterator, Mapping

from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.results import finding
from rankproof.model.audit import ShardFinding
from rankproof.text import some

_WRAPPERS = {
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_forward_module": "Lightning",
}
WRAPPED = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS)})\.")
"""What a wrapper puts into a name."""
_PARALLEL = re.compile(r"(?:base_model\.model\.)?module\.")
"""What DistributedDataParallel puts before every name, beneath PEFT's own prefix too."""
_CONTAINERS = r"((app|state|state_dict|model_state|model_state_dict|module)\.)+"
"""Keys under which training code commonly keeps a state dict."""
_LANGUAGE_MODEL = "language_model"
"""All that is left of a model for images or sound once a converter for text has dropped the towers."""


def check_values(shapes: Mapping[str, Shape], file: str) -> Iterator[ShardFinding]:
    """Like `check_empty`, for a file that is there to hold weights, and so must have some."""
    if shapes:
        yield from check_empty(shapes, file)
        return
    cause = "an empty state dict was saved, as when the names of a wrapped or sharded model match no adapter's"
    advice = "recover the weights from the sharded checkpoint with `rankproof export`, if there is one, or save again"
    yield finding("empty", f"{file} holds no tensors", cause, file=file, advice=advice)


def check_empty(shapes: Mapping[str, Shape], file: str = "") -> Iterator[ShardFinding]:
    """Find the placeholders that ZeRO-3 and FSDP leave for parameters which other ranks hold.

    They have the shape [0]. Buffers and the indices of quantized layers may have it by right, and a weight may not.
    """
    empty = [name for name, shape in shapes.items() if shape == (0,) and name.rpartition(".")[2] == "weight"]
    if all(shape == (0,) for shape in shapes.values()):
        empty = list(shapes)
    if empty:
        summary = f"{len(empty):,} of {len(shapes):,} tensors are empty weights, of shape [0]: {some(empty, 2)}"
        cause = "a ZeRO-3 or FSDP model was saved without gathering its parameters, so the values are not in this file"
        advice = (
            "recover them from the sharded checkpoint with `rankproof merge`, if there is one; "
            "to save, gather first (stage3_gather_16bit_weights_on_model_save, or accelerator.get_state_dict)"
        )
        yield finding("empty", summary, cause, file=file, tensor=empty[0], advice=advice)


def check_prefixes(shapes: Mapping[str, Shape]) -> Iterator[ShardFinding]:
    """Warn of names that carry a wrapper's prefix, which a loader that is not strict passes over in silence."""
    wrapped = {name: match[1] for name in shapes if (match := WRAPPED.search(name))}
    if shapes and not wrapped and all(map(_PARALLEL.match, shapes)):
        wrapped = dict.fromkeys(shapes, "module")
    if wrapped:
        name, prefix = next(iter(wrapped.items()))
        wrapper = _WRAPPERS.get(prefix, "DistributedDataParallel")
        summary = f"{len(wrapped):,} of {len(shapes):,} names carry `{prefix}.` from {wrapper}, such as {name}"
        effect = "a model without that wrapper loads none of them, and from_pretrained and PEFT raise no error"
        yield finding("prefix", summary, effect, tensor=name)


def check_adapter_pairs(shapes: Mapping[str, Shape]) -> Iterator[ShardFinding]:
    """Find one factor of a LoRA update without the other."""
    partners = [name.replace(f".lora_{own}.", f".lora_{other}.") for name in shapes for own, other in ("AB", "BA")]
    if lost := [name for name in partners if name not in shapes]:
        summary = f"{some(lost, 2)}: not there, though the other factor of the same update is"
        yield finding("missing", summary, tensor=lost[0], advice="save the adapter again")


def nested_prefix(names: Collection[str], model_type: str) -> str:
    """The key of a larger dict under which most names lie, if any. `model_type` is that of a whole model's config.

    Many models' own names start with `model.`, so that counts only before another such word. So does any other key
    that all the names share.
    """
    keys = {name.partition(".")[0] for name in names}
    is_shared = model_type and len(keys) == 1 and not keys & {"model", "transformer", model_type, _LANGUAGE_MODEL}
    key = r"(model|^[^.]+)" if is_shared else "model"
    outer = rf"{key}\.(?=(model|transformer|lm_head|{re.escape(model_type or 'model')})\.)"
    peft = r"base_model\.model\.|" if model_type else ""
    nested = re.compile(rf"{peft}({_CONTAINERS})?{outer}|{_CONTAINERS}")
    prefixes = [match[0] for name in names if (match := nested.match(name))]
    return prefixes[0] if 2 * len(prefixes) > len(names) else ""


def word_nesting(prefix: str, names: Collection[str]) -> str:
    example = next(name for name in names if name.startswith(prefix))
    return f"names such as {example} have a needless `{prefix}` before them, so from_pretrained may miss them"
