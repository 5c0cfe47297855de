"""What metadata may claim before it is taken for damage. All lie far above real models; the manual lists them."""

from rankproof.units import GIB, MIB

DIMENSIONS = 32
ELEMENTS = 1 << 48
"""Of one tensor."""
SHARDS = 50_000_000
RANKS = 1_000_000
"""Also the files of one numbered series."""
NESTING = 1_000
PICKLE_BYTES = GIB
PICKLE_STACK = 10_000_000
JSON_BYTES = 256 * MIB
HEADER_BYTES = 100_000_000
"""Of a safetensors file; the format's own limit."""
NAME_LENGTH = 4_096
FINDINGS = 1_000
"""Listed in a report. Any more are counted."""
