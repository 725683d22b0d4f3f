"""An explorer's typed numbers, filters and pages."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets as widgets
import pandas as pd
import traitlets

from nbpkg.errors import Error
from nbpkg.results import display

ANY = "any"
PAGE_ROWS = 10


class Field(widgets.Text):
    """A value as it was typed. ipywidgets' own fields round and clamp a number without a word."""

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

    def truth(self) -> bool:
        if self.value.strip().lower() not in ("true", "false"):
            raise Error(f"{self.description}: {self.value!r} is neither True nor False.")
        return self.value.strip().lower() == "true"

    def whole(self, allowed: range | None = None) -> int:
        number = self.number()
        if not number.is_integer():
            raise Error(f"{self.description}: {self.value} is not a whole number.")
        if allowed is not None and int(number) not in allowed:
            span = f"Choose from {allowed[0]} to {allowed[-1]}." if allowed else "There are none."
            raise Error(f"{self.description}: {self.value} is out of range. {span}")
        return int(number)


def filters(table: pd.DataFrame, columns: Iterable[str]) -> dict[str, widgets.Dropdown]:
    """Returns a menu of values for each of the columns that has several. Their names are those that `kept` reads."""
    menus = {}
    for column in columns:
        values = table[column].drop_duplicates()
        if pd.api.types.is_numeric_dtype(values):
            values = values.sort_values()
        if len(values) > 1:
            options = [(ANY, None), *((str(value), (value,)) for value in values)]
            menus[f"only {column}"] = widgets.Dropdown(
                description=column, options=options, layout={"width": "auto"}
            )
    return menus


def kept(table: pd.DataFrame, chosen: Mapping[str, Any]) -> pd.DataFrame:
    """Returns the rows that have the values chosen in the menus of `filters`."""
    for name, value in chosen.items():
        if value is not None:
            table = table[table[name.removeprefix("only ")].isin(value)]
    return table


class Pager(Field):
    """The page of a long list. It goes back to the first when one of the controls that make the list changes."""

    def __init__(self, *controls: widgets.Widget) -> None:
        super().__init__("Page", 1)
        for control in controls:
            control.observe(lambda _: setattr(self, "value", 1), "value")

    def page(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
        """Returns the rows on this page, and as HTML how many there are in all."""
        pages = max(math.ceil(len(rows) / PAGE_ROWS), 1)
        page = self.whole(range(1, pages + 1))
        told = f"Page {page:,} of {pages:,}, of {display.plural(len(rows), 'row')}."
        return rows.iloc[(page - 1) * PAGE_ROWS : page * PAGE_ROWS], display.note(display.measured(told))
