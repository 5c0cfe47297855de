"""Explains a wrong buffer, by finding hypotheses that reproduce its every wrong byte.

Families of hypotheses are tried at the first wrong byte, the cheapest first, until one matches beyond doubt. If no one
hypothesis reaches the end of the buffer, several are joined into a patchwork. To add a family, write a function that
yields `Hypothesis` objects, and list it in `_hypotheses_by_effort`.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.copies import copy_hypotheses, share_hypotheses
from rankproof.collectives.diagnose.fills import (
    burst_hypotheses,
    fill_hypotheses,
    flip_hypotheses,
    loose_burst_hypothesis,
)
from rankproof.collectives.diagnose.formulas import Sample
from rankproof.collectives.diagnose.hypothesis import Hypothesis, Match, try_hypothesis
from rankproof.collectives.diagnose.origins import SourceCall, calls_to_search, distant_calls
from rankproof.collectives.diagnose.precision import input_flip_hypotheses, precision_hypotheses
from rankproof.collectives.diagnose.rearrangements import reversal_hypotheses, scramble_hypothesis, stride_hypotheses
from rankproof.collectives.diagnose.reductions import weight_hypotheses, wrong_op_hypotheses
from rankproof.collectives.diagnose.special_values import value_hypotheses
from rankproof.collectives.diagnose.wording import as_explanation
from rankproof.collectives.evidence import Explanation
from rankproof.model.cases import Array

# A patchwork is given up after this long, or this many pieces.
_SECONDS, _MOST_PIECES = 1.5, 96
# A match this far above chance, and this close to its full worth, ends the search for others.
_BEYOND_DOUBT, _NEARLY_FULL = 96, 0.9
# A source that costs more bits than this lies at an odd offset, and is trusted only for a run longer than a window.
_ODD_SOURCE, _LONGER_THAN_A_WINDOW = 14, 1 << 17
# A piece that scores less may be chance. A few such are allowed, and one more in every few, where real pieces meet.
_WEAK, _MOST_WEAK, _PIECES_PER_WEAK = 12, 4, 4
# At most one part in this many of the wrong bytes may be left unexplained between pieces.
_WRONG_BYTES_PER_SEAM_BYTE = 16
# Data that was searched for must beat chance by this much; other hypotheses only describe the bytes.
_SEARCH_MARGIN = 4
# Another source that scores within this many bits cannot be ruled out.
_AS_GOOD = 6
_MOST_RETRIED = 4


def explain(context: DiagnosisContext) -> tuple[Explanation, ...]:
    """The best explanation of each kind that accounts for all the wrong bytes, the best first."""
    with np.errstate(all="ignore"):
        return _Explainer(context).run()


class _Explainer:
    def __init__(self, context: DiagnosisContext) -> None:
        self._context, self._diff = context, context.diff
        self._deadline = time.monotonic() + _SECONDS

    @cached_property
    def _calls(self) -> list[SourceCall]:
        return calls_to_search(self._context)

    def run(self) -> tuple[Explanation, ...]:
        matches = self._matches_at(self._diff.first)
        best_of_kind: dict[str, Match] = {}
        for match in matches:
            if match.resume is None:
                best_of_kind.setdefault(match.hypothesis.kind, match)
        explanations = [
            as_explanation(self._context, [match], [], _rivals(match, matches)) for match in best_of_kind.values()
        ]
        if (not matches or matches[0].resume is not None) and (patchwork := self._patchwork(matches)):
            explanations.append(patchwork)
        for last_resort in (loose_burst_hypothesis, scramble_hypothesis):
            if not explanations and (hypothesis := last_resort(self._context)):
                matches = self._try([hypothesis], self._diff.first)
                explanations = [as_explanation(self._context, [match], [], 0) for match in matches]
        return tuple(sorted(explanations, key=lambda explanation: -explanation.score))

    def _patchwork(self, matches: list[Match]) -> Explanation | None:
        """An explanation by several hypotheses, each of which takes over where the last one fails."""
        item, start = self._diff.dtype.size, self._diff.first
        chosen: list[Match] = []
        seams: list[tuple[int, int]] = []
        weak = 0
        while True:
            if not matches or matches[0].score < _WEAK:
                weak += 1
            if (
                weak > _MOST_WEAK + len(chosen) // _PIECES_PER_WEAK
                or len(chosen) > _MOST_PIECES
                or time.monotonic() > self._deadline
            ):
                return None
            if matches:
                chosen.append(matches[0])
                resume = matches[0].resume
            else:
                seams.append((start, start - start % item + item))
                resume = self._diff.next_wrong(seams[-1][1])
            if resume is None:
                break
            start, matches = resume, self._matches_again(chosen, resume) or self._matches_at(resume)
        # Where a cut falls inside an element of a sum, that element mixes two sources and matches neither.
        left = sum(stop - start for start, stop in seams)
        if (
            len(seams) > len(chosen) + 1
            or _WRONG_BYTES_PER_SEAM_BYTE * left > self._diff.wrong_bytes
            or (seams and not self._context.case.reduce)
        ):
            return None
        explanation = as_explanation(self._context, chosen, seams, 0)
        return explanation if explanation.score >= _WEAK + 2 * len(chosen) else None

    def _matches_again(self, chosen: list[Match], start: int) -> list[Match]:
        """Try first what explained earlier pieces, since faults repeat frame after frame."""
        strong = list({id(match.hypothesis): match.hypothesis for match in chosen if match.score >= _WEAK}.values())
        uses = Counter(id(match.hypothesis) for match in chosen)
        if len(repeated := [hypothesis for hypothesis in strong if uses[id(hypothesis)] > 2]) > 1:
            strong = [self._either(repeated)]
        matches = [
            replace(match, score=match.score + match.hypothesis.cost)
            for match in self._try(strong[-_MOST_RETRIED:], start)
        ]
        return sorted((match for match in matches if match.score >= 2 * _WEAK), key=lambda match: -match.score)

    def _either(self, hypotheses: list[Hypothesis]) -> Hypothesis:
        """One hypothesis that holds wherever any of these does, for pieces that keep alternating."""
        item = self._diff.dtype.size

        def predict(low: int, high: int) -> Array:
            observed = self._diff.observed[low:high].view(f"V{item}" if item > 8 else f"u{item}")
            merged = hypotheses[0].predict(low, high).view(observed.dtype).copy()
            for hypothesis in hypotheses[1:]:
                theirs = hypothesis.predict(low, high).view(observed.dtype)
                np.copyto(merged, theirs, where=theirs == observed)
            return merged.view(np.uint8)

        return Hypothesis(
            hypotheses[0].kind, predict, "the same again, in turn", 0, hypotheses[0].rate - 1, scattered=True
        )

    def _matches_at(self, start: int) -> list[Match]:
        """The matches from this wrong byte, the best first."""
        matches: list[Match] = []
        for hypotheses in self._hypotheses_by_effort(start):
            matches += (match for match in self._try(hypotheses, start) if match.score > _least_score(match.hypothesis))
            if any(map(_is_beyond_doubt, matches)):
                break
        return sorted(matches, key=lambda match: -match.score)

    def _try(self, hypotheses: list[Hypothesis], start: int) -> list[Match]:
        return [match for hypothesis in hypotheses if (match := try_hypothesis(self._diff, hypothesis, start))]

    def _hypotheses_by_effort(self, start: int) -> Iterator[list[Hypothesis]]:
        """The families of hypotheses, in order of the time that they take to build."""
        context = self._context
        sample = Sample(context, start)
        reduced = weight_hypotheses(sample, start) + wrong_op_hypotheses(sample) if context.case.reduce else []
        plain = [*fill_hypotheses(context, start), *value_hypotheses(context, start)]
        yield [*plain, *reduced, *stride_hypotheses(context), *reversal_hypotheses(context)]
        yield copy_hypotheses(
            context, [call for call in self._calls if call.payload.tables == context.payload.tables], start
        )
        flips = [*flip_hypotheses(context, start), *burst_hypotheses(context, start)]
        yield [*flips, *precision_hypotheses(sample), *input_flip_hypotheses(sample)]
        yield from share_hypotheses(context, self._calls, start)
        yield copy_hypotheses(
            context, [call for call in self._calls if call.payload.tables != context.payload.tables], start
        )
        yield copy_hypotheses(context, distant_calls(context, start), start)


def _least_score(hypothesis: Hypothesis) -> float:
    return _SEARCH_MARGIN if hypothesis.source else 0


def _is_beyond_doubt(match: Match) -> bool:
    """Whether to stop searching.

    A run within one window occurs in many calls at odd offsets, and a plainer source may lie further back.
    """
    by_chance = (
        match.hypothesis.source is not None
        and match.hypothesis.cost > _ODD_SOURCE
        and match.wrong_bytes < _LONGER_THAN_A_WINDOW
    )
    return match.score >= max(_BEYOND_DOUBT, _NEARLY_FULL * match.hypothesis.rate * match.wrong_bytes) and not by_chance


def _rivals(match: Match, matches: list[Match]) -> int:
    """How many other sources fit about as well: a short run may occur more than once in a long buffer."""
    if match.hypothesis.source is None:
        return 0
    start = match.runs[0][0]
    close = [
        other.hypothesis
        for other in matches
        if other.hypothesis.kind == match.hypothesis.kind and other.score > match.score - _AS_GOOD
    ]
    return len({(hypothesis.calls_ago, hypothesis.source(start)) for hypothesis in close if hypothesis.source}) - 1
