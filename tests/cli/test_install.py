import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from nbpkg.cli import main
from tests.refresh_notebooks import NOTEBOOKS

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_wheel_lays_down_notebooks_that_run(tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment["JUPYTER_PATH"] = f"{sys.prefix}/share/jupyter"  # the borrowed nbconvert's templates
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", ROOT)
    venv.create(tmp_path / "env", symlinks=True)  # a copy of conda's Python would not find its libraries
    python, (site,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", *tmp_path.glob("*.whl")
    )
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # without this checkout
    assert str(site) in run(python, "-c", "import nbpkg; print(nbpkg.__file__)")
    run(python.with_name("nbpkg"), "init", "work")
    assert sorted(path.name for path in (tmp_path / "work/notebooks").iterdir()) == [
        path.name for path in NOTEBOOKS
    ]
    assert sorted(os.listdir(tmp_path / "work/data")) == sorted(os.listdir(ROOT / "data"))  # noqa: PTH208
    run(python.with_name("nbpkg"), "report", "work/notebooks/05_find_precision_fault.ipynb", "-o", "a.html")
    assert (
        "is the first module that" in (page := (tmp_path / "a.html").read_text())
        and str(tmp_path) not in page
    )


def test_init_loses_no_work(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == main(["init", str(tmp_path)]) == 0
    (edited := tmp_path / "data/finetune.yaml").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1 and edited.read_text() == "mine"
    assert "finetune.yaml exists" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["-c", "import nbpkg"], ["-m", "nbpkg", "--help"]])
def test_starting_loads_nothing_heavy(words):
    log = subprocess.run(
        [sys.executable, "-X", "importtime", *words], capture_output=True, text=True, check=True
    ).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "nbpkg" in loaded and not loaded & {"torch", "numpy", "pandas", "matplotlib"}
