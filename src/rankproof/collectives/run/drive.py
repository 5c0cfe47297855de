"""Works through a plan in batches, once or for a set time, and keeps the ledger."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankproof.collectives.evidence import Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.payload.mixing import mix
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.halted import likely_to_halt
from rankproof.collectives.plan.profiles import why_unsupported
from rankproof.collectives.run.runner import Runner
from rankproof.model.cases import Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB

# The ranks compare notes this often, which is also how soon they can all stop.
_BATCH_SECONDS = 0.25
# What a call costs besides its bytes, as bytes.
_CALL_COST = 128 * KIB
_LONGEST_TRIAL = 256 * MIB
_RESEED_SECONDS = 20


@dataclass(frozen=True, slots=True)
class _Step:
    case: Case
    calls: int
    cost: int
    again: bool


def drive(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """Goes on from where the ledger stands, so that a job launched anew resumes."""
    steps = _runnable_steps(runner, options, ledger)
    total, done = sum(step.cost for step in steps), sum(step.cost for step in steps[: ledger.position])
    budget = 16.0 * _CALL_COST
    skip = likely_to_halt({halt.trial.case for halt in ledger.halts if halt.trial})
    refused: set[Case] = set()
    while steps and (ledger.seconds < options.duration if options.duration else ledger.position < len(steps)):
        batch = _take(steps, ledger.position, budget, cycle=options.duration is not None)
        # A soak takes new tables now and then, so that it does not only reshuffle one set of values.
        epoch = int(ledger.seconds // _RESEED_SECONDS) if options.duration else 0
        seed = mix(options.seed, epoch) >> 32 if epoch else options.seed
        places, trials = [], []
        for position, step in batch:
            if not skip(step.case) and step.case not in refused:
                places.append(position)
                trials.append(Trial(step.case, step.calls, seed, ledger.serial))
                ledger.serial += step.calls * step.case.depth
        outcome = runner.run(trials)
        for index, trial in enumerate(trials[: outcome.done]):
            again = places[index] >= len(steps) or steps[places[index]].again
            if index not in outcome.refusals:
                ledger.add_run(trial, outcome.failures.get(index), again=again)
            elif not again:
                ledger.add_unsupported(trial.case, f"refused: {outcome.refusals[index]}")
                refused.add(trial.case)
        end = places[outcome.done] if outcome.done < len(places) else batch[-1][0] + 1
        spent = sum(step.cost for position, step in batch if position < end)
        done, ledger.position = done + spent, end
        ledger.seconds += outcome.seconds
        ledger.explain_seconds += outcome.explain_seconds
        ledger.checked += outcome.checked
        ledger.fraction = min(1.0, ledger.seconds / options.duration if options.duration else done / total)
        ledger.activity = f"{batch[-1][1].case.op} {batch[-1][1].case.dtype}"
        budget = min(2 * budget, max(spent, budget / 2) * _BATCH_SECONDS / max(outcome.seconds, 1e-3))
        publish()
        if outcome.stop:
            return
        if ledger.position >= len(steps) and not ledger.calls:
            break
    ledger.complete = True


def _runnable_steps(runner: Runner, options: Options, ledger: Ledger) -> list[_Step]:
    plan = plan_sweep(options, runner.capabilities)
    steps: list[_Step] = []
    for trial in plan:
        if (reason := why_unsupported(trial.case, runner.capabilities)) is None:
            steps.extend(_split(trial, runner.capabilities.size))
        elif not ledger.planned:
            ledger.add_unsupported(trial.case, reason)
    ledger.planned = len(plan)
    return steps


def _split(trial: Trial, world: int) -> Iterator[_Step]:
    """Many repeats run as several trials, so that the ranks can stop between them."""
    case = trial.case
    cost = (max(buffer_counts(case, case.group_size(world))) * case.itemsize + _CALL_COST) * case.depth
    most = max(4, _LONGEST_TRIAL // cost)
    for start in range(0, trial.calls, most):
        calls = min(most, trial.calls - start)
        yield _Step(case, calls, calls * cost, start > 0)


def _take(steps: list[_Step], position: int, budget: float, *, cycle: bool) -> list[tuple[int, _Step]]:
    batch: list[tuple[int, _Step]] = []
    while (cycle or position < len(steps)) and (not batch or steps[position % len(steps)].cost <= budget):
        batch.append((position, steps[position % len(steps)]))
        budget -= batch[-1][1].cost
        position += 1
    return batch
