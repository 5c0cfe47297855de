"""Seeded damage to bytes, for the tests that no content ends in a traceback."""


def mutate_bytes(content, rng):
    at = rng.randrange(len(content) + 1)
    stop = at + rng.choice([1, 1, 1, 2, 8, 64])
    old = content[at:stop]
    new = rng.choice([bytes(byte ^ 1 << rng.randrange(8) for byte in old), rng.randbytes(len(old)), b"", old * 2])
    return content[:at] + new + content[stop:]
