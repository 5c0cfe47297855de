"""Repeats a finding's calls until the fault shows, or until enough have passed to say that it is gone."""

from dataclasses import replace

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import in_offered_form
from rankproof.collectives.probe import BATCH_SECONDS, Prober

_FIRST_CALLS = 4


def replay_calls(prober: Prober, options: Options, ledger: Ledger) -> None:
    """Run a token's trials in rounds. The first has the finding's very data, and later ones have fresh data."""
    *lead_up, target = (adapt_trial(trial, prober.runner.capabilities) for trial in options.replay)
    lead_up = [trial for trial in lead_up if prober.can_run(trial.case)]
    ledger.planned, ledger.activity = len(lead_up) + 1, f"replaying {target.case.op}"
    if reason := prober.why_unsupported(target.case):
        ledger.add_unsupported(target.case, reason)
        ledger.complete = True
        return
    made, calls = 0, _FIRST_CALLS
    while made < target.calls and not ledger.failures:
        trials = [*lead_up, replace(target, calls=min(calls, target.calls - made))]
        if made:
            trials = [prober.trial(old.case, old.calls, seed=old.seed, explain=old.explain) for old in trials]
        else:
            for trial in trials:
                prober.reserve(trial)
        result = prober.run(trials)
        if refusal := result.refusals.get(len(lead_up)):
            ledger.add_unsupported(target.case, f"refused: {refusal}")
            break
        for index, trial in enumerate(trials[: result.done]):
            ledger.add_run(trial, result.failure_in(index), again=made > 0)
        made += trials[-1].calls
        if result.seconds < BATCH_SECONDS:
            calls *= 2
        ledger.fraction = made / target.calls
        prober.publish()
        if prober.interrupted:
            return
    ledger.complete = True


def adapt_trial(trial: Trial, capabilities: Capabilities) -> Trial:
    """The nearest trial that can run here. The user may replay on fewer ranks, or on another back end."""
    case, ranks = trial.case, capabilities.size
    group = tuple(rank for rank in case.group or () if rank < ranks)
    case = replace(case, group=group if len(group) > 1 else None)
    roots = case.group_size(ranks)
    if case.op == "send_recv":
        roots -= 1  # Its root is a distance, and no rank sends to itself.
    return replace(trial, case=in_offered_form(replace(case, root=case.root % roots), capabilities))
