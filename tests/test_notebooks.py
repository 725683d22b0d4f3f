"""What `pytest --nbval` cannot see for itself."""

import subprocess
import sys

import nbformat
import pytest
from matplotlib import pyplot

from tests.refresh_notebooks import NOTEBOOKS, refresh
from tests.results.reports.blank_plots import is_blank
from tests.results.test_store import SAMPLES


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_cell_was_run_and_is_checked(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert "nbval" not in path.read_text().lower()
    assert not [out for cell in cells for out in cell.outputs if out.get("name") == "stderr"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_opens_with_its_parameters_and_a_picture(path):
    _, parameters, first, *_ = nbformat.read(path, 4).cells
    assert parameters.metadata.tags == ["parameters"]
    assert len([line for line in first.source.splitlines() if line]) <= 12
    assert any("image/png" in output.get("data", {}) for output in first.outputs)


@pytest.mark.parametrize(
    ("draw", "blank"),
    [
        (lambda ax: ax.plot([5, 6], color="black"), False),
        (lambda ax: ax.imshow([[1, 2]]), False),
        (lambda ax: ax.scatter([50], [60]), False),
        (lambda ax: (ax.plot([float("nan")] * 2, label="a"), ax.legend(), ax.axhline(0)), True),
        (lambda ax: (ax.plot([5, 6]), ax.set_ylim(0, 1)), True),
        (lambda ax: ax.bar(["a"], [0], edgecolor="white"), True),
    ],
)
def test_a_plot_is_blank_unless_data_can_be_seen(draw, blank):
    figure, ax = pyplot.subplots()
    draw(ax)
    assert is_blank(figure) == blank


@pytest.mark.slow
def test_a_blank_plot_fails_its_cell(tmp_path, pytestconfig):
    plugin = is_blank.__module__
    assert pytestconfig.pluginmanager.has_plugin(plugin)
    cells = []
    for count, values in enumerate(["[1, 2]", "[]"], 1):
        source = f"from matplotlib import pyplot\n_ = pyplot.plot({values})"
        stored = {"image/png": "", "text/plain": "<Figure size 640x480 with 1 Axes>"}
        outputs = [nbformat.v4.new_output("display_data", stored)]
        cells.append(nbformat.v4.new_code_cell(source, execution_count=count, outputs=outputs))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    options = ["--nbval", "-p", plugin, "-c", "pyproject.toml"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "a.ipynb"]
    said = subprocess.run(command, capture_output=True, text=True, cwd=NOTEBOOKS[0].parents[1]).stdout
    assert "Cell 1: The plot is blank" in said and "1 failed, 1 passed" in said


@pytest.mark.slow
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
