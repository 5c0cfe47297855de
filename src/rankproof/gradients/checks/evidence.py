"""What the checks go by: the first run, the outcomes so far, and further runs, each made when first needed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Generic, TypeVar

from msgspec.structs import replace

from rankproof.gradients.checks.matching import match_calls
from rankproof.gradients.checks.slopes import Derivative
from rankproof.gradients.checks.steps import TrainingRun, line_up
from rankproof.gradients.checks.weighing import MeasuredShares, weigh
from rankproof.gradients.options import Options
from rankproof.gradients.records import StopReason, Trace
from rankproof.gradients.reruns import Move, Rerun, Rerunner
from rankproof.gradients.results import CheckOutcome, NotApplicable, RerunFault

T = TypeVar("T")

FOUND_WITHOUT = "the fault was found without it"
# The derivative's first step sets the directions, and each later one measures a group.
_LEAST_STEPS, _MOST_STEPS = 3, 9
# Exact in floating point, and small enough for a norm of 400 to pass a threshold of 0.1.
_SHRINK = 2.0**-12


class _Once(Generic[T]):
    """Remembers a function's result, or why there is none."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: list[T | NotApplicable | RerunFault] = []

    def __call__(self) -> T:
        if not self._made:
            try:
                self._made.append(self._make())
            except (NotApplicable, RerunFault) as reason:
                self._made.append(reason)
        if isinstance(made := self._made[0], NotApplicable | RerunFault):
            raise made
        return made


class Evidence:
    """One job as the checks see it. `is_control` marks the one-rank job that stands beside the real one."""

    def __init__(
        self, options: Options, traces: Sequence[Trace], halt: StopReason, rerunner: Rerunner, is_control: bool = False
    ) -> None:
        self.options, self.halt = options, halt
        self.run, self.matched = line_up(traces, options.private), match_calls(traces)
        self.outcomes: dict[str, CheckOutcome] = {}
        self.weighs_by_derivative = False
        """Whether `best_weighings` has given the derivative's."""
        self._rerunner, self._is_control = rerunner, is_control
        self._control, self._derivative = _Once(self._run_control), _Once(self._differentiate)

    def has_failed(self, check: str) -> bool:
        return bool(self.outcomes[check].findings)

    @cached_property
    def weighings(self) -> list[MeasuredShares]:
        """The first run's gradients, as sums of its microbatches' own."""
        return weigh(self.run)

    def best_weighings(self) -> tuple[TrainingRun, list[MeasuredShares]]:
        """The shares to judge the tokens by, and the run that they are from.

        A compiled loss must be run eagerly to be read. The derivative measures the shares where the first run could
        not, and overrules it where activations cross ranks, since a rank's own gradient is then only a part.
        """
        run, weighings = self.run, self.weighings
        with suppress(NotApplicable):
            if any(backward.is_compiled for trace in run.traces for backward in trace.backwards.values()):
                run = self.rerun(Rerun(purpose="eager", steps=self.options.steps, alone=False))
                weighings = weigh(run)
        is_traced = any(weighing.fit for weighing in weighings)
        if not is_traced or (run.topology.exchanges and not all(weighing.is_right for weighing in weighings)):
            with suppress(NotApplicable):
                if measured := self.derivative.weighings():
                    self.weighs_by_derivative = True
                    return self.derivative.base, measured
        return run, weighings

    @property
    def control(self) -> "Evidence":
        """The script on one rank, with its own data."""
        return self._control()

    @property
    def derivative(self) -> Derivative:
        return self._derivative()

    def ranks_may_matter(self, derivative: Derivative) -> bool:
        """Whether anything but one rank's autograd and a measured sum lies between the loss and the gradient."""
        return bool(self.run.topology.exchanges.suspects) or not derivative.is_fitted

    def is_inexact_alone(self) -> bool:
        """Whether one rank is seen to have a gradient that is not its loss's derivative."""
        try:
            return not self.control.derivative.is_exact
        except NotApplicable:
            return False

    def rerun(self, plan: Rerun) -> TrainingRun:
        """Run the script again. Raises `NotApplicable` if that is ruled out, or makes no step."""
        plan = replace(plan, alone=plan.alone or self._is_control)
        if len(self.run.traces) == 1 and not self._is_control:
            raise NotApplicable("there is only one rank")
        if any(outcome.findings for outcome in self.outcomes.values()):
            raise NotApplicable(FOUND_WITHOUT)
        if self.halt == "timeout" or any(trace.ending == "crashed" for trace in self.run.traces):
            raise NotApplicable("the run did not end well")
        if reason := self._rerunner.obstacle(plan):
            raise NotApplicable(reason)
        traces = self._rerunner.rerun(plan)
        if faults := [fault for trace in traces for fault in trace.faults]:
            raise RerunFault(faults)
        run = line_up(traces, self.options.private)
        is_cut_short = len(run.steps) < min(2, plan.steps) and any(trace.ending != "finished" for trace in traces)
        if not run.steps or is_cut_short:
            raise NotApplicable(_why_no_step(plan, traces))
        return run

    def _run_control(self) -> "Evidence":
        alone = self.rerun(Rerun(purpose="control", steps=min(self.options.steps, _MOST_STEPS), alone=True))
        return Evidence(self.options, alone.traces, "", self._rerunner, is_control=True)

    def _differentiate(self) -> Derivative:
        if self.run.reduces_in_step:
            raise NotApplicable("the optimizer reduces the gradients itself, so the whole one is never seen")
        # Measured shares include what clipping does. Without them it must be kept from acting.
        shrink = 1.0 if any(weighing.fit for weighing in self.weighings) else _SHRINK
        steps = min(max(self.options.steps, _LEAST_STEPS), _MOST_STEPS)
        plan = Rerun(purpose="derivative", steps=steps, alone=False, shrink=shrink)

        def probe(moves: Sequence[Move]) -> TrainingRun:
            return self.rerun(replace(plan, moves=tuple(moves), steps=max((move.step for move in moves), default=1)))

        derivative = Derivative(self.rerun(plan), probe)
        if derivative.factors or self._is_control or not self.ranks_may_matter(derivative):
            return derivative
        # Where the shares are unknown, the mismatch may be a factor that changes by step, on one rank too.
        if not (derivative.is_fitted and self.is_inexact_alone()):
            derivative.look_closer()
        return derivative


def _why_no_step(plan: Rerun, traces: Sequence[Trace]) -> str:
    """A crash here may be our doing, so it is given by its line, and not as the script's exception."""
    ends = sorted((trace.end for trace in traces if trace.end), key=lambda end: end.time)
    if refusal := next((end.text for end in ends if end.how == "cut" and end.text), ""):
        return refusal
    crash = next((end for end in ends if end.how == "crashed"), None)
    if crash is None and any(trace.ending == "cut" for trace in traces):
        return "the script made no progress when it was run again; --timeout may be too short"
    if crash and not crash.site:
        return f"the script did not survive another run: {crash.text.splitlines()[-1]}"
    where = f", and stops at {crash.site}" if crash else ""
    if plan.purpose == "replay":
        return (
            f"the script does not run on one rank with the ranks' batches joined{where}: "
            "take labels and masks from the loader, or pass them to the model"
        )
    if plan.alone:
        return f"the script does not run on one rank{where}"
    return f"the script makes no step when it is run again{where}: let it start afresh beside the first run's output"
