import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("make"), reason="make is not on the PATH")
@pytest.mark.parametrize(
    ("user", "given", "expected"),
    [
        (0, "--port 9000", "--ip 127.0.0.1 --allow-root --port 9000"),
        (1000, "", "--ip 127.0.0.1"),
        (0, "--ip=::1 --allow-root", "--ip=::1 --allow-root"),
    ],
)
def test_the_command_of_make_lab(user, given, expected, tmp_path):
    (tmp_path / "id").write_text(f"#!/bin/sh\necho {user}\n")
    (tmp_path / "id").chmod(0o755)
    command = ["make", "-s", "lab", "PYTHON=echo", f"ARGS={given}"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    said = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment, text=True)
    assert said.strip() == f"-m jupyterlab notebooks {expected}"
