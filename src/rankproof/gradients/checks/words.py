"""Phrases that several findings share."""

from collections.abc import Iterable, Sequence


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{100 * fraction:.2g}%"


def distinct(sites: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site for site in sites if site))
