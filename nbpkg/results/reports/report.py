"""`nbpkg.report`: run notebooks and write them as HTML files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nbpkg.errors import Error, check_count, suggest
from nbpkg.results.progress import progress_bar
from nbpkg.results.reports import page, running
from nbpkg.runtime.files import PathLike, as_path, check_output, read_prefix, write_text

_INDEX = "index.html"


def report(
    notebook: PathLike,
    out: PathLike,
    *,
    parameters: Mapping[str, Any] | None = None,
    device: str | None = None,
    timeout: int = 3600,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Runs a notebook, and writes it as one HTML file that needs no network.

    Args:
        notebook: The notebook's file, which is not changed. If it is a folder, each notebook in it gets a
            report in the folder `out`, beside an `index.html`.
        out: The file to write. If a cell fails, an earlier report there stays as it was.
        parameters: Values for variables in the cell tagged `parameters`.
        device: The run's `NBPKG_DEVICE`.
        timeout: The seconds that one cell may take.
        overwrite: Let `out` replace a file that is not a report.
        progress: Whether to show a progress bar.

    Returns:
        The path of the report, or for a folder that of its index.

    Example:
        >>> import nbformat
        >>> cell = nbformat.v4.new_code_cell("print('The answer is', 6 * 7)")
        >>> nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "study.ipynb")
        >>> "The answer is 42" in nbpkg.report("study.ipynb", "study.html").read_text("utf-8")
        True
    """
    check_count("timeout", timeout)
    source, out = as_path(notebook), as_path(out)
    targets = _targets(source, out)
    for target in [*targets.values(), *[out / _INDEX] * source.is_dir()]:
        check_output(target, _is_a_report, inputs=[source, *targets], overwrite=overwrite)
    notebooks = {path: running.read_notebook(path) for path in targets}
    known = [name for each in notebooks.values() for name in running.parameter_names(each)]
    if unknown := [name for name in parameters or {} if name not in known]:
        raise Error(f"No cell tagged `parameters` sets {unknown[0]!r}. {suggest(unknown[0], known)}")

    index = _INDEX if source.is_dir() or _is_in_an_index(out) else None
    needs_first_index = source.is_dir() and not (out / _INDEX).exists()
    summaries = {}
    with progress_bar(len(targets), "reporting", "notebook", progress) as bar:
        for path, target in targets.items():
            running.set_parameters(notebooks[path], parameters or {})
            running.execute(notebooks[path], path, str(device) if device else None, timeout)
            summary = summaries[target.name] = page.summarise(notebooks[path], path.stem)
            write_text(target, page.render(notebooks[path], summary, path.parent, index))
            if needs_first_index:  # so that the link works even if a later notebook fails
                write_text(out / _INDEX, page.render_index(summaries))
            bar.update()
    if source.is_dir():
        return write_text(out / _INDEX, page.render_index(summaries))
    return out


def _is_a_report(path: Path) -> bool:
    return b'<body class="report' in (start := read_prefix(path, 2**22)) and b"html body.report {" in start


def _is_in_an_index(target: Path) -> bool:
    return f'href="{quote(target.name)}"'.encode() in read_prefix(target.with_name(_INDEX), 2**22)


def _targets(source: Path, out: Path) -> dict[Path, Path]:
    if not source.is_dir():
        return {source: out}
    paths = [path for path in sorted(source.glob("*.ipynb")) if not path.name.startswith(".")]
    if not paths:
        raise Error(f"{source} holds no notebook.")
    if any(path.stem == "index" for path in paths):
        raise Error(f"The report of {source / 'index.ipynb'} would take the index page's name. Rename it.")
    return {path: out / f"{path.stem}.html" for path in paths}
