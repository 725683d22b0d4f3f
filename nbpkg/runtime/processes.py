"""Child processes that leave nothing behind."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def end_process(process: subprocess.Popen[bytes]) -> None:
    """Kills a process, and whatever it started."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    process.kill()
    process.communicate()


def die_with_parent() -> None:
    """Ends this process when its standard input closes, as a pipe does however the parent dies."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
