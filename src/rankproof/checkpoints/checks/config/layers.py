"""Numbered modules: as many layers and experts as are declared, without a gap."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankproof.checkpoints.checks.config.declared import EXPERTS, HIDDEN, LAYERS, SIDED_LAYERS, Declared, Section
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.folder import missing_numbers
from rankproof.checkpoints.naming import CONFIG
from rankproof.checkpoints.results import CONVERT_AGAIN, finding
from rankproof.model.audit import ShardFinding
from rankproof.text import some
from rankproof.units import plural

_NUMBER = re.compile(r"\.([0-9]{1,9})(?=\.)")
_COUNTS_MODULES = (
    r"^(?!.*(window|index|idx|indices|_ids?$|shared|interval|freq|step|moe|rope|types))"
    r".*(layer|depth|block|hidden_group|stage|stack)"
)
"""The keys whose numbers may be the length of some list of modules, and not a place in one."""
_COUNTS_EXPERTS = r"^(?!.*(per_tok|top|select|activ|shared|group|size|dim|capacity|period|offset|interval)).*experts"
_SIDES = {"encoder": "encoder", "decoder": "decoder", "vision": "vis", "audio": "audio|speech"}
"""A word in a key, and what the names of the tensors that it speaks of then contain."""
_OPPOSITE = {"encoder": "decoder", "decoder": "encoder"}
_LANGUAGE = re.compile(r"language|text_model")
_TRACES = {"encoder": "enc", "decoder": "dec", "vision": "vis|image|img|patch", "audio": "audio|speech|conv"}
"""For each side, what some name contains as long as any of it is there."""
_IN_A_LAYER = re.compile(r"att(n|ention)|mlp|mixer|layer|block|\.[0-9]+\.")
_LISTS_LAYERS = re.compile(r"(layer|block)s?$")
_UNLESS_MEANT = "unless this layer differs by design, save or convert the model again"
_FEWEST_PEERS = 2
"""How many other layers must agree on a tensor before its absence from one is worth a warning."""


@dataclass
class Stack:
    """A list of modules, such as `model.layers`: for each number, the shapes by the rest of their names."""

    name: str
    entries: dict[int, dict[str, Shape]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def length(self) -> int:
        return max(self.entries) + 1

    @property
    def holes(self) -> list[int]:
        return missing_numbers(self.entries, range(self.length))

    @property
    def is_of_blocks(self) -> bool:
        """Whether each entry has several modules. A plain `Sequential` has gaps where its activations stand."""
        return all(len({name.rpartition(".")[0] for name in entry}) > 1 for entry in self.entries.values())

    def has_width(self, width: int) -> bool:
        return any(width in shape for entry in self.entries.values() for shape in entry.values())


def find_stacks(shapes: Mapping[str, Shape]) -> list[Stack]:
    stacks: dict[str, Stack] = {}
    for name, shape in shapes.items():
        for number in _NUMBER.finditer(name):
            prefix = name[: number.start()]
            stack = stacks.get(prefix) or stacks.setdefault(prefix, Stack(prefix))
            stack.entries[int(number[1])][name[number.end() + 1 :]] = shape
    return list(stacks.values())


def match_layers(config: Section, stacks: list[Stack]) -> Iterator[tuple[Declared, Stack | None, bool]]:
    """For each declared number of layers, the stack that it speaks of if there is one, and whether the lengths agree.

    A stack that is too short or too long is paired only if no number that is still free could be its length.
    """
    outer = [stack for stack in stacks if stack.is_of_blocks and not _NUMBER.search(f"{stack.name}.")]
    inner = [stack for stack in stacks if ".0." in stack.name and stack.is_of_blocks]
    counts = [(section, count) for section in config.sections() for count in _layer_counts(section)]
    sides = {side for _, count in counts if (side := _side(count))}
    candidates: dict[Declared, list[Stack]] = {}
    fitting: dict[Declared, list[Stack]] = {}
    for section, count in counts:
        own, hidden = _stacks_of(count, sides, outer), section.first(HIDDEN)
        candidates[count] = [stack for stack in own if hidden and stack.has_width(hidden.value)]
        fitting[count] = [stack for stack in candidates[count] or own if stack.length in _lengths(section, count)]
    paired = {stack.name for found in fitting.values() for stack in found}
    other_lengths = config.numbers_besides(_COUNTS_MODULES, {count.key for count in fitting if fitting[count]})
    for count, own in candidates.items():
        if fitting[count]:
            yield from ((count, stack, True) for stack in fitting[count])
            continue
        odd = [stack for stack in own if stack.name not in paired and stack.length not in other_lengths]
        # One module may be wrapped around the layers.
        wrappers = {stack.name.partition(".0.")[0] for stack in inner if stack.length == count.value}
        odd = [stack for stack in odd if stack.length > 1 or stack.name not in wrappers]
        yield count, max(odd, key=lambda stack: len(stack.entries), default=None), False


def _layer_counts(section: Section) -> list[Declared]:
    """The numbers of layers that a section declares. Encoders with decoders often repeat one under a general name."""
    sided = section.all(SIDED_LAYERS)
    return sided if len(sided) > 1 else [*sided, *section.all(LAYERS)[:1]]


def _side(count: Declared) -> str:
    return next((word for part in reversed(count.key.split(".")) for word in _SIDES if word in part), "")


def _stacks_of(count: Declared, sides: set[str], stacks: list[Stack]) -> list[Stack]:
    """The stacks that a count may speak of. One without a side leaves those to others that have theirs."""
    if side := _side(count):
        named = [stack for stack in stacks if re.search(_SIDES[side], stack.name)]
        others = [_SIDES[other] for other in {*sides, _OPPOSITE.get(side, side)} - {side}]
        free = [stack for stack in stacks if not any(re.search(pattern, stack.name) for pattern in others)]
        return named or [stack for stack in free if stack.length == count.value and not _LANGUAGE.search(stack.name)]
    return [stack for stack in stacks if not any(re.search(_SIDES[side], stack.name) for side in sides)] or stacks


def _lengths(section: Section, count: Declared) -> set[int]:
    """The lengths that agree with a count.

    Layers for multi-token prediction may follow the declared ones, and a feed-forward part that is counted as a layer
    of its own may be stored with the attention before it.
    """
    types = section.fields.get("layer_types")
    joined = count.value - (types.count("mlp") if isinstance(types, list) else 0)
    return {count.value, joined, *(count.value + extra for extra in section.numbers("nextn|mtp"))}


def find_lost_stack(config: Section, count: Declared, shapes: Mapping[str, Shape]) -> ShardFinding | None:
    """Find that nothing at all is left of the layers that a count speaks of.

    An encoder or a language model is often saved alone under the whole model's config, but then as another class.
    """
    side = _side(count)
    if any(map(_IN_A_LAYER.search, shapes)):
        is_needed = side and config.architecture.endswith("ForConditionalGeneration")
        if not is_needed or any(re.search(_TRACES[side], name) for name in shapes):
            return None
    elif not config.architecture:
        return None
    summary = f"no tensor of the {side or 'model'}'s layers is there, but {CONFIG} declares {count}"
    return finding(
        "missing", summary, "from_pretrained fills them with random values", file=CONFIG, advice=CONVERT_AGAIN
    )


def is_of_tower(count: Declared) -> bool:
    """Whether it counts the layers for images or sound, which converters for text drop and leave in the config."""
    return _side(count) in ("vision", "audio")


def wrong_length(count: Declared, stack: Stack) -> ShardFinding:
    summary = f"{stack.name} has {plural(stack.length, 'layer')}, but {CONFIG} declares {count}"
    if stack.length < count.value:
        effect = "from_pretrained fills the missing layers with random values"
    else:
        effect = "from_pretrained drops the further layers"
    return finding("config", summary, effect, file=CONFIG, tensor=stack.name)


def check_holes(count: Declared, stack: Stack, what: str = "layer") -> Iterator[ShardFinding]:
    if holes := stack.holes:
        names = [f"{stack.name}.{number}" for number in holes]
        yield _lost(names, what, count)


def check_uncounted(stack: Stack) -> Iterator[ShardFinding]:
    """Warn of a gap in a list of like blocks whose length the config does not give in any known way."""
    if stack.holes and len(stack.entries) > _FEWEST_PEERS and stack.is_of_blocks and _LISTS_LAYERS.search(stack.name):
        first, *others = stack.entries.values()
        if len(stack.holes) == 1 and all(entry.keys() == first.keys() for entry in others):
            name = f"{stack.name}.{stack.holes[0]}"
            summary = f"no tensor of {name} is there, though the other blocks up to {stack.length - 1} are"
            yield finding("missing", summary, tensor=name, advice=_UNLESS_MEANT)


def check_experts(config: Section, stacks: list[Stack]) -> Iterator[ShardFinding]:
    """Where experts are stored one by one, each layer must have all of them."""
    counts = [count for section in config.sections() for count in section.all(EXPERTS)]
    lengths = config.numbers_anywhere(_COUNTS_EXPERTS)
    for stack in stacks:
        if not counts or stack.name.rpartition(".")[2] != "experts":
            continue
        # A layer may have a set of experts for each modality.
        if stack.length in lengths or not stack.length % counts[0].value:
            yield from check_holes(Declared(counts[0].key, stack.length), stack, "expert")
        else:
            summary = f"{stack.name} has {plural(stack.length, 'expert')}, but {CONFIG} declares {counts[0]}"
            yield finding("config", summary, file=CONFIG, tensor=stack.name)


def _lost(names: list[str], what: str, count: Declared) -> ShardFinding:
    summary = f"no tensor of the {what} {some(names)} is there, but {CONFIG} declares {count}"
    effect = "from_pretrained fills it with random values"
    return finding("missing", summary, effect, tensor=names[0], advice=CONVERT_AGAIN)


def check_alike(stack: Stack, *, may_end_early: bool) -> Iterator[ShardFinding]:
    """Warn of the one layer that lacks a matrix which all the others have, and has nothing in its place.

    `may_end_early` excuses the last: a diffusion transformer drops its stream of text there.
    """
    kinds: dict[frozenset[str], list[int]] = defaultdict(list)
    for number, entry in stack.entries.items():
        kinds[frozenset(entry)].append(number)
    if len(kinds) != 2:
        return
    fewer, more = sorted(kinds, key=len)
    if may_end_early and kinds[fewer] == [stack.length - 1]:
        return
    if fewer < more and len(kinds[fewer]) == 1 and len(kinds[more]) >= _FEWEST_PEERS:
        peer = stack.entries[kinds[more][0]]
        lacking = [f"{stack.name}.{kinds[fewer][0]}.{name}" for name in sorted(more - fewer) if len(peer[name]) > 1]
        if lacking:
            summary = f"{some(lacking)}: not there, though every other layer of {stack.name} has its own"
            yield finding("missing", summary, tensor=lacking[0], advice=_UNLESS_MEANT)
