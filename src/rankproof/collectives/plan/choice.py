"""The plan that a set of options asks for."""

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.deep import deep_trials
from rankproof.collectives.plan.profiles import plain_trials


def plan_sweep(options: Options, capabilities: Capabilities) -> list[Trial]:
    """Every case once, in the order of running, those that the back end lacks included. The same on every rank."""
    return (
        deep_trials(options, capabilities) if options.profile == "deep" else list(plain_trials(options, capabilities))
    )
