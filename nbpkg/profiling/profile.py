"""`nbpkg.profile`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, check_count, describe
from nbpkg.extraction.extract import checked_blocks
from nbpkg.profiling.columns import COLUMNS, BlockRow, Measured, OperatorRow, Point, ProfileMeta, TotalsRow
from nbpkg.profiling.measure import measure
from nbpkg.profiling.operator_trace import operator_rows
from nbpkg.profiling.result import Profile
from nbpkg.results.grid import cell, expand
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices, ranks
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.meters import Meter, Meters, Stopwatch, memory_meter
from nbpkg.runtime.randomness import seed_everything
from nbpkg.step.autocast import choose_autocast
from nbpkg.step.batch import Inputs, read_batch
from nbpkg.step.loss import Loss
from nbpkg.step.session import Session, open_session
from nbpkg.step.step import WHOLE, Step
from nbpkg.step.update import as_optimizer
from nbpkg.step.wrappers import as_module, is_compiled, name_of


def profile(
    model: nn.Module | Sequence[nn.Module],
    inputs: Inputs | Callable[..., Inputs],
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
    autocast: str | torch.dtype | None = None,
    optimizer: Any = None,
) -> Profile:
    """Measures a training step block by block, after proving that the blocks reproduce the model.

    Args:
        model: Bare or wrapped, or Megatron's list of chunks. It is left as it was found, whatever happens.
        inputs: A dict of the model's keyword arguments, or a tuple, a list or one tensor for its positional
            ones. With `grid`, a function from a grid point to those.
        adapters: Where to cut, as in `extract`.
        loss: `loss(output)`, or a criterion, whose target is then the last of `inputs`. As in `extract`.
        grid: Axes and their values, such as `{"micro_batch": [1, 2], "seq_length": [512, 1024]}`.
        device: Where to measure. By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        dtype: Casts weights and floating inputs, for instance to "bfloat16".
        repeats: How many steps to time. By default up to 30, and as few as one of a slow, steady step.
        seed: For dropout, and for whatever `inputs` draws.
        operators: Record every block's operators now, so that a saved profile has them too.
        progress: Whether to show a progress bar.
        autocast: Runs forward and the loss under autocast in this dtype. By default, as autocast is now.
        optimizer: One of torch's or Megatron's, which is left as it was. With it, the update is timed, and
            `training_peak_bytes` counts weights, gradients and optimizer state.

    Returns:
        A Profile, whose `table` has a row for each block at each grid point. A point that runs out of memory
        becomes a row that says so. After an interrupt, it has the finished points.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
        >>> x, y = torch.randn(4, 8), torch.randint(2, (4,))
        >>> result = nbpkg.profile(model, (x, y), loss=torch.nn.CrossEntropyLoss(), repeats=3)
        >>> result.table.forward_flops.tolist()
        [1024, 256, 0]
    """
    module = as_module(model)
    check_count("seed", seed, least=0)
    if repeats is not None:
        check_count("repeats", repeats)
    points = [{}] if grid is None else expand(grid)
    if grid and not callable(inputs):
        raise Error(f"With a grid, `inputs` must be a function of {', '.join(grid)} that returns the batch.")
    if taken := [axis for axis in points[0] if any(axis in columns for columns in COLUMNS.values())]:
        raise Error(f"The grid's axis {taken[0]!r} has the name of a result column. Rename it.")
    chosen = devices.choose_device(device)
    request = ProfileRequest(
        model=module,
        inputs=inputs,
        adapters=adapters,
        loss=loss,
        device=chosen,
        dtype=None if dtype is None else devices.choose_dtype(dtype, chosen),
        autocast=choose_autocast(autocast, chosen),
        optimizer=None if optimizer is None else as_optimizer(optimizer),
        repeats=repeats,
        seed=seed,
        operators=operators,
    )
    return request.run(points, progress)


@dataclass
class ProfileRequest:
    """What `profile` was asked. A Profile keeps it, to measure more later."""

    model: nn.Module
    inputs: Inputs | Callable[..., Inputs]
    adapters: Sequence[BlockAdapter] | None
    loss: Loss | None
    device: torch.device
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    optimizer: Any
    repeats: int | None
    seed: int
    operators: bool
    points: dict[str, Point] = field(default_factory=dict)  # as given, by how a table holds them

    def run(self, points: list[Point], progress: bool) -> Profile:
        results: list[tuple[Point, Measured]] = []
        findings: list[Finding] = []
        meta = ProfileMeta(
            **provenance(self.device, self.seed),
            model=name_of(self.model),
            weights=redact(str(getattr(self.model, "name_or_path", ""))),
            dtype="",
            compile_disabled=is_compiled(self.model),
            optimizer="" if self.optimizer is None else type(self.optimizer).__name__,
            axes=list(points[0]),
            interrupted=False,
            sources={},
        )
        try:
            with (
                self._borrowed() as session,
                progress_bar(len(points), "profiling", "point", progress) as bar,
            ):
                dtypes = {dtype_name(parameter.dtype) for parameter in self.model.parameters()}
                meta["dtype"], meta["ranks"] = ", ".join(sorted(dtypes)), len(ranks.gather(None))
                for point in points:
                    place = {axis: cell(value) for axis, value in point.items()}
                    self.points[repr(place)] = point
                    results.append((place, self._measure(point, session, meta, findings)))
                    self.model.zero_grad()
                    devices.release_memory(self.device)
                    bar.update()
        except KeyboardInterrupt:
            if not results:
                raise
        meta["interrupted"] = len(results) < len(points)
        result = Profile._from_points(results, meta, self)
        result._add_findings(findings)
        return result

    def operators_at(self, point: Point) -> list[OperatorRow]:
        with self._borrowed() as session:
            step = self._step(self.points.get(repr(point), point), session)
            return operator_rows(step, checked_blocks(step, self.adapters, Meter()))

    def _borrowed(self) -> AbstractContextManager[Session]:
        return open_session(self.model, self.device, self.dtype, beside=[self.loss], optimizer=self.optimizer)

    def _step(self, point: Point, session: Session) -> Step:
        session.rewind()
        seed_everything(self.seed, self.device)
        batch = read_batch(self._inputs_at(point), self.model, self.loss)
        return Step(session, batch.placed(self.device, self.dtype), self.loss, self.autocast)

    def _measure(
        self, point: Point, session: Session, meta: ProfileMeta, findings: list[Finding]
    ) -> Measured:
        try:
            with ranks.failing_as_one():
                step = self._step(point, session)
                memory, clock = memory_meter(self.device), Stopwatch(self.device)
                blocks = checked_blocks(step, self.adapters, Meters(memory, clock))
                meta["sources"] |= {name: block.source for name, block in blocks.items()}
                findings += blocks.findings
                operators = operator_rows(step, blocks) if self.operators else []
                measured = measure(step, blocks, memory.spans, clock.ms, self.repeats)
                return replace(measured, operators=operators)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            status, message = "out of memory", redact(describe(error))[:300]
        return Measured([BlockRow(block=WHOLE, status=status)], [TotalsRow(status=status, message=message)])

    def _inputs_at(self, point: Point) -> Inputs:
        """Calls a function of the grid with the axes by name, or else with the point as one dict."""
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
