"""Plants a fault beneath real MPICH, through its profiling interface, so that rankproof's own code is unchanged."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from support.command import needs


@cache
def _library():
    folder = Path(tempfile.mkdtemp(prefix="shim-"))
    atexit.register(shutil.rmtree, folder)
    prefix, built = Path(sys.prefix), folder / "shim.so"
    flags = ["-shared", "-fPIC", "-O1", f"-I{prefix / 'include'}", f"-Wl,-rpath,{prefix / 'lib'}"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", *flags, source, prefix / "lib" / "libmpi.so.12", "-o", built], check=True)
    return built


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
    return {"LD_PRELOAD": str(_library()), "PLANT_FAULT": fault, **settings}
