"""`RecordingView`, which `nbpkg.load` returns for a recording."""

from html import escape
from typing import Any

import pandas as pd

from nbpkg.errors import Error
from nbpkg.model_check.precision.fingerprints import OPAQUE, find_tensor
from nbpkg.model_check.precision.hooks import OUTSIDE
from nbpkg.model_check.precision.recording_file import open_recording
from nbpkg.results import display
from nbpkg.results.literals import typed_value
from nbpkg.results.verdict import listed
from nbpkg.runtime.files import PathLike


class RecordingView:
    """What a recording holds. `meta` says where and how it ran, and `table` lists the tensors of its batch."""

    def __init__(self, path: PathLike) -> None:
        with open_recording(path) as file:
            values, batch = file.recording.values, file.fingerprints["batch"]
            given = [values[site] for site in values if (site.module, site.direction) == (OUTSIDE, "forward")]
        self.meta = meta = file.origin
        self._summary = (
            f"A recording of {listed(meta['modules'] or [meta['model']])} in {meta['dtype']} on {meta['device']}: "
            f"{len(values):,} values and gradients of {display.plural(len(file.recording.paths), 'module')}. Its batch:"
        )
        self._inputs = {name: find_tensor(wanted, given) for name, wanted in batch.items()}
        rows = [(name, str(each["shape"]), each["dtype"]) for name, each in batch.items()]
        self.table = pd.DataFrame(rows, columns=["input", "shape", "dtype"])
        for name, text in file.fingerprints["arguments"].items():
            self._inputs[name] = None if text == OPAQUE else typed_value(text)

    @property
    def batch(self) -> Any:
        """The recorded `inputs`, on the CPU. Nested ones come flat, in a dict, with keys such as "['x'][1]"."""
        if missing := [name for name, value in self._inputs.items() if value is None]:
            raise Error(f"The recording does not hold {listed(missing)}. Copy the batch itself.")
        found = {name.removeprefix("inputs"): value for name, value in self._inputs.items()}
        if any("][" in name or not name.endswith("]") for name in found):
            return found
        kwargs = {typed_value(name[1:-1]): value for name, value in found.items()}
        last = max((key for key in kwargs if isinstance(key, int)), default=-1)
        args = [kwargs.pop(position, None) for position in range(last + 1)]
        return (kwargs, *args) if args and kwargs else tuple(args) or kwargs

    def __repr__(self) -> str:
        return f"{self._summary}\n{self.table.to_string(index=False)}"

    def _repr_html_(self) -> str:
        origin = display.measured_note(display.origin(self.meta))
        return display.panel([display.paragraph(escape(self._summary)), display.table(self.table), origin])
