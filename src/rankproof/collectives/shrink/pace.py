"""Which pace a fault needs. A race may show at any pace by luck, so this compares how often, and not whether."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rankproof.collectives.diagnose.causes import pace_order, simplicity
from rankproof.collectives.evidence import Failure
from rankproof.model.cases import PACES, Case
from rankproof.model.sweep import Particulars
from rankproof.units import exact_size, plural

Attempt = Callable[[Case, int], Failure | None]
"""Makes so many rounds of a case."""

_FIRST_CALLS, _MOST_CALLS = 48, 50_000
# So many wrong calls at one pace, and at most this share of them at another, are no chance.
_ENOUGH_WRONG, _FAR_FEWER = 12, 1 / 4


@dataclass
class PaceRate:
    """How one case has fared."""

    case: Case
    calls: int = 0
    wrong: int = 0
    failure: Failure | None = None

    @property
    def rate(self) -> float:
        return self.wrong / max(1, self.calls)


@dataclass(frozen=True)
class PaceFinding:
    """The simplest pace that shows the fault about as often as any, the steady pace, and the worst of the others."""

    best: PaceRate
    steady: PaceRate
    paced: PaceRate

    def line(self) -> str:
        best, steady = self.best, self.steady
        if best is steady:
            return (
                f"shows at the steady pace too: wrong in {steady.wrong:,} of {plural(steady.calls, 'steady call')}, "
                f"and in {self.paced.wrong:,} of {self.paced.calls:,} with {_flag(self.paced.case)}"
            )
        verb = "shows most" if steady.wrong else "shows only"
        return (
            f"{verb} with {_flag(best.case)}, {_describe(best.case)}: wrong in {best.wrong:,} of "
            f"{plural(best.calls, 'such call')}, and in {f'{steady.wrong:,}' if steady.wrong else 'none'} of "
            f"{steady.calls:,} steady ones"
        )

    def facts(self) -> Particulars:
        return {"pace": self.best.case.pace, "steady_calls": self.steady.calls, "steady_wrong_calls": self.steady.wrong}


def likeliest(failures: list[Failure]) -> Failure | None:
    """The failure at another pace than steady that is easiest to see again, if there is one."""
    paced = [failure for failure in failures if failure.case.pace != "steady"]
    most = max(map(_share_struck, paced), default=0)
    frequent = [failure for failure in paced if _share_struck(failure) >= most / 2]
    return min(frequent, key=lambda failure: (failure.case.count <= 16, simplicity(failure.case)), default=None)


def paces_to_compare(case: Case, failures: list[Failure]) -> list[Case]:
    """The case at the steady pace, and at each that has failed or is part of one that has."""
    failed = {failure.case.pace for failure in failures}
    paces = failed.union(["steady"], *(PACES[pace] for pace in failed))
    return sorted({case, *(replace(case, pace=pace, partner=None) for pace in paces)}, key=pace_order)


def compare_paces(
    cases: list[Case], failed: Case, attempt: Attempt, can_afford: Callable[[list[Case], int], bool]
) -> PaceFinding | None:
    """Give each case as many calls, twice as many each turn, until one has failed often enough to tell.

    The first case is the steady one, and `failed` is from the sweep. None means that too few failed again.
    """
    rates, calls = [PaceRate(case) for case in cases], _FIRST_CALLS
    contenders = rates
    while max(rate.wrong for rate in rates) < _ENOUGH_WRONG and calls <= _MOST_CALLS:
        # Where time is short, it goes to the steady pace and the likeliest of the others.
        choices = (contenders, [rates[0], max(rates[1:], key=lambda rate: (rate.rate, rate.case == failed))])
        contenders = next((some for some in choices if can_afford([rate.case for rate in some], calls)), [])
        if not contenders:
            break
        for rate in contenders:
            rounds = -(-calls // rate.case.depth)
            rate.calls += rounds * rate.case.depth // (2 if rate.case.partner else 1)
            if failure := attempt(rate.case, rounds):
                rate.wrong, rate.failure = rate.wrong + failure.struck, rate.failure or failure
        calls *= 2
    if max(rate.wrong for rate in rates) < _ENOUGH_WRONG // 2:
        return None
    highest = max(rate.rate for rate in rates)
    best = next(rate for rate in rates if rate.rate > highest * _FAR_FEWER)
    return PaceFinding(best, rates[0], max(rates[1:], key=lambda rate: rate.rate))


def _share_struck(failure: Failure) -> float:
    return failure.struck / (failure.calls * failure.case.depth)


def _flag(case: Case) -> str:
    return f"--pace {','.join(PACES[case.pace])}"


def _describe(case: Case) -> str:
    if case.partner:
        size = exact_size(case.partner.count * case.itemsize)
        return f"among calls of {case.partner.op} of {size}"
    return {
        "burst": "where calls follow each other at once",
        "burst-overwrite": "where each input is overwritten as soon as the call returns",
        "skewed": "where a rank comes late",
        "burst-skewed": "where calls follow each other at once and a rank comes late",
    }[case.pace]
