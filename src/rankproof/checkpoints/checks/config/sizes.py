"""Widths: the declared vocabulary and hidden sizes appear in the shapes, and no matrix has been flattened."""

import re
from collections.abc import Iterator, Mapping

from rankproof.checkpoints.checks.config.declared import Declared, Section
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.naming import CONFIG
from rankproof.checkpoints.results import CONVERT_AGAIN, finding
from rankproof.model.audit import ShardFinding
from rankproof.text import some

_EMBEDDING = re.compile(r"(?:.*\.)?(?:embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|lm_head)\.weight")
# The keys whose numbers may explain a table's rows: another vocabulary; tokens for images or sound; padding, as
# Mamba's; and a table for each codebook, as MusicGen's.
_COUNTS_ROWS = "vocab|embedding_size"
_ADDS_ROWS = f"{_COUNTS_ROWS}|codebook|_tokens?$"
_PADS_ROWS = "multiple|divisible"
_REPEATS_ROWS = "codebooks|channels|pred_heads"
_GIVES_WIDTH = "hidden|d_model|emb|(?<!head_)dim|width"
_ADJUSTS_INNER = "expert|auto_adjust"
"""The keys that show that `intermediate_size` need not be any layer's width."""
_UNLESS_SAME_MODEL = f"check that {CONFIG} is this model's, and that every rank's part of each weight was gathered"
_FEWEST_ROWS = 8
"""A vector may span a few hidden states side by side, as where patches are merged."""
_SPECIAL_TOKENS = 8
"""Some architectures add up to this many rows of their own to the vocabulary."""


def check_vocabulary(config: Section, size: Declared, shapes: Mapping[str, Shape]) -> Iterator[ShardFinding]:
    """Each table of tokens has as many rows as the config explains, and a language model has its tables."""
    rows = _vocabulary_sizes(config, size.value)
    tables = {name: shape for name, shape in shapes.items() if len(shape) > 1 and rows.intersection(shape)}
    named = _embeddings(shapes)
    # A table may have further rows, as for images or sound, if another shows the vocabulary's own size.
    odd = [name for name, shape in named.items() if name not in tables and (not tables or shape[0] < size.value)]
    if config.numbers_anywhere("codebook"):
        odd = [name for name in odd if named[name][0] < size.value]
    if config.is_quantized:  # Packing changes a table's shape.
        odd = [name for name in odd if not tables and 1 not in named[name]]
    is_generator = config.architecture.endswith(("ForCausalLM", "LMHeadModel"))
    is_generator |= config.architecture.endswith("ForConditionalGeneration") and "text_config" in config.fields
    if odd:
        summary = f"{odd[0]} is {list(named[odd[0]])}, but {CONFIG} declares {size}"
        advice = f"if the embeddings were resized, save {CONFIG} again; otherwise the two are of different models"
        yield finding("config", summary, file=CONFIG, tensor=odd[0], advice=advice)
    elif is_generator and not tables and not named:
        summary = f"no tensor holds the embeddings of the tokens, though {CONFIG} declares {size}"
        yield finding("missing", summary, file=CONFIG, advice=CONVERT_AGAIN)
    elif is_generator and len(tables | named) == 1 and _is_untied(config) and not config.is_quantized:
        summary = (
            f"only {some(list(tables | named))} has the vocabulary's size, but {CONFIG} unties the output layer from it"
        )
        effect = "from_pretrained fills the other of the two with random values"
        yield finding("missing", summary, effect, file=CONFIG, advice=CONVERT_AGAIN)


def _embeddings(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The matrices that are named as tables of tokens."""
    return {name: shape for name, shape in shapes.items() if len(shape) == 2 and _EMBEDDING.fullmatch(name)}


def _is_untied(config: Section) -> bool:
    outer, inner = (section.fields.get("tie_word_embeddings") for section in (config, config.main()))
    return inner is False and outer is not True


def _vocabulary_sizes(config: Section, size: int) -> set[int]:
    """The numbers of rows that the config explains: with added tokens, padded, or once for each codebook."""
    added, multiples, repeats = map(config.numbers_anywhere, (_ADDS_ROWS, _PADS_ROWS, _REPEATS_ROWS))
    sizes = {size, *config.numbers_anywhere(_COUNTS_ROWS)}
    sizes |= {size + more for more in added if more != size} | {size * count for count in repeats}
    sizes |= {size + -size % multiple for multiple in multiples}
    if config.main() is not config or repeats:
        sizes |= {size + more for more in range(_SPECIAL_TOKENS + 1)}
    return sizes


def absent_width(size: Declared) -> ShardFinding:
    summary = f"no tensor has an axis of {size.value:,}, but {CONFIG} declares {size}"
    return finding("config", summary, file=CONFIG, advice=_UNLESS_SAME_MODEL)


def check_widths(config: Section, hidden: Declared, shapes: Mapping[str, Shape]) -> Iterator[ShardFinding]:
    """Warn of embeddings of a width that is not declared, and of a feed-forward width that no tensor has."""
    declared = config.numbers_anywhere(_GIVES_WIDTH)
    if odd := [name for name, shape in _embeddings(shapes).items() if not declared.intersection(shape)]:
        summary = f"{odd[0]} is {list(shapes[odd[0]])}, but {CONFIG} declares {hidden}"
        yield finding("config", summary, file=CONFIG, tensor=odd[0], advice=_UNLESS_SAME_MODEL)
    main = config.main()
    inner = main.first(("intermediate_size",))
    if inner is None or any(re.search(_ADJUSTS_INNER, key) for key in main.fields):
        return
    widths = {inner.value, 2 * inner.value}
    # A few architectures count both halves of a gate, so half the size may be right. It is not in a model without a
    # square matrix, which is one of two tensor-parallel ranks' parts; and the hidden size is there in any case.
    if (hidden.value, hidden.value) in shapes.values():
        widths |= {inner.value // 2} - {hidden.value}
    if not any(map(widths.intersection, shapes.values())):
        yield absent_width(inner)


def check_flattened(config: Section, hidden: Declared, shapes: Mapping[str, Shape]) -> Iterator[ShardFinding]:
    """Find matrices that were saved as vectors.

    A weight of one axis scales activations, so it is as long as some matrix is wide, and as its bias if it has one.
    A flattened one is as long as the hidden size times another width.
    """
    widths = config.numbers_anywhere() | {axis for shape in shapes.values() if len(shape) > 1 for axis in shape}

    def is_flat(name: str, shape: Shape) -> bool:
        if len(shape) != 1 or shape[0] in widths or shapes.get(name.removesuffix("weight") + "bias") == shape:
            return False
        rows, rest = divmod(shape[0], hidden.value)
        return not rest and rows >= min(hidden.value, _FEWEST_ROWS)

    flat = [name for name, shape in shapes.items() if name.endswith(".weight") and is_flat(name, shape)]
    if flat or not any(len(shape) > 1 for shape in shapes.values()):
        flat = flat or list(shapes)
        summary = f"{some(flat, 2)}: saved flat, as {list(shapes[flat[0]])}, where {hidden} calls for matrices"
        advice = "gather the full state dict before saving, as FSDP's FULL_STATE_DICT does"
        yield finding("flattened", summary, tensor=flat[0], advice=advice)
