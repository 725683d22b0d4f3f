"""Controls above a view. It avoids `interact` and `Output`, which can stall a notebook run."""

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import ipywidgets as widgets

from nbpkg.errors import describe
from nbpkg.results import display
from nbpkg.results.origin import Origin


class Explorer(widgets.VBox):
    """Shows `view(**values)`, and again whenever one of `controls` changes."""

    def __init__(self, title: str, view: Callable[..., list[str]], **controls: Any) -> None:
        self.title, self.controls, self._view = title, controls, view
        self.output = widgets.HTML()
        for control in controls.values():
            control.style.description_width = "initial"
            control.layout.margin = "2px 16px 2px 0"
            control.observe(self.refresh, "value")
        super().__init__([_row(controls.values()), self.output])
        self.refresh()

    def refresh(self, _: Any = None) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        self.output.value = _attempt(lambda: self._view(**values))

    def add_action(self, label: str, act: Callable[[], list[str]], *fields: Any) -> None:
        """Adds a button after `fields`, with what `act` returns shown below it."""
        button, answer = widgets.Button(description=label, button_style="primary"), widgets.HTML()

        def click(_: Any) -> None:
            button.disabled, answer.value = True, "Working…"
            try:
                answer.value = _attempt(act)
            finally:
                button.disabled = False

        for field in fields:
            field.style.description_width = "initial"
        button.on_click(click)
        self.children += (_row([*fields, button]), answer)

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        """Adds the view, which stands in for the widget where there is no kernel, as in a report."""
        still = display.panel([display.note("In JupyterLab, this view has controls.")]) + self.output.value
        return super()._repr_mimebundle_(**kwargs) | {"text/plain": self.title, "text/html": still}


def table_explorer(title: str, rows: Callable[..., Any], meta: Origin, bar: str, **controls: Any) -> Explorer:
    """Returns an explorer of the table that `rows` makes of the controls' values, with bars for one column."""

    def view(**values: Any) -> list[str]:
        table = display.measured_table(rows(**values), bars=[bar], limit=15)
        return [table, display.note(display.measured(display.origin(meta)))]

    return Explorer(title, view, **controls)


def search(label: str) -> widgets.Text:
    return widgets.Text(description=label, placeholder="part of a name")


def choice(label: str, options: Any, **more: Any) -> widgets.Dropdown:
    return widgets.Dropdown(description=label, options=options, layout={"width": "auto"}, **more)


def _row(children: Iterable[widgets.Widget]) -> widgets.HBox:
    return widgets.HBox(list(children), layout={"flex_flow": "row wrap"})


def _attempt(parts: Callable[[], list[str]]) -> str:
    """Returns the parts as a panel, or their error, which in a widget's callback would vanish into a log."""
    try:
        return display.panel(parts())
    except Exception as error:
        return display.card(escape(describe(error)), False, [])
