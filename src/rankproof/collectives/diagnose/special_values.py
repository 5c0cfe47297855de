"""Hypotheses that the transport changed some values because of what they are: a flag's bits, a subnormal, a NaN."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.payload.patterns import FLOAT_FORMATS, notable_words
from rankproof.model.cases import Array
from rankproof.model.sweep import Particulars

# In bits: naming a rule at all, and another width than the likeliest.
_RULE_COST, _OTHER_WIDTH_COST = 4, 1


@dataclass(frozen=True)
class _Rule:
    """What becomes of each word of the right output."""

    apply: Callable[[Array], Array]
    words: str
    signature: str
    cost: float = 0
    word: int | None = None
    """The one value that it changes, if it is only one."""


def value_hypotheses(context: DiagnosisContext, start: int) -> Iterator[Hypothesis]:
    """That all the words of one value, or of one class of floats, were changed in one way, and no others."""
    diff, item = context.diff, context.dtype.real.size
    if context.case.values == "whole":
        return  # These hold no such values but by chance.
    likeliest_width = item if item > 1 else 4  # A transport seldom looks at single bytes.
    for width in dict.fromkeys((item, 4, 8, 2)):
        low = start - start % width
        if low + width > diff.length:
            continue
        right, seen = (
            data.view(f"u{width}") for data in (diff.expected(low, low + width), diff.observed[low:][:width])
        )
        for rule in (*_one_word(int(right[0]), int(seen[0]), width), *_float_rules(context, int(seen[0]), width)):
            if rule.apply(right)[0] == seen[0]:
                particulars: Particulars = {"values": rule.signature, "word_bytes": width}
                if rule.word is not None:
                    particulars["word"] = rule.word
                cost = _RULE_COST + rule.cost + (0 if width == likeliest_width else _OTHER_WIDTH_COST)
                predict = _predictor(context, rule, width)
                yield Hypothesis(
                    "value-changed", predict, rule.words, cost, signature=rule.signature, particulars=particulars
                )


def _one_word(right: int, seen: int, width: int) -> Iterator[_Rule]:
    was_written = seen.to_bytes(width) != bytes([POISON]) * width
    if right in notable_words(width) and was_written:
        before, after = (f"0x{word:0{2 * width}X}" for word in (right, seen))
        words = f"only values that were {before} changed: they became {after}"
        # Stating the new value costs as much as it predicts once.
        cost = 0 if seen in notable_words(width) else 8 * width
        yield _Rule(lambda data: np.where(data == right, data.dtype.type(seen), data), words, before, cost, right)


def _float_rules(context: DiagnosisContext, seen: int, width: int) -> Iterator[_Rule]:
    """What floating-point hardware does to the values that pass through it."""
    for name, (size, mantissa) in FLOAT_FORMATS.items():
        if size == width:
            yield from _rules_of(name, mantissa, np.dtype(f"u{width}").type(seen), name == context.dtype.real.name)


def _rules_of(name: str, mantissa_bits: int, seen: np.unsignedinteger, is_own: bool) -> Iterator[_Rule]:
    word = seen.dtype.type
    sign, quiet = word(1 << 8 * seen.itemsize - 1), word(1 << mantissa_bits - 1)
    infinity = (sign - word(1)) >> word(mantissa_bits) << word(mantissa_bits)
    classes: dict[str, Callable[[Array], Array]] = {
        "subnormals": lambda data: (data & infinity == 0) & (data & ~sign != 0),
        "NaNs": lambda data: data & ~sign > infinity,
        "infinities": lambda data: data & ~sign == infinity,
        "NaNs and infinities": lambda data: data & ~sign >= infinity,
    }
    size = "zero" if not seen & ~sign else f"0x{int(seen):0{2 * seen.itemsize}X}"
    changes: list[tuple[str, Callable[[Array], Array]]] = [
        (f"became {size}", lambda data: np.full_like(data, seen)),
        (f"became {size}, each with its own sign", lambda data: data & sign | seen & ~sign),
        ("had their quiet bit set", lambda data: data | quiet),
    ]
    if seen.tobytes() == bytes([POISON]) * seen.itemsize:
        return
    for noun, is_member in classes.items():
        subject = noun if is_own else f"values that read as {name} {noun}"
        for verb, change in changes:
            yield _Rule(_where(is_member, change), f"{subject} {verb}", noun, cost=1 if is_own else 2)


def _where(is_member: Callable[[Array], Array], change: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda data: np.where(is_member(data), change(data), data)


def _predictor(context: DiagnosisContext, rule: _Rule, width: int) -> Callable[[int, int], Array]:
    diff = context.diff

    def predict(low: int, high: int) -> Array:
        first = low - low % width
        data = diff.expected(first, min(high + -high % width, diff.length))
        words = data[: len(data) - len(data) % width].view(f"u{width}")
        words[:] = rule.apply(words)
        return data[low - first : high - first]

    return predict
