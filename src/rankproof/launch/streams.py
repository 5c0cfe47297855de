"""Gets a rank's last words through its launcher, which may stop forwarding output as soon as any rank exits."""

import fcntl
import os
import stat
import struct
import sys
import termios
import time
from contextlib import suppress

_MOST_SECONDS = 2.0
# What has left our pipe may still have a daemon or two to pass.
_ONWARD_SECONDS = 0.05


def drain_output() -> None:
    """Return once the launcher has read all that this process printed, or has had fair time to."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    deadline = time.monotonic() + _MOST_SECONDS
    while (_unread(1) or _unread(2)) and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(_ONWARD_SECONDS)


def _unread(descriptor: int) -> int:
    with suppress(OSError):
        request = termios.FIONREAD if stat.S_ISFIFO(os.fstat(descriptor).st_mode) else termios.TIOCOUTQ
        return int(struct.unpack("i", fcntl.ioctl(descriptor, request, bytes(4)))[0])
    return 0
