"""Covers a wrong buffer with guesses that reproduce it, and puts the result into words."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankproof.collectives.diagnose.copies import copy_guesses, share_guesses
from rankproof.collectives.diagnose.fills import fill_guesses, flip_guesses
from rankproof.collectives.diagnose.formulas import Sample
from rankproof.collectives.diagnose.guess import Fit, Guess, try_guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.diagnose.origins import Call, calls_to_search, distant_calls
from rankproof.collectives.diagnose.precision import input_flip_guesses, precision_guesses
from rankproof.collectives.diagnose.shuffles import reversal_guesses, scramble_guess
from rankproof.collectives.diagnose.strides import stride_guesses
from rankproof.collectives.diagnose.weights import weight_guesses
from rankproof.collectives.diagnose.wording import as_reading
from rankproof.collectives.diagnose.wrong_ops import wrong_op_guesses
from rankproof.collectives.evidence import Explanation
from rankproof.model.cases import Array

_SECONDS = 1.5
_MOST_PIECES = 96
# A fit this far above chance ends the search for others.
_BEYOND_DOUBT = 96
_ODD_SOURCE, _LONGER_THAN_A_WINDOW = 14, 1 << 17
# A piece that scores less may be chance; a few of them are, wherever two real pieces meet.
_WEAK, _MOST_WEAK = 12, 4
# Data that was searched for must beat chance by this much; other guesses only describe the bytes.
_SEARCH_MARGIN = 4


def explain(inquiry: Inquiry) -> tuple[Explanation, ...]:
    """Every kind that accounts for all the wrong bytes, the best first."""
    with np.errstate(all="ignore"):
        return _Search(inquiry).run()


class _Search:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._damage = inquiry, inquiry.damage
        self._deadline = time.monotonic() + _SECONDS

    @cached_property
    def _calls(self) -> list[Call]:
        return calls_to_search(self._inquiry)

    def run(self) -> tuple[Explanation, ...]:
        fits = self._fits_at(self._damage.first)
        best_of_kind: dict[str, Fit] = {}
        for fit in fits:
            if fit.resume is None:
                best_of_kind.setdefault(fit.guess.kind, fit)
        explanations = [as_reading(self._inquiry, [fit], [], _rivals(fit, fits)) for fit in best_of_kind.values()]
        if (not fits or fits[0].resume is not None) and (patchwork := self._patchwork(fits)):
            explanations.append(patchwork)
        if not explanations and (scramble := scramble_guess(self._inquiry)):
            explanations = [
                as_reading(self._inquiry, [fit], [], 0) for fit in self._try([scramble], self._damage.first)
            ]
        return tuple(sorted(explanations, key=lambda reading: -reading.score))

    def _patchwork(self, fits: list[Fit]) -> Explanation | None:
        """Several guesses in turn, each taking over where the last one fails."""
        item, start = self._damage.dtype.size, self._damage.first
        chosen: list[Fit] = []
        seams: list[tuple[int, int]] = []
        weak = 0
        while True:
            weak += not fits or fits[0].score < _WEAK
            if weak > _MOST_WEAK + len(chosen) // 4 or len(chosen) > _MOST_PIECES or time.monotonic() > self._deadline:
                return None
            if fits:
                chosen.append(fits[0])
                resume = fits[0].resume
            else:
                seams.append((start, start - start % item + item))
                resume = self._damage.next_wrong(seams[-1][1])
            if resume is None:
                break
            start, fits = resume, self._fits_again(chosen, resume) or self._fits_at(resume)
        # Where a cut falls inside an element of a sum, that element mixes two sources and matches neither.
        left = sum(stop - start for start, stop in seams)
        if (
            len(seams) > len(chosen) + 1
            or 16 * left > self._damage.wrong_bytes
            or (seams and not self._inquiry.case.reduce)
        ):
            return None
        reading = as_reading(self._inquiry, chosen, seams, 0)
        return reading if reading.score >= _WEAK + 2 * len(chosen) else None

    def _fits_again(self, chosen: list[Fit], start: int) -> list[Fit]:
        """Faults repeat frame after frame, so what explained one piece is tried first, and in the end all at once."""
        strong = list({id(fit.guess): fit.guess for fit in chosen if fit.score >= _WEAK}.values())
        uses = Counter(id(fit.guess) for fit in chosen)
        if len(repeated := [guess for guess in strong if uses[id(guess)] > 2]) > 1:
            strong = [self._either(repeated)]
        fits = [replace(fit, score=fit.score + fit.guess.cost) for fit in self._try(strong[-4:], start)]
        return sorted((fit for fit in fits if fit.score >= 2 * _WEAK), key=lambda fit: -fit.score)

    def _either(self, guesses: list[Guess]) -> Guess:
        item = self._damage.dtype.size

        def predict(low: int, high: int) -> Array:
            observed = self._damage.observed[low:high].view(f"V{item}" if item > 8 else f"u{item}")
            merged = guesses[0].predict(low, high).view(observed.dtype).copy()
            for guess in guesses[1:]:
                theirs = guess.predict(low, high).view(observed.dtype)
                np.copyto(merged, theirs, where=theirs == observed)
            return merged.view(np.uint8)

        return Guess(guesses[0].kind, predict, "the same again, in turn", 0, guesses[0].rate - 1, scattered=True)

    def _fits_at(self, start: int) -> list[Fit]:
        """The best first."""
        fits: list[Fit] = []
        for guesses in self._guesses_by_effort(start):
            fits += (fit for fit in self._try(guesses, start) if fit.score > _SEARCH_MARGIN * bool(fit.guess.source))
            if any(map(_is_beyond_doubt, fits)):
                break
        return sorted(fits, key=lambda fit: -fit.score)

    def _try(self, guesses: list[Guess], start: int) -> list[Fit]:
        return [fit for guess in guesses if (fit := try_guess(self._damage, guess, start))]

    def _guesses_by_effort(self, start: int) -> Iterator[list[Guess]]:
        inquiry = self._inquiry
        sample = Sample(inquiry, start)
        reduced = weight_guesses(sample, start) + wrong_op_guesses(sample) if inquiry.case.reduce else []
        yield [*fill_guesses(inquiry, start), *reduced, *stride_guesses(inquiry), *reversal_guesses(inquiry)]
        yield copy_guesses(
            inquiry, [call for call in self._calls if call.payload.tables == inquiry.payload.tables], start
        )
        yield [*flip_guesses(inquiry, start), *precision_guesses(sample), *input_flip_guesses(sample)]
        yield from share_guesses(inquiry, self._calls, start)
        yield copy_guesses(
            inquiry, [call for call in self._calls if call.payload.tables != inquiry.payload.tables], start
        )
        yield copy_guesses(inquiry, distant_calls(inquiry, self._damage.observed[start : start + 24]), start)


def _is_beyond_doubt(fit: Fit) -> bool:
    """A run within one window occurs in many calls, at odd offsets. A plainer source may lie further back."""
    by_chance = (
        fit.guess.source is not None and fit.guess.cost > _ODD_SOURCE and fit.wrong_bytes < _LONGER_THAN_A_WINDOW
    )
    return fit.score >= max(_BEYOND_DOUBT, 0.9 * fit.guess.rate * fit.wrong_bytes) and not by_chance


def _rivals(fit: Fit, fits: list[Fit]) -> int:
    """How many other sources fit about as well: a short run may occur more than once in a long buffer."""
    if fit.guess.source is None:
        return 0
    start = fit.runs[0][0]
    close = [each.guess for each in fits if each.guess.kind == fit.guess.kind and each.score > fit.score - 6]
    return len({(guess.calls_ago, guess.source(start)) for guess in close if guess.source}) - 1
