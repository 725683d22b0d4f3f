"""Recordings between the CPU and the simulated NPU, each in a process of its own, and both ways."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

import nbpkg
from tests.model_check.precision import recorded_models
from tests.model_check.precision.models import wrong


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
def test_faults_of_the_npu_alone_are_found_from_either_end(tmp_path):
    nbpkg.record(*recorded_models.correct(), tmp_path / "cpu.safetensors", device="cpu")
    command = [sys.executable, "-m", "tests.ascend.recordings_on_the_simulator", tmp_path]
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]

    planted = {
        "correct": [],
        "wrong_forward": [["5", "forward", "fail"]],
        "wrong_backward": [["6", "backward", "fail"]],
    }
    for name, faults in planted.items():
        there = [nbpkg.load(path) for path in tmp_path.glob(f"{name}-*.json")]
        assert {result.meta["device"] for result in there} == {"npu:0"}
        model, inputs = getattr(recorded_models, name)()
        here = nbpkg.precision(model, inputs, reference=tmp_path / f"{name}.safetensors", device="cpu")
        assert here.meta["recording"]["device"] == "npu:0"
        for result in [*there, here]:
            assert wrong(result) == faults and result.ok == (not faults), result
            assert "does not run on the CPU" not in repr(result)
