"""How much rankproof will read. The manual lists these limits.

Input beyond a limit may be sound, so it raises `BeyondLimit` and never `DamageError`. Whatever shows damage cheaply,
such as a length that contradicts the file's size, is checked before the limit.
"""

from rankproof.checkpoints.results import BeyondLimit
from rankproof.jobs.memory import available_memory
from rankproof.units import GIB, MIB, rough_size

DIMENSIONS = 32
"""The most that numpy 1 can hold."""
CHUNKS = 50_000_000
"""The chunks of one zarr array or OCDBT store."""
REPEATED_ELEMENTS = 1 << 28
"""The elements that an expanded view may have beyond those stored."""
DCP_METADATA_BYTES = 16 * GIB
"""A chunk takes 132 bytes, so 3,400 tensors (Llama 405B and Adam's moments) cut among 16,384 ranks take 7 GiB."""
PICKLE_BYTES = GIB
"""The size of the pickle inside a torch file, and also of that file's zip directory."""
PICKLE_NESTING = 1_000
PICKLE_STACK = 10_000_000
PICKLE_KEY_PARTS = 256
UNPACKED_EXTRA_BYTES = GIB
"""What a compressed DCP item may unpack to, beyond twice its tensor's size."""
JSON_BYTES = 256 * MIB
HEADER_BYTES = 100_000_000
"""The size of a safetensors header. This is the format's own limit."""
OTHER_FILES = 20_000
"""The files and folders in a checkpoint's folder, besides those of its format."""
FINDINGS = 1_000
"""The findings that a report lists. Any more are only counted."""


def check_size(what: str, size: int, limit: int, file: str = "") -> None:
    if size > limit:
        raise BeyondLimit(f"has {size:,} bytes of {what}, above rankproof's limit of {rough_size(limit)}", file)


def check_memory(needed: int, file: str) -> None:
    """Stop now if reading a file would need more memory than is available, and get us killed minutes later."""
    if needed > (available := available_memory()):
        raise BeyondLimit(
            f"would take about {rough_size(needed)} of memory to read, "
            f"above the limit of the {rough_size(available)} that this machine has available",
            file,
        )
