"""What a sweep covered, as a table for people and a grid for the HTML report."""

from rankproof.collectives.ledger import Ledger, OpAccount
from rankproof.collectives.plan.switches import switches
from rankproof.model.cases import OPS
from rankproof.model.report import Counts, Table
from rankproof.model.sweep import Cell
from rankproof.units import exact_size


def count_cases(accounts: list[OpAccount]) -> Counts:
    tallies = [tally for account in accounts for tally in account.by_size.values()]
    return sum((Counts(tally.passed, tally.failed, tally.unsupported) for tally in tallies), Counts())


def coverage_table(ledger: Ledger) -> Table:
    """Make a row for each op, with its counts and what it was run with."""
    rows = []
    for op in (op for op in OPS if op in ledger.ops):
        account = ledger.ops[op]
        counts, sizes = count_cases([account]), sorted(account.sizes)
        span = f"{len(sizes)}, up to {exact_size(sizes[-1])}" if len(sizes) > 1 else "".join(map(exact_size, sizes))
        numbers = (f"{number:,}" for number in (counts.passed, counts.failed, counts.unsupported))
        rows.append((op, *numbers, _list_or_count(account.dtypes), _list_or_count(account.reductions), span or "-"))
    return Table("", ("op", "passed", "failed", "unsupported", "dtypes", "reductions", "sizes"), tuple(rows))


def _list_or_count(names: set[str]) -> str:
    return str(len(names)) if len(names) > 1 else "".join(names) or "-"


def coverage_grid(ledger: Ledger, library: str, ranks: int) -> tuple[Cell, ...]:
    """Make a cell for each op and power of two, with the library's documented switches that lie in it."""
    cells = []
    for op in (op for op in OPS if op in ledger.ops):
        known = [switch for switch in switches() if switch.belongs_to(library, op) and switch.unit == "bytes"]
        for bits, tally in sorted(ledger.ops[op].by_size.items()):
            names = tuple(
                f"{exact_size(size)}: {switch.name}"
                for switch in known
                for size in sorted(switch.counts(ranks, 1))
                if size.bit_length() == bits
            )
            cells.append(Cell(op, (1 << bits) >> 1, tally.passed, tally.failed, tally.unsupported, names))
    return tuple(cells)
