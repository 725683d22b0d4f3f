"""`nbpkg.profile`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, check_count, describe
from nbpkg.extraction.extract import proven_blocks
from nbpkg.profiling.measure import Row, measure
from nbpkg.profiling.result import COLUMNS, Profile
from nbpkg.profiling.tracing import operator_rows
from nbpkg.runtime import devices
from nbpkg.runtime.files import without_paths
from nbpkg.runtime.grid import cell, expand
from nbpkg.runtime.meters import Meter, memory_meter
from nbpkg.runtime.progress import progress_bar
from nbpkg.runtime.provenance import provenance
from nbpkg.runtime.randomness import seed_everything
from nbpkg.stepping.batch import read_batch
from nbpkg.stepping.loan import borrowed
from nbpkg.stepping.loss import Loss
from nbpkg.stepping.step import WHOLE, Step
from nbpkg.stepping.wrappers import as_module, is_compiled

Batches = Mapping[str, Any] | Callable[..., Mapping[str, Any]]


def profile(
    model: nn.Module,
    inputs: Batches,
    *,
    adapters: Sequence[BlockAdapter] | None = None,
    loss: Loss | None = None,
    grid: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    repeats: int | None = None,
    seed: int = 0,
    operators: bool = False,
    progress: bool = True,
) -> Profile:
    """Measures a training step block by block, after proving that the blocks reproduce the model.

    Args:
        model: It is left as it was found, whatever happens.
        inputs: The model's keyword arguments. With `grid`, a function from a grid point to them.
        adapters: Where to cut, as in `extract`.
        loss: From the model's output to one number, as in `extract`.
        grid: Axes and their values, such as `{"micro_batch": [1, 2], "seq_length": [512, 1024]}`.
        device: Where to measure. By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        dtype: Casts weights and floating inputs, for instance to "bfloat16".
        repeats: How many steps to time. By default 3 to 30, fewer for slow steps.
        seed: For dropout, and for whatever `inputs` draws.
        operators: Record every block's operators now, so that a saved profile has them too.
        progress: Whether to show a progress bar.

    A grid point that runs out of memory becomes a row that says so. An interrupt returns the finished points.
    """
    model = as_module(model)
    check_count("seed", seed, least=0)
    if repeats is not None:
        check_count("repeats", repeats)
    points = [{}] if grid is None else expand(grid)
    if grid and not callable(inputs):
        raise Error(f"With a grid, `inputs` must be a function of {', '.join(grid)} that returns the batch.")
    if taken := [axis for axis in points[0] if any(axis in columns for columns in COLUMNS.values())]:
        raise Error(f"The grid's axis {taken[0]!r} has the name of a result column. Rename it.")
    chosen = devices.choose_device(device)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    return Job(model, inputs, adapters, loss, chosen, cast, repeats, seed, operators).run(points, progress)


@dataclass
class Job:
    """What `profile` was asked. A Profile keeps it, to measure more later."""

    model: nn.Module
    inputs: Batches
    adapters: Sequence[BlockAdapter] | None
    loss: Loss | None
    device: torch.device
    dtype: torch.dtype | None
    repeats: int | None
    seed: int
    operators: bool
    points: dict[str, dict[str, Any]] = field(default_factory=dict)  # as given, by how a table holds them

    def run(self, points: list[dict[str, Any]], progress: bool) -> Profile:
        results: list[dict[str, list[Row]]] = []
        sources: dict[str, str] = {}
        try:
            with (
                borrowed(self.model, self.device, self.dtype) as rewind,
                progress_bar(len(points), "profiling", "point", progress) as bar,
            ):
                dtypes = {devices.dtype_name(parameter.dtype) for parameter in self.model.parameters()}
                for point in points:
                    found = self._measure(point, rewind, sources)
                    place = {axis: cell(value) for axis, value in point.items()}
                    self.points[repr(place)] = point
                    results.append({name: [place | row for row in rows] for name, rows in found.items()})
                    self.model.zero_grad()
                    devices.release_memory(self.device)
                    bar.update()
        except KeyboardInterrupt:
            if not results:
                raise
        meta = provenance(self.device, self.seed) | {
            "model": type(self.model).__name__,
            "weights": without_paths(str(getattr(self.model, "name_or_path", ""))),
            "compile_disabled": is_compiled(self.model),
            "dtype": ", ".join(sorted(dtypes)),
            "axes": list(points[0]),
            "interrupted": len(results) < len(points),
            "sources": sources,
        }
        rows = {name: [row for found in results for row in found.get(name, [])] for name in COLUMNS}
        return Profile._from_rows(rows, meta, self)

    def operators_at(self, point: dict[str, Any]) -> list[Row]:
        with borrowed(self.model, self.device, self.dtype) as rewind:
            step = self.step(self.points.get(repr(point), point), rewind)
            return [point | row for row in operator_rows(step, proven_blocks(step, self.adapters, Meter()))]

    def step(self, point: dict[str, Any], rewind: Callable[[], None]) -> Step:
        rewind.rewind()
        seed_everything(self.seed, self.device)
        return Step(
            rewind,
            read_batch(self._batch(point), self.model, self.loss).placed(self.device, self.dtype),
            self.loss,
        )

    def _measure(
        self, point: dict[str, Any], rewind: Callable[[], None], sources: dict[str, str]
    ) -> dict[str, list[Row]]:
        try:
            step = self.step(point, rewind)
            blocks = proven_blocks(step, self.adapters, memory := memory_meter(self.device))
            sources |= {name: block.source for name, block in blocks.items()}
            found = measure(step, blocks, memory.spans, self.repeats)
            found["operators"] = operator_rows(step, blocks) if self.operators else []
            outcome = {"status": "ok", "message": ""}
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            found = {"table": [{"block": WHOLE}], "totals": [{}]}
            outcome = {"status": "out of memory", "message": without_paths(describe(error))[:300]}
        return {name: [row | outcome for row in rows] for name, rows in found.items()}

    def _batch(self, point: dict[str, Any]) -> Any:
        """A function may take the axes by name, or the point as one dict."""
        if not callable(self.inputs):
            return self.inputs
        signature = inspect.signature(self.inputs)
        try:
            signature.bind(**point)
        except TypeError:
            if len(signature.parameters) == 1:
                return self.inputs(dict(point))
            raise Error(
                f"`inputs` takes {signature}, which does not fit the grid's axes: {list(point)}."
            ) from None
        return self.inputs(**point)
