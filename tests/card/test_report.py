"""`make test-card` itself, on the simulated NPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.ascend.test_simulated import ENVIRONMENT, ROOT, needs_simulator

_ON_THE_SIMULATOR = """
import signal, sys, tests.ascend.simulator, tests.card.__main__ as card
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
{}
sys.exit(card.main())
"""
_TROUBLE = """
import os, pytest, signal, time
def test_first(): pass
def test_crash(): os._exit(7)
def test_lacking(): pytest.importorskip("no_such_package")
def test_wrong(): assert open("/home/someone/data/absent.bin")
def test_last(record_property): record_property("ratio", 2)
def test_interrupted(): os.kill(os.getppid(), signal.SIGINT); time.sleep(600)
def test_never(): pass
"""


def report(folder, *arguments, setup="pass"):
    command = [
        sys.executable,
        "-c",
        _ON_THE_SIMULATOR.format(setup),
        "--out",
        folder / "report.json",
        *arguments,
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    return done, json.loads((folder / "report.json").read_text())


@needs_simulator
@pytest.mark.slow
@pytest.mark.outside_ci
def test_every_card_test_passes(tmp_path):
    chosen = (
        "not healthy_model or autocast or llama"  # the simulator is slow, so most models run in one dtype
    )
    done, found = report(tmp_path, "-p", "tests.ascend.simulator", "--seconds", "900", "-k", chosen)
    assert done.returncode == 0 and list(found["outcomes"]) == ["passed"], done.stdout[-6000:]
    assert (found["device"], found["device_name"]) == ("npu:0", "simulated Ascend")
    figures = {name: value for test in found["tests"] for name, value in test["figures"].items()}
    assert 1e-5 < figures["convolution: relative error"] < 1e-3 and figures["matmul: relative error"] < 1e-5


@needs_simulator
@pytest.mark.slow
def test_a_crash_or_an_interrupt_loses_no_result(tmp_path):
    (tmp_path / "test_trouble.py").write_text(_TROUBLE)
    done, found = report(tmp_path, setup=f"card.FILES = [{str(tmp_path / 'test_trouble.py')!r}]")
    outcomes = ["passed", "crashed", "skipped", "failed", "passed", "not run", "not run"]
    assert [test["outcome"] for test in found["tests"]] == outcomes and done.returncode == 1
    messages = [test["message"] for test in found["tests"]]
    assert "code 7" in messages[1] and "no_such_package" in messages[2] and "interrupted" in messages[-1]
    assert "absent.bin" in messages[3] and "someone" not in messages[3]


@pytest.mark.slow
def test_it_refuses_a_machine_with_no_card(tmp_path):
    command = [sys.executable, "-m", "tests.card", "--out", tmp_path / "report.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "no NPU or GPU" in done.stderr and not any(tmp_path.iterdir())
