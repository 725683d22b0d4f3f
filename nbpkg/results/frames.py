"""A plain table that a result hands out, with what a notebook needs to show it."""

from html import escape
from typing import Any

import pandas as pd

from nbpkg.results import display
from nbpkg.results.origin import Origin


class _Captioned(pd.DataFrame):
    """Whatever is made from it, even by `head`, is an ordinary DataFrame again."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        caption, origin = self.attrs["caption"], self.attrs["origin"]
        bars = [name for name in ["share"] if name in self]
        table = display.measured_table(self.drop(columns="device", errors="ignore"), bars=bars, limit=12)
        parts = [display.paragraph(escape(caption)), table, display.note(display.measured(origin))]
        return {"text/plain": caption, "text/html": display.panel(parts)}


def captioned(frame: pd.DataFrame, caption: str, meta: Origin) -> pd.DataFrame:
    """Returns `frame` with a `device` column. A notebook shows it under its caption, with units."""
    shown = _Captioned(frame.assign(device=meta["device"]))
    shown.attrs = {"caption": caption, "origin": display.origin(meta)}
    return shown
