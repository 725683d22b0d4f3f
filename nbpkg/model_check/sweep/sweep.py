"""`nbpkg.sweep_model`. docs/accuracy.md explains the method."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from nbpkg.errors import Error, describe
from nbpkg.kernels.checking.checker import check_settings, error_message
from nbpkg.kernels.checking.isolation import checking
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.kernel import Function
from nbpkg.kernels.result import Sweep
from nbpkg.model_check.sweep.call import OperatorCall, Signature, Skip
from nbpkg.model_check.sweep.checker import ModelChecker
from nbpkg.model_check.sweep.collector import Collector
from nbpkg.model_check.sweep.npu_support import (
    NATIVE,
    counting_composite_parts,
    deviation,
    deviations_met,
    placement,
    read_support,
)
from nbpkg.model_check.sweep.references import reference_for
from nbpkg.model_check.sweep.result import CALL_AXES, ModelSweep, ModelSweepMeta
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.verdict import COMPILED
from nbpkg.runtime import private, ranks
from nbpkg.runtime.deviations import DIFFERENT, UNSUPPORTED
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike
from nbpkg.runtime.rng import seed_everything
from nbpkg.step.batch import Inputs
from nbpkg.step.loss import Loss
from nbpkg.step.optimizer import back_up, weights_to_update
from nbpkg.step.prepare import prepare
from nbpkg.step.session import open_session
from nbpkg.step.step import Step


def sweep_model(
    model: Any,
    inputs: Inputs,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    torch_npu: PathLike | None = None,
    loss: Loss | None = None,
    optimizer: Any = None,
    references: Mapping[str, Function] | None = None,
    seed: int = 0,
    accumulate: str = "float32",
    isolate: bool = False,
    timeout: float = 300,
    progress: bool = True,
) -> Sweep:
    """Checks each distinct operator call of a training step against float64, and says where an NPU would run it.

    Args:
        model: Any module, bare or wrapped. It is left as it was found.
        inputs: Its arguments: a dict, a tuple, a list or one tensor.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        dtype: What to cast the model to. By default it is run as it is.
        autocast: The dtype of an autocast around the step.
        torch_npu: A wheel of it, or an unpacked one, for the `npu` column. By default the one installed, if any.
            With "auto", pip downloads one into the cache if none is installed.
        loss: From the model's output to its loss. By default the output's own.
        optimizer: One of torch's or Megatron's, which is left unchanged. With it, the calls of `clip_grad_norm_`
            and of its update are checked too.
        references: Plain torch code for custom operators, by their names in the table.
        seed: For the step's RNG, and for the random gradients of an operator that is judged with its backward.
        accumulate: "input" allows half dtypes to be accumulated in their own precision.
        isolate: Judge in another process, so that a crash or a hang there is a row like any other.
        timeout: With `isolate`, the seconds that one call may take.
        progress: Whether to show a progress bar.

    Returns:
        A Sweep with a row for each distinct call: `operator`, the first `module` to make it, `shapes`, `dtype`,
        `direction`, the number of `calls`, `npu` and its other `arguments`.

    Example:
        >>> result = nbpkg.sweep_model(torch.nn.Linear(8, 4), torch.randn(2, 8), loss=torch.sum)
        >>> result.table[["operator", "shapes", "direction", "status"]].head(1)
                     operator       shapes direction status
        0  aten.addmm.default  4, 2×8, 8×4   forward   pass
    """
    setup = prepare(model, device=device, dtype=dtype, autocast=autocast, loss=loss, optimizer=optimizer)
    check_settings(seed, accumulate, timeout)
    given, device, time_limit = dict(references or {}), setup.device, timeout if isolate else None
    if not all(map(callable, given.values())):
        raise Error("`references` must map operators' names to functions.")
    support, batch = read_support(torch_npu), setup.read_batch(inputs)

    imports = sorted({type(each).__module__ for each in setup.model.modules()} - {"__main__"})
    checker = ModelChecker({}, given, device, seed, accumulate, imports)
    collector = Collector(setup.model, checker)
    with (
        open_session(setup, plain=True) as session,
        counting_composite_parts(collector.calls, support, device) as composite_parts,
        private.record_compiled_calls() as compiled,
    ):
        seed_everything(seed, device)
        step = Step(session, batch)
        zeros = [x for name, x in step.trained.items() if not name.endswith("bias") and not x.any()]
        stopped, finite = _collect(step, collector, updating=optimizer is not None)
        if any(ranks.all_gather(bool(zeros))) and not stopped:
            _add_hidden_failures(step, zeros, collector.calls, checker)
    calls = collector.calls.values()
    called = {name for call in calls for name in (call.operator, call.operator.rpartition(".")[0])}
    if not stopped and (unused := [name for name in given if name not in called]):
        raise Error(f"`references` names {unused[0]!r}, which this step never calls.")

    count, signatures = _assign_to_ranks(collector.calls)
    checker.calls = ours = {row: collector.calls[signature] for row, signature in signatures.items()}
    rows: dict[int, dict[str, Any]] = {}
    with (
        suppress(KeyboardInterrupt),
        progress_bar(len(ours), f"sweeping {setup.name}", "call", progress) as bar,
        checking(checker, time_limit) as check,
    ):
        for row, call in ours.items():
            found = Row("error", stopped) if call is collector.raised_in else check({"row": row})
            is_only_a_part = composite_parts[signatures[row]] == call.count and not call.differentiated
            npu = NATIVE if is_only_a_part else placement(call, support)
            rows[row] = _cells(found, call, device) | signatures[row]._asdict() | {"npu": npu}
            bar.update()
    rows = dict(sorted(item for part in ranks.all_gather(rows) for item in part.items()))
    # An interrupted sweep lacks some rows, so the calls are renumbered to match its table.
    checker.calls = {index: ours[row] for index, row in enumerate(rows) if row in ours}

    custom = {call.operator for call in calls if not (call.aten_name or call.is_torch_function)}
    meta: ModelSweepMeta = {
        **provenance(device, seed),
        "kernel": setup.name,
        "implementation": "the model's own operators",
        "backend": None,
        "code": "",
        "record": "",
        "accumulate": accumulate,
        "rules": [],
        "deterministic": False,
        "axes": CALL_AXES,
        "cases": count,
        "interrupted": len(rows) < count,
        "timeout": time_limit,
        "model": {
            "torch_npu": support.source if support else None,
            "stopped": stopped,
            "finite": finite,
            "own_reference": sorted(operator for operator in custom if not reference_for(operator, given)),
            "deviations": deviations_met(calls),
        },
    }
    result = ModelSweep._from_rows(list(rows.values()), meta, None)
    result._add_findings([*session.findings, *[COMPILED] * bool(compiled)])
    result._calls = checker
    return result


def _collect(step: Step, collector: Collector, updating: bool) -> tuple[str, bool]:
    """Runs the step. Returns the error of the operator that stopped it, if any, and whether its loss was finite."""
    try:
        loss = step.run(step.call_model, collector)
        if updating:
            _update(step, collector)
    except Exception as error:  # the model's own code may raise anything
        if collector.raised_in and collector.error and collector.error in (error, error.__cause__):
            return error_message(collector.error), True
        if isinstance(error, Error):
            raise
        raise Error(f"The model fails on these inputs, with {describe(error)}") from error
    collector.raised_in = None  # the model caught it
    return "", bool(loss.isfinite().all())


def _update(step: Step, collector: Collector) -> None:
    """Clips the gradients to a norm of 1, and takes the optimizer's step."""
    optimizer = step.session.optimizer
    back_up(optimizer)
    for weight in step.trained.values():  # the session keeps gradients out of Megatron's buffers
        if hasattr(step.session.original(weight), "main_grad"):
            vars(weight)["main_grad"] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    weights = weights_to_update(optimizer)
    with collector.running(), collector.updating(weights):
        torch.nn.utils.clip_grad_norm_([each for each in weights if not each.grad.is_sparse], 1.0)  # type: ignore[union-attr]
        step.update(collector)


def _add_hidden_failures(
    step: Step, zeros: list[torch.Tensor], calls: dict[Signature, OperatorCall], checker: ModelChecker
) -> None:
    """Takes the step again with random values in the weights that are zero, and keeps the calls that fail then."""
    for weight in zeros:
        weight.data.normal_(std=0.02)
    collector = Collector(step.model, checker)
    _collect(step, collector, updating=False)
    for signature, call in collector.calls.items():
        known = calls.get(signature, call)
        if call.failure and (known is call or not known.failure):
            calls[signature] = replace(call, count=known.count)


def _assign_to_ranks(calls: dict[Signature, OperatorCall]) -> tuple[int, dict[int, Signature]]:
    """Returns how many distinct calls all ranks made, and by row those that this rank is to judge."""
    callers: dict[Signature, list[int]] = {}
    failed: dict[Signature, list[int]] = {}  # a call that was wrong in the step stays with a rank that saw it
    for rank, failures in enumerate(
        ranks.all_gather({key: bool(call.failure) for key, call in calls.items()})
    ):
        for signature, has_failed in failures.items():
            callers.setdefault(signature, []).append(rank)
            if has_failed:
                failed[signature] = [rank]
    for call in calls.values():
        if ranks.world_size() > 1 and call.function and call.differentiated:
            call.skip = call.skip or Skip("its backward might wait for other ranks")
    ours = {
        row: signature
        for row, (signature, among) in enumerate((callers | failed).items())
        if among[row % len(among)] == ranks.rank()
    }
    return len(callers), ours


def _cells(row: Row, call: OperatorCall, device: torch.device) -> dict[str, Any]:
    cells: dict[str, Any] = row.cells(CALL_AXES)
    cells |= {"module": call.module, "dtype": dtype_name(call.dtype), "calls": call.count}
    known = deviation(call) if device.type == "npu" and row.status in ("fail", "error") else None
    if known and known.kind in (DIFFERENT, UNSUPPORTED):
        cells["message"] += f" Likely cause: {known.text} {known.remedy}"
    return cells
