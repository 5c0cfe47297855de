"""Chooses the few labels that account for most of the evidence. `causes.py` says what the labels and the evidence are.

The evidence comes in chains. Each item of a chain offers some bits to each label that explains it, and takes one label.

    score = the bits that the items offer to their labels
            - SWITCH_COST for each two neighbours in a chain whose labels differ
            - LABEL_COST for each label in use

For a given set of labels, the Viterbi algorithm finds the best score exactly. The set is chosen greedily.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

Label = TypeVar("Label", bound=Hashable)

LABEL_COST = 8.0
"""In bits. One wrong element that is explained, in an op of its own, is just worth a further label."""
SWITCH_COST = 16.0
"""In bits. A fault strikes a run of like cases, whereas fits by chance lie scattered among another fault's cases."""


def choose_labels(chains: Iterable[Sequence[Mapping[Label, float]]]) -> list[Label]:
    """The labels to use: at least one, if any is on offer. Of two that score alike, the one offered first wins."""
    scored = [_Chain(items) for items in chains]
    waiting = list(dict.fromkeys(label for chain in scored for label in chain.labels))

    def score(labels: list[Label]) -> float:
        return sum(chain.score(labels) for chain in scored) - LABEL_COST * len(labels)

    chosen: list[Label] = []
    while waiting:
        best = max(waiting, key=lambda label: score([*chosen, label]))
        if chosen and score([*chosen, best]) <= score(chosen):
            break
        chosen.append(best)
        waiting.remove(best)
    # An early choice may have been a compromise between two faults that have both been chosen since.
    for label in list(chosen):
        others = [other for other in chosen if other != label]
        if others and score(others) >= score(chosen):
            chosen = others
    return chosen


class _Chain(Generic[Label]):
    def __init__(self, items: Sequence[Mapping[Label, float]]) -> None:
        self.labels = dict.fromkeys(label for item in items for label in item)
        self._items = items
        self._scores: dict[frozenset[Label], float] = {frozenset(): 0.0}

    def score(self, labels: Iterable[Label]) -> float:
        """The best score of this chain with these labels, before they are paid for."""
        useful = frozenset(label for label in labels if label in self.labels)
        if useful not in self._scores:
            ending_in = dict.fromkeys(useful, 0.0)
            for item in self._items:
                switched = max(ending_in.values()) - SWITCH_COST
                ending_in = {label: max(kept, switched) + item.get(label, 0) for label, kept in ending_in.items()}
            self._scores[useful] = max(ending_in.values())
        return self._scores[useful]
