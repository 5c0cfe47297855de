"""Finds a script's live objects by type. Copies and unpickled ones pass through no constructor that could be hooked."""

import gc
from collections.abc import Set
from itertools import chain, compress, starmap, tee
from typing import Any


def objects_of(kinds: Set[type]) -> list[Any]:
    """The objects of exactly these types.

    No bytecode runs during the search, so no other thread does: one that is building a tuple fails if we hold it.
    """
    objects, same = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(kinds.__contains__, map(type, same))))


def instances_of(base: type) -> list[Any]:
    """The objects of this class and of its subclasses."""
    kinds, unvisited = set(), [base]
    while unvisited:
        kinds.add(kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)
    return objects_of(kinds)
