"""Loads MPI without starting it, and starts it in a way that a watchdog can outlast."""

import ctypes
import os

import mpi4py

# Importing would call MPI_Init, which waits for every rank. These do nothing if the program has imported MPI already.
mpi4py.rc.initialize = False
mpi4py.rc.finalize = True

from mpi4py import MPI  # noqa: E402

__all__ = ["MPI", "start_mpi"]


def start_mpi() -> None:
    """Call MPI_Init_thread through ctypes, which releases the GIL. mpi4py holds it, so no thread could end the wait."""
    if MPI.Is_initialized():
        return
    # Looked up among the whole process's symbols, so that a preloaded profiler's own MPI_Init_thread comes first.
    ctypes.CDLL(MPI.__file__, ctypes.RTLD_GLOBAL)
    if status := ctypes.CDLL(None).MPI_Init_thread(None, None, _thread_level(), ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI_Init_thread failed with error {status}")
    for comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
        comm.Set_errhandler(MPI.ERRORS_RETURN)


def _thread_level() -> int:
    """The level that mpi4py would ask for. Some libraries fail, or take another transport, at the highest."""
    threads = os.environ.get("MPI4PY_RC_THREADS", str(mpi4py.rc.threads))
    if threads.lower() in ("false", "no", "off", "n", "0"):
        return int(MPI.THREAD_SINGLE)
    level = os.environ.get("MPI4PY_RC_THREAD_LEVEL", mpi4py.rc.thread_level)
    return int(getattr(MPI, f"THREAD_{level.upper()}", MPI.THREAD_MULTIPLE))
