"""Plants faults beneath real libraries, so that rankproof's own code is unchanged: in MPICH's calls, or in sockets."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from support.command import needs


@cache
def _library(source, *flags):
    folder = Path(tempfile.mkdtemp(prefix="shim-"))
    atexit.register(shutil.rmtree, folder)
    built = folder / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", Path(__file__).with_name(source), *flags, "-o", built], check=True)
    return str(built)


def beneath_sockets():
    """The environment in which a script can damage what its rank reads: see `traffic/scripts/planting.py`."""
    needs(shutil.which("cc") and sys.platform == "linux", "a C compiler on Linux, for the socket shim")
    return {"LD_PRELOAD": _library("sockets.c", "-ldl")}


def plant(fault, **where):
    """The environment that plants it.

    Faults in the output: shift, tail, zero, frames, bit, mantissa, overrun, garbage, stale, burst.
    In some values of it: flag, flush, quiet, nan-to-zero, sparse.
    In what a rank sends: drop, twice, sent-shift, sent-mantissa, sent-bit, sent-stale.
    Others: input, wrong-op, hang, crash, exit, error.
    Where: op, type (MPI's name), rank, above and up_to (bytes), unless_multiple (elements), after and every (calls).
    When: in_burst, waited_ms (for a late rank), after_bytes and after_op (of the call before).
    How: bytes, bit, bits, word, signal.
    """
    needs(shutil.which("cc") and sys.platform == "linux", "a C compiler on Linux, for the MPI shim")
    settings = {f"PLANT_{name.upper()}": str(value) for name, value in where.items()}
    prefix = Path(sys.prefix)
    flags = (f"-I{prefix / 'include'}", f"-Wl,-rpath,{prefix / 'lib'}", prefix / "lib" / "libmpi.so.12")
    return {"LD_PRELOAD": _library("shim.c", *flags), "PLANT_FAULT": fault, **settings}
