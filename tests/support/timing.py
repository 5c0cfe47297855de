"""A job whose calls take the times that a test gives, so that `perf`'s decisions are tested without a clock."""

from dataclasses import replace

from rankproof.backends.protocol import Backend
from rankproof.collectives.evidence import CERTAIN, BatchResult, CallTimes, Explanation, Failure, Observation
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.roster import Roster
from rankproof.collectives.session import run_session
from rankproof.collectives.verdict.conclude import conclude
from rankproof.model.sweep import Library
from rankproof.units import members, spans_of
from support.perf import settings

LATENCY, BYTES_PER_SECOND = 20e-6, 1e9
ERROR = Explanation("error", CERTAIN, "the call raised RuntimeError: connection reset")


class TimedModel(Backend):
    """A runner whose links have `share(sender, receiver)` of 1 GB/s, and whose ranks have their own `delays`.

    A trial costs what it does on real ranks: all its calls, the one that prepares them, and each head start.
    """

    rank = 0
    library = Library("MPICH", "5.0.2")
    libraries = (library,)

    def __init__(self, size, share=lambda sender, receiver: 1, delays=None, raises=lambda trial: False):
        self.size, self.capabilities = size, self
        self._share, self._delays, self._raises = share, delays or {}, raises
        self.trials, self.is_interrupted = [], False

    def bind(self, requests):
        raise NotImplementedError

    def run(self, trials):
        result, busy = BatchResult(len(trials), stop=self.is_interrupted), dict.fromkeys(range(self.size), 0.0)
        for index, trial in enumerate(trials):
            self.trials.append(trial)
            case, plan = trial.case, trial.timing
            ranks = case.group or range(self.size)
            if self._raises(trial):
                seen = Observation(ranks[0], trial.seed, trial.serial, explanations=(ERROR,))
                result.failures[index] = Failure(case, trial.seed, trial.serial, 1, 1, spans_of(ranks), (seen,))
                result.errors[index], result.done = spans_of(ranks), index + 1
                break
            seconds = self.seconds(case, ranks)
            cost = trial.calls * seconds
            if plan is None:
                result.checked += trial.calls * case.size
            else:
                timed = self.seconds(case, members(plan.last)) if plan.last else seconds
                result.times[index] = CallTimes.of_rank(0, timed, (timed,))
                cost = (1 + plan.warmup) * seconds + trial.calls * (plan.head_start + timed)
            busy |= dict.fromkeys(ranks, max(busy[rank] for rank in ranks) + cost)
        return replace(result, seconds=max(busy.values()))

    def seconds(self, case, ranks):
        """A call's time, when it waits only for these ranks."""
        share = self._share(case.group[case.root], case.group[1 - case.root]) if case.group else 1
        return LATENCY + case.size / BYTES_PER_SECOND / share + max(self._delays.get(rank, 0) for rank in ranks)


def roster_of(size, per_host=1, device="host"):
    hosts = {f"node{start // per_host}": ((start, start + per_host),) for start in range(0, size, per_host)}
    return Roster(size, TimedModel.libraries, {"host": hosts, "device": {device: ((0, size),)}})


def perf_on(model, per_host=1, *, baseline=None, dtypes=("float32",), explain_time=30, publish=None, **flags):
    """Run all of `perf` on the model, by default at one small size, and give its report."""
    table = settings(**{"minbytes": 1024, "maxbytes": 1024, **flags})
    options = Options(
        backend="mpi", profile="perf", perf=table, dtypes=dtypes, reductions=("sum",), explain_time=explain_time
    )
    ledger = Ledger(roster_of(model.size, per_host), baseline=baseline)
    run_session(model, options, ledger, lambda: publish and publish(ledger))
    return conclude(ledger, options, model.size)


def blamed(report):
    return [(finding.blame.culprit, finding.blame.hosts) for finding in report.findings]
