"""Explorers and their controls. They avoid `interact` and `Output`, which can stall a notebook run."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets as widgets
import pandas as pd
import traitlets
from IPython.display import publish_display_data

from nbpkg.errors import Error, describe
from nbpkg.results import display
from nbpkg.results.grid import cell
from nbpkg.results.literals import typed_value
from nbpkg.results.provenance import Origin

ANY = "any"
_PAGE_ROWS = 10
# Hides JupyterLab's "model not found" above a static view.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ * .nbpkg-still):not(:has(.jupyter-widgets .nbpkg)) {display: none}"
)


class Explorer(widgets.VBox):
    """Shows the HTML parts of `view(**values)` and a result's origin, and refreshes when a control changes."""

    def __init__(
        self, title: str, view: Callable[..., list[str]], meta: Origin | None = None, **controls: Any
    ) -> None:
        self.title, self.controls, self._view = title, controls, view
        self._footer = [display.measured_note(display.origin(meta))] if meta else []
        self.output = widgets.HTML()
        for control in controls.values():
            control.style.description_width = "initial"
            control.layout.margin = "2px 16px 2px 0"
            control.observe(self.refresh, "value")
        style = widgets.HTML(layout={"display": "none"})
        super().__init__([style, _row(controls.values()), self.output])
        style.value = f"<style>.nbpkg-still:has(.of-{self.model_id}) {{display: none}}</style>"
        self.refresh()

    def refresh(self, _: Any = None) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        self.output.value = _panel_or_error(lambda: [*self._view(**values), *self._footer])

    def add_action(self, label: str, act: Callable[[], list[str]], *fields: Any) -> None:
        """Adds a button after `fields`, with what `act` returns shown below it."""
        button, answer = widgets.Button(description=label, button_style="primary"), widgets.HTML()

        def click(_: Any) -> None:
            button.disabled, answer.value = True, "Working…"
            try:
                answer.value = _panel_or_error(act)
            except KeyboardInterrupt:
                answer.value = display.panel([display.note("Interrupted.")])
            finally:
                button.disabled = False

        for field in fields:
            field.style.description_width = "initial"
        button.on_click(click)
        self.children += (_row([*fields, button]), answer)

    def _static_view(self) -> str:
        """Returns the view and its settings, to show in place of the widget where there is no kernel."""
        settings = "; ".join(
            f"{control.description}: {getattr(control, 'label', control.value)}"
            for control in self.controls.values()
            if control.value not in ("", ())
        )
        text = f"In JupyterLab, this view has controls. {display.measured(settings)}"
        return display.panel([display.note(text)]) + self.output.value

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**kwargs) | {
            "text/plain": self.title,
            "text/html": self._static_view(),
        }

    def _ipython_display_(self) -> None:
        """Shows the widget, and then its static view, which stays hidden while the widget is alive.

        They are two outputs, since JupyterLab never falls back from a widget that has lost its kernel.
        """
        bundle = self._repr_mimebundle_()
        publish_display_data(bundle | {"text/html": "<span hidden></span>"})
        owner = f'<span class="measured"><b class="of-{self.model_id}"></b></span>'
        style = f"<style>{_HIDE_DEAD_WIDGET}</style>"
        static = f'<div class="nbpkg-still">{style}{owner}{bundle["text/html"]}</div>'
        publish_display_data({"text/plain": self.title, "text/html": static})


class Field(widgets.Text):
    """A text field that is parsed on demand. ipywidgets' numeric fields round and clamp silently."""

    value = traitlets.CUnicode().tag(sync=True)

    def __init__(self, label: str, value: object, placeholder: str = "") -> None:
        width = f"{6 + 0.6 * len(label):.0f}em"
        super().__init__(str(value), description=label, placeholder=placeholder, layout={"width": width})

    def number(self) -> float:
        try:
            number = float(self.value)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            hint = " Leave out commas: write 1024, or 0.5." if "," in self.value else ""
            raise Error(f"{self.description}: {self.value!r} is not a number.{hint}")
        return number

    def integer(self, allowed: range | None = None) -> int:
        number = self.number()
        if not number.is_integer():
            raise Error(f"{self.description}: {self.value} is not an integer.")
        if allowed is not None and int(number) not in allowed:
            span = f"Choose from {allowed[0]} to {allowed[-1]}." if allowed else "There are none."
            raise Error(f"{self.description}: {self.value} is out of range. {span}")
        return int(number)

    def like(self, examples: list[Any]) -> Any:
        """Returns the value in the type of `examples`, which are the values of a grid's axis."""
        text, types = self.value.strip(), set(map(type, examples))
        if known := [value for value in examples if str(cell(value)) == text]:
            return known[0]
        if not text:
            raise Error(f"{self.description}: the field is empty.")
        if types == {bool}:
            if text.lower() not in ("true", "false"):
                raise Error(f"{self.description}: {text!r} is neither True nor False.")
            return text.lower() == "true"
        if types <= {int, float}:
            return self.number() if float in types else self.integer()
        return text if types == {str} else typed_value(text)


class Pager(Field):
    """The page number of a long list. It resets when one of `controls` changes."""

    def __init__(self, *controls: widgets.Widget) -> None:
        super().__init__("Page", 1)
        for control in controls:
            control.observe(lambda _: setattr(self, "value", 1), "value")

    def page(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
        """Returns the rows on this page, and an HTML note of how many there are in all."""
        pages = max(math.ceil(len(rows) / _PAGE_ROWS), 1)
        page = self.integer(range(1, pages + 1))
        text = f"Page {page:,} of {pages:,}, of {display.plural(len(rows), 'row')}."
        return rows.iloc[(page - 1) * _PAGE_ROWS : page * _PAGE_ROWS], display.measured_note(text)


def table_explorer(title: str, rows: Callable[..., Any], meta: Origin, bar: str, **controls: Any) -> Explorer:
    """Returns a paged explorer of the table `rows(**values)`, with bars in the column `bar`."""
    pager = Pager(*controls.values())

    def view(page: str, **values: Any) -> list[str]:
        table = rows(**values)
        shown, count = pager.page(table)
        return [display.measured_table(shown, bars=[bar], whole=table), count]

    return Explorer(title, view, meta, **controls, page=pager)


def filters(table: pd.DataFrame, columns: Iterable[str]) -> dict[str, widgets.Dropdown]:
    """Returns a dropdown for each of the columns that has several values. `filtered` applies them."""
    menus = {}
    for column in columns:
        values = table[column].drop_duplicates()
        if pd.api.types.is_numeric_dtype(values):
            values = values.sort_values()
        if len(values) > 1:
            menus[f"only {column}"] = choice(column, [(ANY, ()), *((str(v), (v,)) for v in values)])
    return menus


def filtered(table: pd.DataFrame, chosen: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the rows that match the values of the dropdowns from `filters`."""
    for name, value in chosen.items():
        if value:
            table = table[table[name.removeprefix("only ")].isin(value)]
    return table


def search(label: str) -> widgets.Text:
    return widgets.Text(description=label, placeholder="part of a name")


def choice(label: str, options: Any, **more: Any) -> widgets.Dropdown:
    """Returns a dropdown. No option's value may be None, which ipywidgets shows as a blank menu."""
    return widgets.Dropdown(description=label, options=options, layout={"width": "auto"}, **more)


def _row(children: Iterable[widgets.Widget]) -> widgets.HBox:
    return widgets.HBox(list(children), layout={"flex_flow": "row wrap"})


def _panel_or_error(parts: Callable[[], list[str]]) -> str:
    """Returns the parts as a panel, or their error, which in a widget's callback would vanish into a log."""
    try:
        return display.panel(parts())
    except Exception as error:
        return display.panel([f'<div class="verdict fail">{display.code_spans(describe(error))}</div>'])
