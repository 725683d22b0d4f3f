import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
@pytest.mark.parametrize(
    "names",
    [
        ["test_on_a_card.py", "on_the_simulator.py", "model_on_the_simulator.py"],
        ["fused_on_the_simulator.py"],
    ],
)
@pytest.mark.slow
def test_everything_runs_on_a_simulated_npu(names):
    files = [Path(__file__).with_name(name) for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.ascend.simulator", *files]
    environment = os.environ | {"NBPKG_DEVICE": "npu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-5000:] + done.stderr[-2000:]
