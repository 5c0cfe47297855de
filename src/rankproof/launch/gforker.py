"""What a rank must do differently under MPICH's mpiexec.gforker."""

import io
import sys
from contextlib import suppress

import psutil


def is_under_gforker() -> bool:
    """That launcher never answers MPI_Abort, and stops forwarding a stream at its first byte outside ASCII."""
    with suppress(psutil.Error):
        return any("gforker" in parent.name() for parent in psutil.Process().parents()[:3])
    return False


def print_only_ascii() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="ascii", errors="backslashreplace")
