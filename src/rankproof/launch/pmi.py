"""Tells MPICH's launchers that this rank will not join. They take an early exit for that of a program without MPI."""

import os
import select
import sys
from contextlib import suppress

from rankproof.launch.streams import drain_output


def abandon_job() -> None:
    """Call before exiting with a usage error, or the other ranks wait in MPI_Init for this one."""
    descriptor = os.environ.get("PMI_FD", "")
    if descriptor.isdecimal() and "mpi4py.MPI" not in sys.modules:
        drain_output()
        # A process that has said this and exits without its "finalize" ends the job.
        with suppress(OSError):
            os.write(int(descriptor), b"cmd=init pmi_version=1 pmi_subversion=1\n")
            if select.select([int(descriptor)], [], [], 2)[0]:
                os.read(int(descriptor), 1024)
