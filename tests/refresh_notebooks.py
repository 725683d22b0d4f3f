"""Runs the notebooks on the CPU and stores their outputs, which `pytest --nbval` then holds them to."""

import sys
from pathlib import Path

import nbformat

from nbpkg.results.reports import running

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def refresh(path):
    notebook = running.read_notebook(path)
    running.execute(notebook, path, "cpu", timeout=900)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A widget dies with its kernel. Without its view, JupyterLab shows the HTML beside it.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in NOTEBOOKS:
        if not sys.argv[1:] or any(word in path.name for word in sys.argv[1:]):
            refresh(path)
