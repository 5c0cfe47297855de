"""Phrases that several findings share."""

from collections.abc import Iterable


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{100 * fraction:.2g}%"


def distinct(sites: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site for site in sites if site))
