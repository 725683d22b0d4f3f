"""Controls above a view. It avoids `interact` and `Output`, which can stall a notebook run."""

from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import publish_display_data

from nbpkg.errors import describe
from nbpkg.results import display
from nbpkg.results.choosing import Pager
from nbpkg.results.origin import Origin

# Above a still view, JupyterLab's "model not found" has nothing to add.
_HIDE_THE_DEAD = (
    ".jp-OutputArea-child:has(+ * .nbpkg-still):not(:has(.jupyter-widgets .nbpkg)) {display: none}"
)


class Explorer(widgets.VBox):
    """Shows `view(**values)`, and again whenever one of `controls` changes."""

    def __init__(self, title: str, view: Callable[..., list[str]], **controls: Any) -> None:
        self.title, self.controls, self._view = title, controls, view
        self.output = widgets.HTML()
        for control in controls.values():
            control.style.description_width = "initial"
            control.layout.margin = "2px 16px 2px 0"
            control.observe(self.refresh, "value")
        hides_the_still = widgets.HTML(layout={"display": "none"})
        super().__init__([hides_the_still, _row(controls.values()), self.output])
        hides_the_still.value = f"<style>.nbpkg-still:has(.of-{self.model_id}) {{display: none}}</style>"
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
            except KeyboardInterrupt:
                answer.value = display.panel([display.note("Interrupted.")])
            finally:
                button.disabled = False

        for field in fields:
            field.style.description_width = "initial"
        button.on_click(click)
        self.children += (_row([*fields, button]), answer)

    def _still(self) -> str:
        """Returns the view and its settings, which stand in for the widget where there is no kernel."""
        settings = "; ".join(
            f"{control.description}: {text}"
            for control in self.controls.values()
            if (text := _setting(control))
        )
        told = f"In JupyterLab, this view has controls. {display.measured(settings)}"
        return display.panel([display.note(told)]) + self.output.value

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**kwargs) | {"text/plain": self.title, "text/html": self._still()}

    def _ipython_display_(self) -> None:
        """Shows the widget, and then its still view, which the widget hides for as long as it lives.

        They are two outputs, since JupyterLab never falls back from a widget that has lost its kernel.
        """
        bundle = self._repr_mimebundle_()
        publish_display_data(bundle | {"text/html": "<span hidden></span>"})
        owner = f'<span class="measured"><b class="of-{self.model_id}"></b></span>'
        still = f'<div class="nbpkg-still"><style>{_HIDE_THE_DEAD}</style>{owner}{bundle["text/html"]}</div>'
        publish_display_data({"text/plain": self.title, "text/html": still})


def table_explorer(title: str, rows: Callable[..., Any], meta: Origin, bar: str, **controls: Any) -> Explorer:
    """Returns an explorer of the table that `rows` makes of the controls' values, with bars for one column."""

    pager = Pager(*controls.values())

    def view(page: str, **values: Any) -> list[str]:
        every = rows(**values)
        shown, count = pager.page(every)
        table = display.measured_table(shown, bars=[bar], whole=every)
        return [table, count, display.note(display.measured(display.origin(meta)))]

    return Explorer(title, view, **controls, page=pager)


def search(label: str) -> widgets.Text:
    return widgets.Text(description=label, placeholder="part of a name")


def choice(label: str, options: Any, **more: Any) -> widgets.Dropdown:
    return widgets.Dropdown(description=label, options=options, layout={"width": "auto"}, **more)


def _setting(control: widgets.Widget) -> str:
    """Returns a control's value as the control shows it, or "" if it is empty or filters nothing."""
    if control.value is None:
        return ""
    return str(getattr(control, "label", control.value))


def _row(children: Iterable[widgets.Widget]) -> widgets.HBox:
    return widgets.HBox(list(children), layout={"flex_flow": "row wrap"})


def _attempt(parts: Callable[[], list[str]]) -> str:
    """Returns the parts as a panel, or their error, which in a widget's callback would vanish into a log."""
    try:
        return display.panel(parts())
    except Exception as error:
        return display.panel([f'<div class="verdict fail">{escape(describe(error))}</div>'])
