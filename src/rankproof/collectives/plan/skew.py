"""Which rank comes late to which call at the skewed pace, and by how much. It follows from the seed and the serial."""

from rankproof.collectives.payload.mixing import mix

# In seconds, each stretched by a random factor of up to 2. At the first, every rank is on time.
DELAYS = (0.0, 5e-6, 100e-6, 2e-3, 20e-3)
LONGEST_DELAY = 2 * DELAYS[-1]
MEAN_DELAY = 1.5 * sum(DELAYS) / len(DELAYS)
MOST_TURNS = 8
"""In a larger group, ranks that lie this far apart share a turn."""


def skew_cycle(group_size: int) -> int:
    """In any this many calls in a row, every rank is late by every delay."""
    return min(group_size, MOST_TURNS) * len(DELAYS)


def lateness(seed: int, serial: int, place: int, group_size: int) -> float:
    """The seconds that the rank at this place waits before this call."""
    turns = min(group_size, MOST_TURNS)
    if place % turns != serial % turns:
        return 0.0
    return DELAYS[serial // turns % len(DELAYS)] * (1 + mix(seed, serial) / 2**64)
