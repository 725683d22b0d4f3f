"""Child processes that leave nothing behind."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def end_process(process: subprocess.Popen[bytes]) -> None:
    """With whatever it started."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()
    process.communicate()


def die_with_parent() -> None:
    """In a child whose standard input is a pipe: that closes when the parent dies, however it dies."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
