"""The plan that a set of options asks for."""

from heapq import merge

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.algorithms import reached_by
from rankproof.collectives.plan.deep import deep_trials
from rankproof.collectives.plan.hazards import hazard_trials
from rankproof.collectives.plan.huge import huge_trials
from rankproof.collectives.plan.profiles import plain_trials


def plan_sweep(options: Options, capabilities: Capabilities) -> list[Trial]:
    """Every case once, in the order of running, those that the back end lacks included. The same on every rank."""
    is_deep, reaches = options.profile == "deep", reached_by(options)
    steady: list[Trial] = []
    if "steady" in options.chosen_paces:
        steady = deep_trials(options, capabilities) if is_deep else list(plain_trials(options, capabilities))
    planned = {trial.case for trial in steady}
    hazards = [
        trial for trial in hazard_trials(options, capabilities) if trial.case not in planned and reaches(trial.case)
    ]
    if options.duration is None:
        # The huge cases come last, since a rank may not survive them.
        return steady + hazards + list(huge_trials(options, capabilities) if is_deep and steady else ())
    # A soak may end before the plan does, and must have met every pace and kind of value by then.
    kinds: dict[object, list[Trial]] = {None: steady}
    for trial in hazards:
        kinds.setdefault((trial.case.values, trial.case.pace, trial.case.partner is None), []).append(trial)
    return _interleave(list(kinds.values()))


def _interleave(lists: list[list[Trial]]) -> list[Trial]:
    """All the trials, with those of each list in order and evenly spread."""
    placed = ([(number / len(trials), trial) for number, trial in enumerate(trials)] for trials in lists)
    return [trial for _, trial in merge(*placed, key=lambda pair: pair[0])]
