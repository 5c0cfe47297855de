"""The rank's end of a socket to the process that launched it: when either dies, the other knows."""

import os
import signal
import socket
import threading
from pathlib import Path

from rankproof.jobs.launchers import find_launcher

FOLDER_VARIABLE = "RANKPROOF_JOB"
SOCKET_NAME = "lifeline"


def hold_lifeline() -> tuple[Path, int]:
    """Call first in a rank that `LocalJob` started. Returns the job's folder and this rank."""
    folder = Path(os.environ.pop(FOLDER_VARIABLE))
    launcher = find_launcher()
    assert launcher is not None
    line = socket.socket(socket.AF_UNIX)
    line.connect(str(folder / SOCKET_NAME))
    line.sendall(f"{launcher.rank} {os.getpid()}\n".encode())

    def die_with_parent() -> None:
        try:
            line.recv(1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_parent, name="lifeline", daemon=True).start()
    return folder, launcher.rank
