"""What `pytest --nbval` cannot see for itself."""

import subprocess
import sys

import nbformat
import pytest

from tests.refresh_notebooks import NOTEBOOKS, refresh
from tests.results.test_store import SAMPLES


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_cell_was_run_and_is_checked(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "nbval" not in path.read_text().lower()
    assert not [out for cell in cells for out in cell.outputs if out.get("name") == "stderr"]


def test_only_measured_values_are_masked(tmp_path):
    sample = nbformat.v4.new_code_cell(
        f"import nbpkg, os\nsweep = nbpkg.load({str(SAMPLES / 'v1' / 'sweep.json')!r})\n"
        "exec(open('change.py').read())\nsweep"
    )
    (tmp_path / "change.py").write_text("")
    nbformat.write(nbformat.v4.new_notebook(cells=[sample]), tmp_path / "a.ipynb")
    refresh(tmp_path / "a.ipynb")
    codes = []
    for change in ["sweep.table['max_abs_err'] *= 1000", "sweep.table.loc[0, 'status'] = 'error'"]:
        (tmp_path / "change.py").write_text(change)
        command = [sys.executable, "-m", "pytest", "--nbval", "-c", "pyproject.toml", tmp_path / "a.ipynb"]
        codes.append(subprocess.run(command, capture_output=True, cwd=NOTEBOOKS[0].parents[1]).returncode)
    assert codes == [0, 1]
