"""A progress bar that leaves nothing behind, in a terminal or in a notebook."""

import html
import sys

from tqdm import tqdm


class _NotebookLine:
    """A file whose last line shows in a cell's output. A widget would leave a dead view once saved."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display(self._bundle(""), raw=True, display_id=True)

    @staticmethod
    def _bundle(text: str) -> dict[str, str]:
        return {"text/html": f"<pre>{html.escape(text)}</pre>" if text else ""}

    def write(self, text: str) -> None:
        self._handle.update(self._bundle(text.strip()), raw=True)

    def flush(self) -> None:
        pass


def _in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress_bar(total: int, title: str, unit: str, show: bool) -> tqdm:
    line = _NotebookLine() if show and _in_a_notebook() else None
    hidden = not show or (line is None and not sys.stderr.isatty())
    return tqdm(total=total, desc=title, unit=unit, file=line, disable=hidden, leave=False, ncols=88)
