"""The report's tables."""

from collections.abc import Sequence

from rankproof.model.grad import Check, Parameter, ParameterPlacement, Weight, topology_table
from rankproof.model.report import Table


def _error(parameter: Parameter) -> float:
    return abs(parameter.scale - 1) + parameter.residual


def worst_steps(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
    worst: dict[tuple[str, str], Parameter] = {}
    for each in parameters:
        worst[each.check, each.name] = max(worst.get((each.check, each.name), each), each, key=_error)
    return tuple(worst.values())


def tabulate(
    checks: Sequence[Check],
    weights: Sequence[Weight] = (),
    parameters: Sequence[Parameter] = (),
    placements: Sequence[ParameterPlacement] = (),
    batches: Sequence[Sequence[int]] = (),
) -> tuple[Table, ...]:
    tables = (
        Table(
            "Checks", ("check", "result", "on what, or why not"), tuple((c.name, c.status, c.detail) for c in checks)
        ),
        topology_table(placements, batches),
        Table(
            "Weight of a token (1 is right)",
            ("step", "rank", "microbatch", "tokens", "share", "weight"),
            tuple(
                (
                    str(each.step),
                    "+".join(map(str, each.ranks)),
                    str(each.microbatch),
                    "" if each.tokens is None else f"{each.tokens:g}",
                    f"{each.share:.4g}",
                    "" if each.weight is None else f"{each.weight:.3f}",
                )
                for each in weights
            ),
        ),
        Table(
            "Gradient against the right one, worst first",
            ("parameter", "check", "step", "scale", "residual"),
            tuple(
                (each.name, each.check, str(each.step), f"{each.scale:.3f}", f"{each.residual:.1e}")
                for each in sorted(parameters, key=_error, reverse=True)
            ),
        ),
    )
    return tuple(table for table in tables if table.rows)
