"""`nbpkg.sweep_model`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.isolation import Worker
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.columns import CALL_AXES
from nbpkg.kernels.journal import Cells
from nbpkg.kernels.kernel import Function
from nbpkg.kernels.meta import SweepMeta
from nbpkg.kernels.request import check_settings
from nbpkg.kernels.result import Sweep
from nbpkg.model_check.sweep.call import Call, Identity, Skip
from nbpkg.model_check.sweep.collecting import Collector
from nbpkg.model_check.sweep.composites import counting_parts
from nbpkg.model_check.sweep.judging import Calls, reference_for
from nbpkg.model_check.sweep.support import NATIVE, Support, read_support, worst_place
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import COMPILED
from nbpkg.runtime import devices, private, ranks
from nbpkg.runtime.deviations import DEVIATIONS, DIFFERENT, FALLBACK, UNSUPPORTED, Deviation, deviation_of
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike
from nbpkg.runtime.randomness import save_random_state, seed_everything
from nbpkg.step.autocast import choose_autocast
from nbpkg.step.batch import Inputs, read_batch
from nbpkg.step.loss import Loss
from nbpkg.step.session import open_session
from nbpkg.step.step import Step
from nbpkg.step.wrappers import as_module, name_of

# Operators that torch chooses only while it is watched, or only on the CPU, with those that an NPU is asked for.
_ASKED_FOR = {
    "aten._ctc_loss.Tensor": "aten._ctc_loss.default",
    "aten._ctc_loss_backward.Tensor": "aten._ctc_loss_backward.default",
    "aten._weight_norm_interface.default": "aten._weight_norm.default",
    "aten._weight_norm_interface_backward.default": "aten._weight_norm.default",
}


def sweep_model(
    model: Any,
    inputs: Inputs,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    torch_npu: PathLike | None = None,
    loss: Loss | None = None,
    references: Mapping[str, Function] | None = None,
    seed: int = 0,
    accumulate: str = "float32",
    isolate: bool = False,
    timeout: float = 300,
    progress: bool = True,
) -> Sweep:
    """Checks each distinct operator call of a training step against float64, and says where an NPU would run it.

    Args:
        model: Any module, bare or wrapped. It is left as it was.
        inputs: Its arguments: a dict, a tuple, a list or one tensor.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        dtype: What to cast the model to. By default it is run as it is.
        autocast: The dtype of an autocast round the step.
        torch_npu: A wheel of it, or an unpacked one, for the `npu` column. By default the one installed, if any.
        loss: From the model's output to its loss. By default the output's own.
        references: Plain torch code for custom operators, by their names in the table.
        seed: For the step's random numbers, and for the gradients that flow into an operator judged as a whole.
        accumulate: "input" lets half types be summed in their own precision.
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
    module, chosen, given = as_module(model), devices.choose_device(device), dict(references or {})
    check_settings(seed, accumulate, timeout)
    if not all(map(callable, given.values())):
        raise Error("`references` must map operators' names to functions.")
    support = read_support(torch_npu)
    cast = None if dtype is None else devices.choose_dtype(dtype, chosen)
    mixed, batch = choose_autocast(autocast, chosen), read_batch(inputs, module, loss)

    collector = Collector(module, chosen, lambda operator: reference_for(operator, given) is not None)
    with (
        open_session(module, chosen, cast, beside=[loss], whole=True, keep_weights=False) as session,
        counting_parts(collector.calls, support, chosen) as parts,
        private.noting_compiled_code() as compiled,
    ):
        seed_everything(seed, chosen)
        stopped, finite = _take_step(Step(session, batch.placed(chosen, cast), loss, mixed), collector)
    names = {
        name
        for call in collector.calls.values()
        for name in (call.operator, call.operator.rpartition(".")[0])
    }
    if not stopped and (unused := [name for name in given if name not in names]):
        raise Error(f"`references` names {unused[0]!r}, which this step never calls.")

    count, mine = _shared_out(collector.calls)
    calls = Calls(
        {row: call for row, (_, call) in mine.items()}, given, chosen, seed, accumulate, _homes(module)
    )
    done: dict[int, Cells] = {}
    with (
        suppress(KeyboardInterrupt),
        progress_bar(len(mine), f"sweeping {name_of(module)}", "call", progress) as bar,
        _checking(calls, timeout if isolate else None) as check,
    ):
        for row, (identity, call) in mine.items():
            found = Row("error", stopped) if call is collector.raised_in else check({"row": row})
            done[row] = found.cells(CALL_AXES) | _cells(identity, call, support)
            if parts[identity] == call.count and not call.differentiated:
                done[row]["npu"] = NATIVE
            known = _deviation(call) if chosen.type == "npu" and found.status in ("fail", "error") else None
            if known and known.kind in (DIFFERENT, UNSUPPORTED):
                done[row]["message"] += f" Likely cause: {known.text} {known.remedy}"
            bar.update()
    done = {row: cells for part in ranks.gather(done) for row, cells in part.items()}
    meta: SweepMeta = {
        **provenance(chosen, seed),
        "kernel": name_of(module),
        "implementation": "the model's own operators",
        "backend": None,
        "code": "",
        "record": "",
        "accumulate": accumulate,
        "rules": [],
        "deterministic": False,
        "axes": CALL_AXES,
        "cases": count,
        "interrupted": len(done) < count,
        "timeout": timeout if isolate else None,
        "model": {
            "torch_npu": " ".join(filter(None, [support.source, support.caveat and f"({support.caveat})"]))
            if support
            else None,
            "stopped": stopped,
            "finite": finite,
            "own_reference": sorted(
                {
                    call.operator
                    for call in collector.calls.values()
                    if not (call.is_torchs or call.is_torch_function or reference_for(call.operator, given))
                }
            ),
            "deviations": _deviations(collector.calls.values()),
        },
    }
    result = Sweep._from_rows([done[row] for row in sorted(done)], meta, None)
    result._add_findings([*session.findings, *[COMPILED] * bool(compiled)])
    result._calls = Calls(
        {index: calls.calls[row] for index, row in enumerate(sorted(done)) if row in mine},
        given,
        chosen,
        seed,
        accumulate,
        calls.homes,
    )
    return result


def _take_step(step: Step, collector: Collector) -> tuple[str, bool]:
    """Takes the step. Returns the error of the operator at which it stopped, if any, and if its loss was finite."""
    try:
        loss = step.run(step.uncut, collector)
    except Exception as error:
        if isinstance(error, Error):
            raise
        if collector.raised_in is None or collector.error is not error:
            raise Error(f"The model fails on these inputs, with {describe(error)}") from error
        return redact(describe(error))[:500], True
    collector.raised_in = None  # the model caught it
    return "", bool(loss.isfinite().all())


def _shared_out(calls: dict[Identity, Call]) -> tuple[int, dict[int, tuple[Identity, Call]]]:
    """Returns how many distinct calls all ranks made, and by row those that this one is to judge."""
    makers: dict[Identity, list[int]] = {}
    for rank, identities in enumerate(ranks.gather(list(calls))):
        for identity in identities:
            makers.setdefault(identity, []).append(rank)
    mine = {
        row: (identity, calls[identity])
        for row, (identity, among) in enumerate(makers.items())
        if among[row % len(among)] == ranks.index()
    }
    for _, call in mine.values():
        if ranks.count() > 1 and call.function and call.differentiated:
            call.not_judged = call.not_judged or Skip("its backward might wait for other ranks")
    return len(makers), mine


def _homes(model: nn.Module) -> list[str]:
    return sorted({type(each).__module__ for each in model.modules()} - {"__main__"})


@contextmanager
def _checking(calls: Calls, timeout: float | None) -> Iterator[Callable[[Case], Row]]:
    with ExitStack() as stack:
        stack.callback(save_random_state(calls.device))
        yield calls.check if timeout is None else stack.enter_context(closing(Worker(calls, timeout))).check


def _cells(identity: Identity, call: Call, support: Support | None) -> Cells:
    operator, shapes, arguments, direction = identity
    return {
        "operator": operator,
        "module": call.module,
        "shapes": shapes,
        "dtype": dtype_name(call.dtype),
        "direction": direction,
        "calls": call.count,
        "npu": _place_on_an_npu(call, support),
        "arguments": arguments,
    }


def _place_on_an_npu(call: Call, support: Support | None) -> str:
    if call.inner:
        places = {_place_on_an_npu(each, support) for each in call.inner.values()}
        return NATIVE if places == {NATIVE} else worst_place(places)
    if (known := _deviation(call)) and known.kind in (FALLBACK, UNSUPPORTED):
        return known.kind
    if support is None or "." not in call.operator:
        return (
            "unknown" if support is None or call.not_judged else "decomposed"
        )  # into the calls that it makes
    if call.operator in _ASKED_FOR:
        return support.of(_ASKED_FOR[call.operator])
    return support.of(call.operator, _arguments(call))


def _arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Returns None where they were not kept whole."""
    values = call.arguments.values
    args = tuple(value for key, value in values.items() if isinstance(key, int))
    kwargs = {key: value for key, value in values.items() if isinstance(key, str)}
    return None if call.not_judged and call.arguments.tensors else (args, kwargs)


def _deviation(call: Call) -> Deviation | None:
    own = deviation_of(call.operator, *(_arguments(call) or ())) or deviation_of("", call.arguments.tensors)
    return next(filter(None, map(_deviation, call.inner.values())), own)


def _deviations(calls: Iterable[Call]) -> list[dict[str, Any]]:
    """Returns each known deviation that a call of any rank meets, with the operators that do."""
    mine = [(known.code, call.operator) for call in calls if (known := _deviation(call))]
    met = dict.fromkeys(pair for part in ranks.gather(mine) for pair in part)
    return [
        {key: value for key, value in vars(known).items() if key != "applies"} | {"operators": operators}
        for known in DEVIATIONS
        if (operators := [operator for code, operator in met if code == known.code])
    ]
