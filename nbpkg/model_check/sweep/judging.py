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
from nbpkg.kernels.checking.sample import Sample, seed_for
from nbpkg.kernels.columns import Code
from nbpkg.kernels.export import importable_name
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.model_check.sweep.call import Call, Skip, is_all_zeros
from nbpkg.model_check.sweep.collecting import ATTENTION, DROPOUTS
from nbpkg.model_check.sweep.references import BUILT_IN, plain_attention
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.pooling import POOLS, chosen_indices, pooled
from nbpkg.runtime.randomness import seed_everything

_RANDOM_VALUES = {
    Code.RANDOM_VALUES: "with random values in place of an operand of zeros",
    Code.ALL_RANDOM_VALUES: "with random operands, since the step's own cancel",
}
_RUNNING_STATISTICS = ("running_mean", "running_var")  # which batch norms write to, and do not say so
# torch's own kernels for these add half types up in their own precision, so that is no fault of a device.
_SUMS_IN_HALVES = re.compile(
    r"embedding_dense_backward|native_(layer|group)_norm_backward|_?index_(add|put|put_impl)|scatter_add"
    r"|nll_loss\w*_forward|(\w*pool|upsample|grid_sampler|unfold|re\w+_pad)\w*_backward|col2im"
)
# The outputs that hold vectors of either sign, each with the dimension along which they lie.
_SIGNED_VECTORS = {"aten._linalg_svd.default": {0: -2, 2: -1}, "aten._linalg_eigh.default": {1: -2}}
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
    random_values: str = ""  # one of `_RANDOM_VALUES`, which says which operands get them
    shortens_sums: bool = False  # whether most of the incoming gradient is zero

    def sample(self, case: Case) -> Sample:
        call = self.call
        assert call
        # With the plain seed, a gradient could equal an input that the user drew, and cancel in a norm's backward.
        seed_for(self.seed, call.operator)
        tensors = [laid_out_like(self._values_of(each), each, CPU) for each in call.arguments.tensors]
        arguments = Arguments(_on(self.device, call.arguments.holding(tensors).values))
        outputs = _only(self.used_outputs or [], lambda: call.outputs)
        if call.outputs is None:  # it raised, and is expected to again
            outputs = [torch.empty((), dtype=call.dtype, device="meta")]
        if not call.differentiated:
            return Sample(arguments, outputs, arguments.places(self.kernel.overwrites), None, [])
        gradients = [
            draw(each.shape, each.dtype) for each in outputs if each is not None and is_inexact(each)
        ]
        if self.shortens_sums:  # about two addends are left for each element of a parameter's gradient
            smallest = min(tensors[place].numel() for place in call.differentiated)
            gradients = [each * (torch.rand(each.shape) < 2 * smallest / each.numel()) for each in gradients]
        return Sample(arguments, outputs, [], list(call.differentiated), gradients)

    def _values_of(self, tensor: Tensor) -> Tensor:
        is_replaced = is_all_zeros(tensor) if self.random_values == Code.RANDOM_VALUES else is_inexact(tensor)
        if self.random_values and is_replaced:
            return (0.1 + 0.8 * torch.rand(tensor.shape)).to(tensor.dtype)  # which few functions refuse
        return tensor

    def as_for(self, codes: list[str]) -> "CallChecker":
        """Returns the checker that gave a row with these codes."""
        accumulate = "input" if Code.HALF_SUMS in codes else self.accumulate
        return replace(
            self, accumulate=accumulate, random_values=next(iter(_RANDOM_VALUES.keys() & codes), "")
        )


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
        used = [0] if call.outputs is None else list(call.judged_outputs)
        if reference in BUILT_IN.values():
            used = used[:1]
        tested: partial[Any] = partial(_only, used, implementation or own)
        if call.operator in DROPOUTS:
            tested = partial(_seeded, self.seed, self.device, tested)
        reference = partial(_only, used, reference or self._reference(call, own, tested))
        if call.operator == "aten.topk.default" and not call.named()["sorted"]:
            reference, tested = (
                partial(_in_order, call.named()["dim"], each) for each in (reference, tested)
            )
        if vectors := _SIGNED_VECTORS.get(call.operator):
            reference, tested = (partial(_with_fixed_signs, vectors, each) for each in (reference, tested))
        kernel = Kernel(
            call.operator,
            inputs=lambda: dict(call.arguments.values),
            reference=reference,
            axes={axis: [value] for axis, value in call.case.items()},
            overwrites=_overwritten(call),
            ties=_ties(call),
        )
        is_named = not (implementation or call.function) and tested.func is _only
        return CallChecker(
            kernel,
            tested,
            self.device,
            self.seed,
            self.accumulate,
            (),
            False,
            importable_name=call.importable_name
            if is_named
            else importable_name(implementation or call.function),
            used_outputs=used,
            call=call,
        )

    def _reference(self, call: Call, own: Function, tested: Function) -> Function:
        """Returns the operator itself on the CPU, unless its backward depends on what the device drew or chose."""
        name = call.aten_name
        if call.operator == ATTENTION:
            return plain_attention
        if call.operator in DROPOUTS:
            x, rate, *rest = call.arguments.values.values()
            ones = laid_out_like(torch.ones(x.shape, dtype=x.dtype), x, self.device)
            kept = tested(ones, rate, *rest)[0].cpu() != 0
            expected, eight_sigma = (1 - rate) * kept.numel(), 4 * kept.numel() ** 0.5
            if abs(float(kept.sum()) - expected) > eight_sigma:  # no such mask is drawn by chance
                kept = torch.rand(x.shape) > rate
            return lambda x, *_: x * kept / (1 - rate or 1)
        if name in POOLS and call.differentiated and call.keeps_outputs:
            named = call.named()
            named["self"] = laid_out_like(named["self"], named["self"], self.device)
            indices = chosen_indices(own, named, own(*named.values())[1])
            return lambda x, *_: pooled(x, indices, POOLS[name])
        return lambda *args, **kwargs: own(*_on(CPU, args), **_on(CPU, kwargs))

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
            return _skipped(call.not_judged)
        try:
            checker = self.checker(case["row"])
        except AttributeError:
            return _skipped(Skip("a process of its own does not know it, as no module registers it"))
        row = _row_of(checker, call)
        if Code.REFERENCE_FAILED in row.codes:
            has_reference = reference_for(call.operator, self.references)
            why = (
                "its reference fails"
                if has_reference
                else "it has no float64 form on the CPU, and no reference"
            )
            return _skipped(Skip(f"{why} ({row.message.partition(': ')[2].splitlines()[0]:.120})"))
        if row.status == "pass" and len(checker.used_outputs or ()) < len(call.judged_outputs):
            return _skipped(Skip("the model uses outputs that its reference does not give"))
        if row.status == "pass" and call.has_zeros:
            again = _row_of(replace(checker, random_values=Code.RANDOM_VALUES), call)
            row = row if again.status == "pass" else again
        elif Code.LARGE_ERROR in row.codes:  # terms may cancel, as in the gradient of a bias before a norm
            again = _row_of(replace(checker, random_values=Code.ALL_RANDOM_VALUES), call)
            row = again if again.status in ("pass", "fail") else row
        row.codes += [Code.DROPOUT_OFF] * (call.is_random and call.operator not in DROPOUTS)
        return row


def _skipped(skip: Skip) -> Row:
    return Row("inconclusive", f"not judged: {skip.why}", codes=[skip.code])


def _row_of(checker: CallChecker, call: Call) -> Row:
    row = checker.check(call.case)
    if row.status == "fail" and checker.accumulate != "input" and _may_sum_in_halves(call):
        row = _allowing_half_sums(checker, call) or row
    code = checker.random_values
    return _with(code, _RANDOM_VALUES[code], row) if code else row


def _allowing_half_sums(checker: CallChecker, call: Call) -> Row | None:
    """Returns the row of a failed call if sums in half precision could explain its error."""
    is_a_norm = call.differentiated and "norm" in call.operator
    short = replace(checker, shortens_sums=True).check(call.case).status if is_a_norm else None
    if short == "fail":
        return None
    row = replace(checker, accumulate="input").check(call.case)
    if row.status not in ("pass", "inconclusive"):
        return None
    if short == "pass":
        row.codes = [code for code in row.codes if code != Code.LARGE_ERROR]
    return _with(Code.HALF_SUMS, "only as exact as a sum in half precision", row)


def _with(code: str, remark: str, row: Row) -> Row:
    return replace(row, message="; ".join(filter(None, [row.message, remark])), codes=[*row.codes, code])


def reference_for(operator: str, references: Mapping[str, Function]) -> Function | None:
    """Returns the reference that was given for an operator, with or without its overload, or the built-in one."""
    return references.get(operator) or references.get(operator.rpartition(".")[0]) or BUILT_IN.get(operator)


def _may_sum_in_halves(call: Call) -> bool:
    names = [each.aten_name.rstrip("_") for each in call.inner.values() or [call]]
    return call.dtype.itemsize < 4 and any(map(_SUMS_IN_HALVES.fullmatch, names))


def _on(device: torch.device, values: Any) -> Any:
    return mapped(torch.device, lambda _: device, values)


def _only(used: list[int], operator: Function, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Returns the outputs up to the last that the model uses, with None in place of the others."""
    outputs = private.tree_leaves(operator(*args, **kwargs))[: max(used, default=-1) + 1]
    return [each if number in used else None for number, each in enumerate(outputs)]


def _seeded(seed: int, device: torch.device, operator: Function, /, *args: Any, **kwargs: Any) -> Any:
    seed_everything(seed, device)
    return operator(*args, **kwargs)


def _in_order(dim: int, topk: Function, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    values, indices = topk(*args, **kwargs)
    order = values.argsort(dim=dim, stable=True)
    return values.gather(dim, order), indices.gather(dim, order)


def _with_fixed_signs(vectors: dict[int, int], operator: Function, /, *args: Any, **kwargs: Any) -> list[Any]:
    outputs = operator(*args, **kwargs)
    for number, each in enumerate(outputs):
        if number in vectors and each is not None and each.numel():
            largest = each.gather(vectors[number], each.abs().argmax(vectors[number], keepdim=True))
            outputs[number] = each / largest.sgn()
    return outputs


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
    name = call.aten_name
    if name in POOLS and 1 in call.judged_outputs:
        return {1: lambda indices, x, *_, **__: pooled(x, indices, POOLS[name])}
    if name not in _CHOOSERS or len(call.outputs or ()) <= _CHOOSERS[name] or call.named().get("stable"):
        return {}
    dim = call.named().get("dim")

    def chosen(indices: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if dim is None or not x.ndim:
            return x.flatten()[indices]
        return x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))

    return {_CHOOSERS[name]: chosen}
