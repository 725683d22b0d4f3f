"""`nbpkg.profile`: validates the arguments, and measures each grid point."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, check_count, describe
from nbpkg.extraction.extract import checked_blocks
from nbpkg.profiling.columns import COLUMNS, BlockRow, Measured, OperatorRow, Point, ProfileMeta, TotalsRow
from nbpkg.profiling.measure import measure, operator_rows
from nbpkg.profiling.result import Profile
from nbpkg.results.grid import cell, expand
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices, ranks
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.meters import Meter, Meters, Stopwatch, memory_meter
from nbpkg.runtime.rng import seed_everything
from nbpkg.step.batch import Inputs
from nbpkg.step.loss import Loss
from nbpkg.step.prepare import Setup, prepare
from nbpkg.step.session import Session, open_session
from nbpkg.step.step import WHOLE, Step
from nbpkg.step.wrappers import is_compiled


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
    """Measures a training step block by block, after checking that the blocks reproduce the model.

    Args:
        model: Bare or wrapped, or Megatron's list of chunks. It is left unchanged, whatever happens.
        inputs: A dict of the model's keyword arguments, or a tuple, a list or one tensor for its positional
            ones. With `grid`, a function from a grid point to those.
        adapters: Where to cut, as in `extract`.
        loss: `loss(output)`, or a criterion, whose target is then the last of `inputs`. As in `extract`.
        grid: Axes and their values, such as `{"micro_batch": [1, 2], "seq_length": [512, 1024]}`.
        device: Where to measure. By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        dtype: Casts weights and floating inputs, for instance to "bfloat16".
        repeats: How many steps to time. By default up to 30, and as few as one if the step is slow and steady.
        seed: For dropout, and for any random values that `inputs` makes.
        operators: Record every block's operators now, so that a saved profile has them too.
        progress: Whether to show a progress bar.
        autocast: Runs forward and the loss under autocast in this dtype. By default, the current setting.
        optimizer: One of torch's or Megatron's, which is left unchanged. With it, the update is timed, and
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
    setup = prepare(model, device=device, dtype=dtype, autocast=autocast, loss=loss, optimizer=optimizer)
    check_count("seed", seed, least=0)
    if repeats is not None:
        check_count("repeats", repeats)
    points = [{}] if grid is None else expand(grid)
    if grid and not callable(inputs):
        raise Error(f"With a grid, `inputs` must be a function of {', '.join(grid)} that returns the batch.")
    if taken := [axis for axis in points[0] if any(axis in columns for columns in COLUMNS.values())]:
        raise Error(f"The grid's axis {taken[0]!r} has the name of a result column. Rename it.")
    return ProfileRequest(setup, inputs, adapters, repeats, seed, operators).run(points, progress)


@dataclass
class ProfileRequest:
    """The arguments of `profile`. A Profile keeps them, to measure more later."""

    setup: Setup
    inputs: Inputs | Callable[..., Inputs]
    adapters: Sequence[BlockAdapter] | None
    repeats: int | None
    seed: int
    operators: bool
    points: dict[str, Point] = field(default_factory=dict)  # as the user gave them, by their form in a table

    def run(self, points: list[Point], progress: bool) -> Profile:
        setup, model = self.setup, self.setup.model
        results: list[tuple[Point, Measured]] = []
        findings: list[Finding] = []
        meta = ProfileMeta(
            **provenance(setup.device, self.seed),
            model=setup.name,
            weights=redact(str(getattr(model, "name_or_path", ""))),
            dtype="",
            compile_disabled=is_compiled(model),
            optimizer="" if setup.optimizer is None else type(setup.optimizer).__name__,
            axes=list(points[0]),
            interrupted=False,
            sources={},
        )
        try:
            with (
                open_session(setup) as session,
                progress_bar(len(points), "profiling", "point", progress) as bar,
            ):
                dtypes = {dtype_name(parameter.dtype) for parameter in model.parameters()}
                meta["dtype"], meta["ranks"] = ", ".join(sorted(dtypes)), len(ranks.all_gather(None))
                for point in points:
                    cells = {axis: cell(value) for axis, value in point.items()}
                    self.points[repr(cells)] = point
                    results.append((cells, self._measure(point, session, meta, findings)))
                    model.zero_grad()
                    devices.release_memory(setup.device)
                    bar.update()
        except KeyboardInterrupt:
            if not results:
                raise
        meta["interrupted"] = len(results) < len(points)
        result = Profile._from_points(results, meta, self)
        result._add_findings(findings)
        return result

    def operators_at(self, point: Point) -> list[OperatorRow]:
        with open_session(self.setup) as session:
            step = self._step(self.points.get(repr(point), point), session)
            return operator_rows(step, checked_blocks(step, self.adapters, Meter()))

    def _step(self, point: Point, session: Session) -> Step:
        session.restore()
        seed_everything(self.seed, session.device)
        return Step(session, _inputs_at(self.inputs, point))

    def _measure(
        self, point: Point, session: Session, meta: ProfileMeta, findings: list[Finding]
    ) -> Measured:
        """Returns one point's rows, and adds to `meta` and `findings`. An OOM becomes a row."""
        try:
            with ranks.shared_errors():
                step = self._step(point, session)
                memory, clock = memory_meter(step.device), Stopwatch(step.device)
                blocks = checked_blocks(step, self.adapters, Meters(memory, clock))
                meta["sources"] |= {name: block.source for name, block in blocks.items()}
                findings += blocks.findings
                operators = operator_rows(step, blocks) if self.operators else []
                measured = measure(step, blocks, memory.spans, clock.ms, self.repeats)
                return replace(measured, operators=operators)
        except Exception as error:  # an OOM may have any class, and every other error is raised again
            if not devices.is_out_of_memory(error):
                raise
            status, message = "out of memory", redact(describe(error))[:300]
        return Measured([BlockRow(block=WHOLE, status=status)], [TotalsRow(status=status, message=message)])


def _inputs_at(inputs: Inputs | Callable[..., Inputs], point: Point) -> Inputs:
    """Calls a function of the grid with the axes as keywords, or else with the point as one dict."""
    if not callable(inputs):
        return inputs
    signature = inspect.signature(inputs)
    try:
        signature.bind(**point)
    except TypeError:
        if len(signature.parameters) == 1:
            return inputs(dict(point))
        raise Error(
            f"`inputs` takes {signature}, which does not fit the grid's axes: {list(point)}."
        ) from None
    return inputs(**point)
