"""Keeps a killed MPICH job from leaving its shared memory behind.

MPICH names the segment after the launcher's process id and removes it only in MPI_Finalize. A later job whose launcher
gets the same id attaches to the old one, and fails in MPI_Init with "Out of memory".
"""

import re
from contextlib import suppress
from pathlib import Path

_SEGMENT = re.compile(r"/dev/shm/mpich_shm_[0-9a-f]+_\d+$", re.MULTILINE)


def mapped_segments(process: int | str = "self") -> set[Path]:
    """MPICH's shared memory files that this process has mapped."""
    with suppress(OSError):
        return set(map(Path, _SEGMENT.findall(Path(f"/proc/{process}/maps").read_text(errors="replace"))))
    return set()


def unlink_own_segments() -> None:
    """Call once every rank has started. The memory lives on for as long as they map it."""
    for path in mapped_segments():
        with suppress(OSError):
            path.unlink()
