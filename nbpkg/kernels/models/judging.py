"""A model's calls as Kernels, for the checker that every sweep uses."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.arguments import Arguments, is_inexact
from nbpkg.kernels.checking.check import Checker
from nbpkg.kernels.checking.drawing import draw, laid_out_like
from nbpkg.kernels.checking.operations import mapped
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.sample import Sample
from nbpkg.kernels.columns import HALF_SUMS, NOT_JUDGED, ZEROS_FILLED
from nbpkg.kernels.models.call import Call, is_all_zeros
from nbpkg.kernels.models.collecting import ATTENTION
from nbpkg.kernels.models.references import BUILT_IN, plain_attention
from nbpkg.kernels.record import Function, Kernel
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.randomness import seed_everything

_RUNNING_STATISTICS = ("running_mean", "running_var")  # which batch norms write to, and do not say so
# torch's own kernels for these add half types up in their own precision, so that is no fault of a device.
_SUMS_IN_HALVES = re.compile(
    r"embedding_dense_backward|native_(layer|group)_norm_backward|_?index_(add|put|put_impl)|scatter_add"
    r"|nll_loss\w*_forward|(\w*pool|upsample|grid_sampler|unfold|re\w+_pad)\w*_backward|col2im"
)
# The output of indices of each operator that chooses along a dimension, where a tie may go either way.
_CHOOSERS = {
    "topk": 1,
    "sort": 1,
    "max": 1,
    "min": 1,
    "kthvalue": 1,
    "median": 1,
    "mode": 1,
    "argmax": 0,
    "argmin": 0,
}


@dataclass
class CallChecker(Checker):
    """The checker of one call, whose sample is the call's own arguments."""

    call: Call | None = None
    fills_zeros: bool = False  # whether operands that are all zeros get random values

    def sample(self, case: Case) -> Sample:
        call = self.call
        assert call
        seed_everything(self.seed, CPU)
        tensors = [laid_out_like(self._values_of(each), each, CPU) for each in call.arguments.tensors]
        arguments = Arguments(_on(self.device, call.arguments.holding(tensors).values))
        outputs = _judged_outputs(call, first_only=self.kernel.reference in BUILT_IN.values())
        if not call.differentiated:
            return Sample(arguments, outputs, arguments.places(self.kernel.overwrites), None, [])
        gradients = [
            draw(each.shape, each.dtype) for each in outputs if each is not None and is_inexact(each)
        ]
        return Sample(arguments, outputs, [], list(call.differentiated), gradients)

    def _values_of(self, tensor: Tensor) -> Tensor:
        if self.fills_zeros and is_all_zeros(tensor):
            return (0.1 + 0.8 * torch.rand(tensor.shape)).to(tensor.dtype)  # which few functions refuse
        return tensor

    def as_for(self, message: str) -> "CallChecker":
        """Returns the checker that gave a row with this message."""
        accumulate = "input" if HALF_SUMS in message else self.accumulate
        return replace(self, accumulate=accumulate, fills_zeros=ZEROS_FILLED in message)


@dataclass
class Calls:
    """All that it takes to judge a model's calls. It can be sent to another process, as a Checker can."""

    calls: dict[int, Call]  # by row. Under several ranks, only this one's
    references: Mapping[str, Function]
    device: torch.device
    seed: int
    accumulate: str
    homes: list[str]  # the Python modules of the model's classes, which may register its operators

    def checker(self, row: int, implementation: Function | None = None) -> CallChecker:
        call = self.calls[row]
        own = self._implementation(call)
        reference = reference_for(call.operator, self.references)
        absent = [number for number, each in enumerate(call.outputs or ()) if each is None]
        if call.function and absent:  # it returns other things too
            own = partial(_without, absent, own)
        if reference and absent and reference not in BUILT_IN.values():
            reference = partial(_without, absent, reference)
        has_extra_outputs = reference in BUILT_IN.values() and len(call.outputs or ()) > 1
        if implementation is None:
            implementation = partial(_first_output, own) if has_extra_outputs else own
        if call.operator == "aten.topk.default" and not call.named()["sorted"]:
            own, implementation = (
                partial(_in_order, call.named()["dim"], own),
                partial(_in_order, call.named()["dim"], implementation),
            )
        kernel = Kernel(
            call.operator,
            inputs=lambda: dict(call.arguments.values),
            reference=reference
            or (plain_attention if call.operator == ATTENTION else partial(_on_the_cpu, own, absent)),
            axes={axis: [value] for axis, value in call.case.items()},
            overwrites=_overwritten(call),
            ties=_ties(call),
        )
        name = (
            call.importable_name
            if implementation is own and not call.function and not isinstance(own, partial)
            else None
        )
        return CallChecker(
            kernel,
            implementation,
            self.device,
            self.seed,
            self.accumulate,
            (),
            False,
            importable_name=name,
            call=call,
        )

    def _implementation(self, call: Call) -> Callable[..., Any]:
        with suppress(AttributeError):
            return call.implementation
        for name in self.homes:  # in an isolated process
            with suppress(Exception):
                import_module(name)
        return call.implementation

    def check(self, case: Case) -> Row:
        """Returns the row of the call whose number is the case's one value."""
        call = self.calls[case["row"]]
        if call.not_judged:
            return Row("inconclusive", f"{NOT_JUDGED}{call.not_judged}")
        try:
            checker = self.checker(case["row"])
        except AttributeError:
            return Row(
                "inconclusive",
                f"{NOT_JUDGED}a process of its own does not know it, as no module registers it",
            )
        row = _row_of(checker, call)
        if row.status == "pass" and call.has_zeros:
            filled = _row_of(replace(checker, fills_zeros=True), call)
            if filled.status != "pass":
                row = replace(filled, message=f"{filled.message}; {ZEROS_FILLED}")
        if row.status == "inconclusive" and row.message.startswith("The reference fails: "):
            has_reference = reference_for(call.operator, self.references)
            what = (
                "its reference fails"
                if has_reference
                else "it has no float64 form on the CPU, and no reference"
            )
            row.message = f"{NOT_JUDGED}{what} ({row.message.partition(': ')[2].splitlines()[0]:.120})"
        return row


def _row_of(checker: CallChecker, call: Call) -> Row:
    row = checker.check(call.case)
    if row.status == "fail" and checker.accumulate != "input" and _may_sum_in_halves(call):
        lenient = replace(checker, accumulate="input").check(call.case)
        if lenient.status in ("pass", "inconclusive"):
            return replace(lenient, message="; ".join(filter(None, [HALF_SUMS, lenient.message])))
    return row


def reference_for(operator: str, references: Mapping[str, Function]) -> Function | None:
    """Returns the reference that was given for an operator, with or without its overload, or the built-in one."""
    return references.get(operator) or references.get(operator.rpartition(".")[0]) or BUILT_IN.get(operator)


def _may_sum_in_halves(call: Call) -> bool:
    name = call.operator.split(".")[1].rstrip("_") if call.is_torchs else ""
    return call.dtype.itemsize < 4 and _SUMS_IN_HALVES.fullmatch(name) is not None


def _on(device: torch.device, values: Any) -> Any:
    return mapped(torch.device, lambda _: device, values)


def _on_the_cpu(operator: Function, absent: list[int], /, *args: Any, **kwargs: Any) -> Any:
    return _without(absent, operator, *_on(CPU, args), **_on(CPU, kwargs))


def _without(absent: list[int], operator: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Returns an operator's outputs, with None where the model's call gave no tensor."""
    outputs = private.tree_leaves(operator(*args, **kwargs))
    return [None if number in absent else each for number, each in enumerate(outputs)]


def _first_output(operator: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    return operator(*args, **kwargs)[0]


def _in_order(dim: int, topk: Function, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    values, indices = topk(*args, **kwargs)
    order = values.argsort(dim=dim, stable=True)
    return values.gather(dim, order), indices.gather(dim, order)


def _judged_outputs(call: Call, first_only: bool) -> list[Tensor | None]:
    if call.outputs is None:  # it raised, and is expected to again
        return [torch.empty((), dtype=call.dtype, device="meta")]
    return call.outputs[:1] if first_only else call.outputs


def _overwritten(call: Call) -> list[int | str]:
    if call.function:
        return []
    declared = call.implementation._schema.arguments  # type: ignore[attr-defined]
    return [
        key
        for number, each in enumerate(declared)
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in _RUNNING_STATISTICS and "backward" not in call.operator)
        for key in (number, each.name)
        if isinstance(call.arguments.values.get(key), Tensor | list)
    ]


def _ties(call: Call) -> dict[int, Function]:
    name = call.operator.split(".")[1] if call.is_torchs else ""
    if name.startswith(("max_pool", "adaptive_max_pool")) and len(call.outputs or ()) == 2:
        spatial = 3 if "3d" in name else 2
        return {1: lambda indices, x, *_, **__: x.flatten(-spatial).gather(-1, indices.flatten(-spatial))}
    if name not in _CHOOSERS or len(call.outputs or ()) <= _CHOOSERS[name] or call.named().get("stable"):
        return {}
    dim = call.named().get("dim")

    def chosen(indices: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if dim is None or not x.ndim:
            return x.flatten()[indices]
        return x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))

    return {_CHOOSERS[name]: chosen}
