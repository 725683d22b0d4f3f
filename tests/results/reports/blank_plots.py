"""A pytest plugin that fails a notebook's cell if its plot is blank in this run. nbval ignores images."""

import inspect

import pytest


def is_blank(figure):
    """Draws the data alone, since a frame, labels, a legend, a colour bar and a threshold are not a plot."""
    import numpy as np
    from matplotlib.backends.backend_agg import RendererAgg

    renderer = RendererAgg(int(figure.bbox.width), int(figure.bbox.height), figure.dpi)
    for ax in figure.axes:
        if ax.get_visible() and ax.get_label() != "<colorbar>":
            ax.get_xlim(), ax.get_ylim()  # Limits follow the data only when they are asked for.
            lines = [line for line in ax.lines if line.get_transform().contains_branch(ax.transData)]
            for artist in [*lines, *ax.patches, *ax.collections, *ax.images]:
                artist.draw(renderer)
    pixels = np.asarray(renderer.buffer_rgba())
    return not (pixels[pixels[..., 3] > 0][:, :3] < 250).any()


def mark_figures():
    """Runs in the notebook's kernel, where each figure's output then says whether it is blank."""
    from IPython import get_ipython

    get_ipython().display_formatter.mimebundle_formatter.for_type_by_name(
        "matplotlib.figure", "Figure", lambda figure: ({}, {"blank": is_blank(figure)})
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    is_cell = hasattr(item, "test_outputs")
    if not is_cell:
        return (yield)
    source = inspect.getsource(is_blank) + inspect.getsource(mark_figures) + "mark_figures()"
    item.parent.kernel.kc.execute(f"exec({source!r}, {{}})", silent=True)
    result = yield
    for output in item.test_outputs:
        blank = output.get("metadata", {}).get("blank")
        if blank:
            item.raise_cell_error("The plot is blank")
        if blank is None and output.get("data", {}).get("text/plain", "").startswith("<Figure size"):
            item.raise_cell_error("The plot could not be checked for being blank")
    return result
