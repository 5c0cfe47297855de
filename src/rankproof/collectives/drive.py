"""Works through a plan in batches, once or for a set time, and keeps the ledger."""

from collections.abc import Iterator
from dataclasses import dataclass

from rankproof.collectives.evidence import Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.payload.mixing import mix
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.footprint import must_skip
from rankproof.collectives.plan.halted import likely_to_halt
from rankproof.collectives.probe import BATCH_SECONDS, CALL_COST, Prober, round_cost
from rankproof.model.cases import Case
from rankproof.units import MIB

# In bytes of work. A trial cannot be interrupted, so more repeats than this are split over several.
_LONGEST_TRIAL = 256 * MIB
# Enough for each part of a split trial to expose buffers that are used in turn.
_FEWEST_CALLS = 4
_FIRST_BATCH = 16 * CALL_COST
# Waits are priced as on a fast library, so that a batch of them is never much too long.
_FAST_BYTES_PER_SECOND = 1 << 30
# A soak takes new tables this often, so that it does not only reshuffle one set of values.
_RESEED_SECONDS = 20


@dataclass(frozen=True, slots=True)
class _Chunk:
    """Some or all of the calls that the plan has for one case."""

    case: Case
    calls: int
    cost: int
    is_first: bool


def drive(prober: Prober, options: Options, ledger: Ledger) -> None:
    """Run the plan from where the ledger stands, so that a job which is launched anew resumes."""
    chunks = _runnable_chunks(prober, options, ledger)
    total, done = sum(chunk.cost for chunk in chunks), sum(chunk.cost for chunk in chunks[: ledger.position])
    budget: float = _FIRST_BATCH
    skip = likely_to_halt({halt.trial.case for halt in ledger.halts if halt.trial})
    refused: set[Case] = set()
    while chunks and (ledger.seconds < options.duration if options.duration else ledger.position < len(chunks)):
        batch = _take(chunks, ledger.position, budget, cycle=options.duration is not None)
        epoch = int(ledger.seconds // _RESEED_SECONDS) if options.duration else 0
        seed = mix(options.seed, epoch) >> 32 if epoch else options.seed
        wanted = [(position, chunk) for position, chunk in batch if not skip(chunk.case) and chunk.case not in refused]
        trials = [prober.trial(chunk.case, chunk.calls, seed=seed) for _, chunk in wanted]
        result = prober.run(trials)
        for index, trial in enumerate(trials[: result.done]):
            position, chunk = wanted[index]
            again = position >= len(chunks) or not chunk.is_first
            if index not in result.refusals:
                ledger.add_run(trial, result.failure_in(index), again=again)
            elif not again:
                ledger.add_unsupported(trial.case, f"refused: {result.refusals[index]}")
                refused.add(trial.case)
        last_position, last = batch[-1]
        ledger.position = wanted[result.done][0] if result.done < len(wanted) else last_position + 1
        spent = sum(chunk.cost for position, chunk in batch if position < ledger.position)
        done += spent
        ledger.fraction = min(1.0, ledger.seconds / options.duration if options.duration else done / total)
        ledger.activity = f"{last.case.op} {last.case.dtype}"
        # The next batch aims at the usual time, but grows by no more than double.
        budget = min(2 * budget, max(spent, budget / 2) * BATCH_SECONDS / max(result.seconds, 1e-3))
        prober.publish()
        if prober.interrupted:
            return
        # A soak in which the library refused every case would otherwise go round for ever.
        if ledger.position >= len(chunks) and not ledger.calls:
            break
    ledger.complete = True


def _runnable_chunks(prober: Prober, options: Options, ledger: Ledger) -> list[_Chunk]:
    """The plan without the cases that are unsupported, which the first launch counts, or too large."""
    plan = plan_sweep(options, prober.runner.capabilities)
    if not ledger.planned and ledger.roster:
        ledger.memory = ledger.roster.memory
    chunks: list[_Chunk] = []
    for trial in plan:
        if reason := prober.why_unsupported(trial.case):
            if not ledger.planned:
                ledger.add_unsupported(trial.case, reason)
        elif must_skip(trial.case, prober.ranks, options, ledger.memory):
            ledger.too_large.add(trial.case)
        else:
            chunks.extend(_split(trial, round_cost(trial.case, prober.ranks, _FAST_BYTES_PER_SECOND)))
    ledger.planned = len(plan)
    return chunks


def _split(trial: Trial, cost_per_call: int) -> Iterator[_Chunk]:
    most = max(_FEWEST_CALLS, _LONGEST_TRIAL // cost_per_call)
    for start in range(0, trial.calls, most):
        calls = min(most, trial.calls - start)
        yield _Chunk(trial.case, calls, calls * cost_per_call, is_first=start == 0)


def _take(chunks: list[_Chunk], position: int, budget: float, *, cycle: bool) -> list[tuple[int, _Chunk]]:
    """The next chunks that fit the budget, with their positions: at least one."""
    batch: list[tuple[int, _Chunk]] = []
    while cycle or position < len(chunks):
        chunk = chunks[position % len(chunks)]
        if batch and chunk.cost > budget:
            break
        batch.append((position, chunk))
        budget -= chunk.cost
        position += 1
    return batch
