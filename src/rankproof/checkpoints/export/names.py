"""The model's tensors among a checkpoint's, under the names that the model itself gives them.

A loader passes over names that it does not know, and starts those weights at random. So where names look as if they
were not the model's own, the user is asked. These patterns never make a verdict, and `--select ''` overrides them.
"""

import re
from collections.abc import Collection, Iterator
from shlex import quote

from rankproof.checkpoints.checks.weights import WRAPPED, nested_prefix, word_nesting
from rankproof.checkpoints.description import Checkpoint, Tensor
from rankproof.checkpoints.results import finding
from rankproof.checkpoints.selection import Selection, branches, describe_prefixes
from rankproof.errors import UsageError
from rankproof.text import some
from rankproof.units import plural

_OPTIMIZER = re.compile(
    r"(^|[./])(optim|optimi[sz]ers?(_\w+)?|opt_state|exp_avg(_sq)?|momentum_buffer|square_avg)([./]|$)", re.IGNORECASE
)
_PARALLEL = "module."
"""What DistributedDataParallel puts before every name."""
_PREFIXES_SHOWN = 8


def choose_tensors(checkpoint: Checkpoint, where: str, selection: Selection, model_type: str) -> dict[str, Tensor]:
    """The tensors to write, by their new names. `where` is the checkpoint's path, and `model_type` the config's."""
    by_name = {tensor.name: tensor for tensor in checkpoint.tensors}
    selection.check_used(by_name, where)
    taken = selection.apply(by_name)
    if not taken:
        raise UsageError(f"--exclude leaves no tensor of {where}; {describe_prefixes(by_name)}")
    if left_out := len(by_name) - len(taken):
        checkpoint.notes.append(f"{plural(left_out, 'tensor')} not selected, and so audited but not exported")
    if selection.prefix != "":
        _refuse_mixed(taken, where, model_type)
    names = _unwrapped(checkpoint, list(taken.values()))
    if len({*names}) < len(names):
        raise UsageError(f"two tensors of {where} would get one name: leave one out with --select or --exclude")
    if selection.prefix != "":
        _check_not_nested(checkpoint, names, selection, model_type)
    return {name: by_name[own] for name, own in zip(names, taken, strict=True)}


def _refuse_mixed(taken: dict[str, str], where: str, model_type: str) -> None:
    """Refuse names of which some are an optimizer's, and list the prefixes that tell them apart."""
    optimizer = {name for name, cut in taken.items() if _OPTIMIZER.search(cut)}
    if not 0 < len(optimizer) < len(taken):
        return
    groups = dict(_unmixed(list(taken), optimizer))
    listed = [
        f"{prefix} ({plural(len(names), 'tensor')}{', optimizer' if names[0] in optimizer else ''})"
        for prefix, names in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    others = {prefix: len(names) for prefix, names in groups.items() if names[0] not in optimizer}
    largest = max(others, key=others.__getitem__)
    largest += nested_prefix([name.removeprefix(largest) for name in groups[largest]], model_type)
    state = some([f"--exclude {quote(prefix)}" for prefix in groups if prefix not in others], 1)
    raise UsageError(
        f"{where} holds a model and an optimizer's state, under the prefixes {some(listed, _PREFIXES_SHOWN)}. "
        f"Name the model's, as in --select {quote(largest)}; or, if it has none of its own, give {state}"
    )


def _unmixed(names: list[str], optimizer: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """The shortest prefixes under which all names are the optimizer's, or none is."""
    pending = [names]
    while pending:
        for prefix, below in branches(pending.pop()).items():
            if len({name in optimizer for name in below}) == 1:
                yield prefix, below
            else:
                pending.append(below)


def _unwrapped(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    """The names without what wrappers have put into them."""
    cut = {match[0] for name in names for match in WRAPPED.finditer(name)}
    names = [WRAPPED.sub("", name) for name in names]
    while all(name.startswith(_PARALLEL) for name in names):
        names = [name.removeprefix(_PARALLEL) for name in names]
        cut.add(_PARALLEL)
    if cut:
        checkpoint.notes.append(f"cut out of the names, since only a wrapper put it there: {', '.join(sorted(cut))}")
    return names


def _check_not_nested(checkpoint: Checkpoint, names: list[str], selection: Selection, model_type: str) -> None:
    """Object to a model that lies under a key of a larger dict."""
    if not (prefix := nested_prefix(names, model_type)):
        return
    doubt = word_nesting(prefix, names)
    if selection.prefix is None:
        raise UsageError(f"{doubt}: give --select {quote(prefix)} to cut it off, or --select '' to keep it")
    checkpoint.warnings.append(finding("prefix", doubt, advice=f"add {prefix} to --select, and export again"))
