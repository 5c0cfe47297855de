"""Which of a library's algorithms `--algorithms all` forces, and which cases each one steers."""

import os
from collections.abc import Callable
from dataclasses import replace

from rankproof.backends.traits import Algorithm
from rankproof.collectives.options import Options
from rankproof.errors import UsageError
from rankproof.model.cases import OPS, Case
from rankproof.units import plural


def list_algorithms(options: Options) -> list[Algorithm]:
    """Those that the back end offers for the ops that the options ask for."""
    assert options.traits.algorithms is not None
    asked, chosen = options.ops or OPS, []
    for algorithm in options.traits.algorithms.offered():
        if ops := tuple(op for op in algorithm.ops if op in asked):
            chosen.append(replace(algorithm, ops=ops))
    return sorted(chosen, key=lambda algorithm: OPS.index(algorithm.ops[0]))


def choose_algorithms(options: Options) -> tuple[list[Algorithm], list[str]]:
    """Those to force, and notes on those that the user's variables, the profile or the back end rule out."""
    forcing, offered = options.traits.algorithms, list_algorithms(options)
    assert forcing is not None
    names = {name for algorithm in offered for name, _ in algorithm.choice + algorithm.switches}
    notes = [f"you set {name}={os.environ[name]}, so every launch kept that" for name in sorted(names & {*os.environ})]
    allowed = [
        algorithm
        for algorithm in offered
        if all(os.environ.get(name, value).lower() == value.lower() for name, value in algorithm.choice)
    ]
    reached = [
        algorithm
        for algorithm in allowed
        if options.profile == "deep" or forcing.reached_by(algorithm.choice)(Case(algorithm.ops[0], "int32", 1))
    ]
    if len(reached) < len(allowed):
        others = plural(len(allowed) - len(reached), "algorithm")
        notes.append(f"{others} for non-blocking and uneven calls did not run: --profile deep makes such calls")
    return reached, notes + forcing.left_out()


def check_forced(options: Options) -> None:
    """Refuse variables that do anything but force an algorithm. They may come from a token that a stranger wrote."""
    forcing = options.traits.algorithms
    for name, value in options.forced:
        if forcing is None or not forcing.is_forcing(name, value):
            raise UsageError(f"{name[:60]!r} set to {value[:60]!r} forces no algorithm that rankproof knows")


def reached_by(options: Options) -> Callable[[Case], bool]:
    """A test of whether a case runs the algorithm that this launch forces. All do, if it forces none."""
    forcing = options.traits.algorithms
    return forcing.reached_by(options.forced) if forcing is not None else lambda case: True
