"""Repeats a finding's calls until the fault shows, or until enough have passed to say that it is gone."""

from collections.abc import Callable
from dataclasses import replace

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import in_offered_form, why_unsupported
from rankproof.collectives.run.runner import Runner

_FIRST_CALLS, _ROUND_SECONDS = 4, 0.25


def replay_calls(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """The first round has the very data of the finding. Later ones have fresh data and the same lead-up."""
    *lead_up, target = (_fit(trial, runner.capabilities) for trial in options.replay)
    lead_up = [trial for trial in lead_up if why_unsupported(trial.case, runner.capabilities) is None]
    ledger.planned, ledger.activity = len(lead_up) + 1, f"replaying {target.case.op}"
    if reason := why_unsupported(target.case, runner.capabilities):
        ledger.add_unsupported(target.case, reason)
        ledger.complete = True
        return
    made, calls = 0, _FIRST_CALLS
    while made < target.calls and not ledger.failures:
        trials = [*lead_up, replace(target, calls=min(calls, target.calls - made))]
        for index, trial in enumerate(trials):
            trials[index] = trial = replace(trial, serial=ledger.serial) if made else trial
            ledger.serial = max(ledger.serial, trial.serial + trial.calls * trial.case.depth)
        outcome = runner.run(trials)
        if refusal := outcome.refusals.get(len(lead_up)):
            ledger.add_unsupported(target.case, f"refused: {refusal}")
            break
        for index, trial in enumerate(trials[: outcome.done]):
            ledger.add_run(trial, outcome.failures.get(index), again=made > 0)
        made += trials[-1].calls
        calls *= 2 if outcome.seconds < _ROUND_SECONDS else 1
        ledger.seconds, ledger.checked = ledger.seconds + outcome.seconds, ledger.checked + outcome.checked
        ledger.fraction = made / target.calls
        publish()
        if outcome.stop:
            return
    ledger.complete = True


def _fit(trial: Trial, capabilities: Capabilities) -> Trial:
    """The user may replay on fewer ranks than the finding had, or on another back end."""
    case, ranks = trial.case, capabilities.size
    group = tuple(rank for rank in case.group or () if rank < ranks)
    case = replace(case, group=group if len(group) > 1 else None)
    roots = case.group_size(ranks) - (case.op == "send_recv")
    return replace(trial, case=in_offered_form(replace(case, root=case.root % roots), capabilities))
