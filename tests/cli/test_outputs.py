"""What a headless run leaves behind when it is ended, and where it refuses to write."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import nbpkg
from nbpkg.cli import main

DOUBLE = nbpkg.Kernel("double", inputs=lambda n: torch.randn(n), reference=lambda x: 2 * x, axes={"n": [32]})
GRID = ["--grid", "n=31,32,33,34,35"]


def mortal(x):
    """Is wrong on 32, notes each case that it is given, and at 34 sends itself the signal that it is told to."""
    with open(os.environ["NOTES"], "a") as notes:  # noqa: PTH123
        print(len(x), file=notes)
    if len(x) == 34 and "SIGNAL" in os.environ:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return x * (torch.inf if len(x) == 32 else 2)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_killed_sweep_keeps_its_rows_and_resumes(ending, tmp_path, monkeypatch):
    out, notes = tmp_path / "sweep.json", tmp_path / "notes"
    monkeypatch.setenv("NOTES", str(notes))
    words = ["sweep", f"{__name__}:DOUBLE", "--implementation", f"{__name__}:mortal", *GRID, "-o", str(out)]
    environment = os.environ | {"SIGNAL": str(int(ending))}
    assert (
        subprocess.run([sys.executable, "-m", "nbpkg", *words], env=environment, timeout=200).returncode
        == -ending
    )
    kept = nbpkg.load(out)
    assert kept.table.status.tolist() == ["pass", "fail", "pass"] and kept.meta["interrupted"]
    assert nbpkg.load(kept.save(tmp_path / "copy.json")) == kept
    notes.unlink()
    assert main([*words, "--resume", str(out)]) == 1
    assert set(notes.read_text().split()) == {"34", "35"}
    whole = nbpkg.load(out)
    assert whole.table.head(3).equals(kept.table) and whole.table.n.tolist() == [31, 32, 33, 34, 35]


def test_wherever_the_output_is_cut_it_holds_whole_rows_and_is_not_ok(tmp_path):
    out, cut, seen = tmp_path / "sweep.json", tmp_path / "cut.json", []
    grid = {"n": [31, 32, 33, 34]}

    def watching(x):
        seen.append(out.read_bytes())
        return x + x

    whole = nbpkg.sweep(DOUBLE, implementation=watching, grid=grid, out=out)
    assert nbpkg.load(out) == whole and whole.ok
    for length in range(len(seen[0]), len(seen[-1]), 37):
        cut.write_bytes(seen[-1][:length])
        kept = nbpkg.load(cut)
        assert kept.table.n.tolist() == grid["n"][: seen[-1][: length + 1].count(b"\n") - 1] and not kept.ok


def stuck_after_two(x):
    """Gets two cases done on each rank. When both have, the launcher is interrupted."""
    if len(x) >= 35:
        mine, other = (f"{os.environ['NOTES']}{rank}" for rank in (len(x) - 35, 36 - len(x)))
        open(mine, "w").close()  # noqa: PTH123
        while not os.path.exists(other):  # noqa: PTH110
            time.sleep(0.05)
        if len(x) == 35:
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    return x + x


@pytest.mark.slow
def test_an_interrupt_of_launch_gives_the_rows_of_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path / "rank"))
    before = set(psutil.Process().children(recursive=True))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    words = [f"{__name__}:DOUBLE", "--implementation", f"{__name__}:stuck_after_two"]
    try:
        result = nbpkg.launch("sweep", *words, "--grid", "n=31,32,33,34,35,36", processes=2, timeout=200)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert result.table.n.tolist() == [31, 32, 33, 34] and not result.ok and result.meta["ranks"] == 2
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("out", [".", "file/result.json", "x" * 300, "pipe"], ids=lambda out: out[:16])
@pytest.mark.parametrize(
    "words",
    [
        ["sweep", f"{__name__}:DOUBLE", "--implementation", "pytest:fail", "-o"],
        ["profile", "absent:model", "-o"],
        ["plan", "absent.sh", "--devices", "8", "--memory-gib", "64", "-o"],
        ["plan", "absent.sh", "--devices", "8", "--memory-gib", "64", "--write-script"],
    ],
    ids=["sweep", "profile", "plan", "script"],
)
def test_an_unwritable_output_is_refused_before_any_work(words, out, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    assert main([*words, out]) == 1
    assert capsys.readouterr().err.startswith(f"Cannot write {out}: ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "pipe"]


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    program = (
        "import sys, nbpkg; nbpkg.report = lambda *_: 'page'; from nbpkg.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-u", "-c", program, "report", "a.ipynb", "-o", "a.html"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
