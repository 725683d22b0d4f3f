"""Child processes report how they ended, and leave nothing running."""

import sys
import time

import psutil
import pytest

from nbpkg.runtime.processes import ChildProcess


def test_messages_arguments_environment_and_output():
    program = (
        "import os, sys; print('out'); print('err', file=sys.stderr)\n"
        "parent.send([parent.recv(), sys.argv[1:], os.environ['WORD'], sys.path, 'nbpkg' in sys.modules])"
    )
    with ChildProcess(program, "a b", env={"WORD": "w"}) as child:
        child.send(1)
        assert child.receive(60) == [1, ["a b"], "w", sys.path, False]
        assert (child.wait(), child.stdout(), child.stderr()) == (0, "out\n", "err\n")


@pytest.mark.parametrize(
    ("program", "reason"),
    [("raise SystemExit(3)", "exited with code 3"), ("import os; os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_a_dead_child_says_how_it_ended(program, reason):
    with ChildProcess(program) as child:
        child.wait()
        child.send("unheard")
        with pytest.raises(EOFError, match=reason):
            child.receive(60)


def has_ended(process):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_closing_ends_a_hung_child_and_its_descendants():
    program = (
        "import subprocess; inner = subprocess.Popen(['sleep', '60']); parent.send(inner.pid); inner.wait()"
    )
    with ChildProcess(program) as child:
        descendant = psutil.Process(child.receive(60))
        with pytest.raises(TimeoutError):
            child.receive(0.01)
        assert child.wait(0) is None
    child.close()
    assert has_ended(descendant)


def test_a_child_ends_when_its_parent_dies():
    program = (
        "import os; from nbpkg.runtime.processes import ChildProcess\n"
        "inner = ChildProcess('import os, time; parent.send(os.getpid()); time.sleep(60)')\n"
        "parent.send(inner.receive()); parent.recv(); os._exit(0)"
    )
    with ChildProcess(program) as child:
        orphan = psutil.Process(child.receive(60))
        child.send("exit")
        assert has_ended(orphan)
