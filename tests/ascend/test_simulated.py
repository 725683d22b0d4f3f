import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

from tests.ascend.test_contract import read

needs_simulator = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"NBPKG_DEVICE": "npu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@needs_simulator
@pytest.mark.parametrize(
    "names",
    [
        ["on_the_simulator.py", "model_on_the_simulator.py", "watch_on_the_simulator.py"],
        ["fused_on_the_simulator.py", "differences_on_the_simulator.py", "families_on_the_simulator.py"],
    ],
)
@pytest.mark.slow
def test_everything_runs_on_a_simulated_npu(names):
    files = [Path(__file__).with_name(name) for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.ascend.simulator", *files]
    environment = os.environ | ENVIRONMENT
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-5000:] + done.stderr[-2000:]


@needs_simulator
@pytest.mark.slow
def test_the_simulators_operators_have_the_wheels_schemas():
    declared = read("torch_npu-2.13", r".*/npu_native_functions_by_codegen\.yaml").decode()
    program = "from tests.ascend.simulator.registry import DEFINED\nfor each in DEFINED: print(each._schema)"
    lines = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | ENVIRONMENT, cwd=ROOT, text=True
    )
    schemas = [torch._C.parse_schema(line) for line in lines.splitlines()]
    assert len(schemas) > 20
    for schema in schemas:
        theirs = re.search(rf"func: ({schema.name.removeprefix('npu::')}\(.*)", declared)[1]
        assert str(schema) == str(torch._C.parse_schema(f"npu::{theirs}"))
