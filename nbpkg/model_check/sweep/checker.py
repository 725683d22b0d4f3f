"""Checks a model's calls by the pass rule of every sweep, each as a Kernel with one case."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.checker import Checker
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.sample import Arguments, Sample, seed_for
from nbpkg.kernels.columns import FAILED, Code
from nbpkg.kernels.export import importable_name
from nbpkg.kernels.inputs import copy_with_strides, random_tensor
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.model_check.sweep.call import ATTENTION, BERNOULLI, DROPOUTS, UPDATE, OperatorCall, Skip
from nbpkg.model_check.sweep.references import BUILT_IN, reference_for, unfused_attention
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import map_arguments
from nbpkg.runtime.float64 import INDEX_OUTPUT, is_inexact, selected_values
from nbpkg.runtime.pooling import POOLS, chosen_indices, pooled
from nbpkg.runtime.rng import seed_everything

_RANDOM_VALUES = {
    Code.RANDOM_VALUES: "with random values in place of an operand of zeros or ones",
    Code.ALL_RANDOM_VALUES: "with random operands, since the step's values could hide a fault",
}
_STEP_COUNT = re.compile(r"steps?$")  # the name of such an argument
# torch's own kernels for these accumulate in half precision, so that is not a device's fault.
_HALF_ACCUMULATORS = re.compile(
    r"embedding_dense_backward|native_(layer|group)_norm_backward|_?index_(add|put|put_impl)|scatter_add"
    r"|nll_loss\w*_forward|(\w*pool|upsample|grid_sampler|unfold|re\w+_pad)\w*_backward|col2im"
)
# The outputs that hold vectors of arbitrary sign, each with the dimension of those vectors.
SIGNED_VECTORS = {"aten._linalg_svd.default": {0: -2, 2: -1}, "aten._linalg_eigh.default": {1: -2}}


@dataclass(kw_only=True)
class CallChecker(Checker):
    """The checker of one call, whose sample is the call's own arguments."""

    call: OperatorCall
    random_values: str = ""  # one of `_RANDOM_VALUES`, which says which operands get them
    sparse_gradients: bool = False  # whether most of the incoming gradient is zero, so that sums are short

    def sample(self, case: Case) -> Sample:
        call = self.call
        if not call.result:
            # With the plain seed, a gradient could equal the user's random input, and cancel in a norm's backward.
            seed_for(self.seed, call.operator)
        values = self._with_random_values() if self.random_values else call.arguments.values
        arguments = Arguments(_with_device(self.device, values))
        outputs = _only(self.used_outputs or [], lambda: call.outputs)
        if call.outputs is None:  # it raised an error, and is expected to again
            outputs = [torch.empty((), dtype=call.dtype, device="meta")]
        if not call.differentiated:
            return Sample(arguments, outputs, arguments.positions(self.kernel.overwrites), None, [])
        if call.result:
            return Sample(arguments, outputs, [], list(call.differentiated), call.result.incoming)
        gradients = [random_tensor(x.shape, x.dtype) for x in outputs if x is not None and is_inexact(x)]
        if self.sparse_gradients:  # about two terms are left for each element of a parameter's gradient
            smallest = min(arguments.tensors[index].numel() for index in call.differentiated)
            gradients = [each * (torch.rand(each.shape) < 2 * smallest / each.numel()) for each in gradients]
        return Sample(arguments, outputs, [], list(call.differentiated), gradients)

    def _with_random_values(self) -> dict[Any, Any]:
        """Returns the call's arguments with values from 0.1 to 0.9, which are valid for nearly every function."""
        call, values = self.call, self.call.arguments.values
        is_replaced = _is_zeros_or_ones if self.random_values == Code.RANDOM_VALUES else is_inexact

        def tensor(old: Tensor) -> Tensor:
            if not is_replaced(old):
                return old
            return copy_with_strides((0.1 + 0.8 * torch.rand(old.shape)).to(old.dtype), old, CPU)

        def number(old: float) -> float:
            return old if old.is_integer() or not math.isfinite(old) else 0.1 + 0.8 * float(torch.rand(()))

        changed = map_arguments(Tensor, tensor, values)
        if call.direction != UPDATE or call.has_dropout:
            return changed
        # At a real learning rate, weight decay is lost in the weight's rounding. A count of steps stays an integer.
        changed, names = map_arguments(float, number, changed), [] if call.function else call.by_name()
        steps = [key for n, name in enumerate(names) if _STEP_COUNT.search(name) for key in (n, name)]
        return changed | {key: values[key] for key in steps if key in values}

    def step_results(self) -> list[Any]:
        """Returns what the call gave in the step, as one tensor for each of its sample's results."""
        assert self.call.result
        outputs, overwritten, _ = self.call.result
        if self.call.differentiated:
            return outputs
        return [each for each in self.implementation() if each is not None] + overwritten

    def _check(self, case: Case) -> Row:
        if not self.call.result:
            return super()._check(case)
        sample = self.sample(case)
        return self._row(sample, [self.step_results()] * 2, self.expected(case, sample), [])

    def check_call(self) -> Row:
        """Returns the call's row, allowing for half-precision sums where torch's own kernel has them."""
        row = self.check(self.call.case)
        if row.status == "fail" and self.accumulate != "input" and _may_accumulate_in_half(self.call):
            row = self._with_half_sums() or row
        code = self.random_values
        return _with_note(row, code, _RANDOM_VALUES[code]) if code else row

    def _with_half_sums(self) -> Row | None:
        """Returns the row of a failed call if sums in half precision can explain its error."""
        case, is_norm = self.call.case, self.call.differentiated and "norm" in self.call.operator
        can_rerun = is_norm and not self.call.result
        with_short_sums = replace(self, sparse_gradients=True).check(case).status if can_rerun else None
        if with_short_sums == "fail":
            return None
        row = replace(self, accumulate="input").check(case)
        if row.status not in ("pass", "inconclusive"):
            return None
        if with_short_sums == "pass":
            row.codes = [code for code in row.codes if code != Code.LARGE_ERROR]
        return _with_note(row, Code.HALF_SUMS, "only as exact as a sum in half precision")


@dataclass
class ModelChecker:
    """Checks any of a model's calls. Like a Checker, it can be sent to another process."""

    calls: dict[int, OperatorCall]  # by row. With several ranks, only this one's
    references: Mapping[str, Function]
    device: torch.device
    seed: int
    accumulate: str
    model_imports: list[str]  # the Python modules of the model's classes, which may register its operators

    def check(self, case: Case) -> Row:
        """Returns the result of the call in the row `case["row"]`."""
        call = self.calls[case["row"]]
        if skip := call.skip or self._register(call):
            return skip.row
        checker = self.checker_for(case["row"])
        row = checker.check_call()
        if call.failure and call.failure.status == "fail" and row.status not in FAILED:
            note = "it was right when run again alone, so it depends on earlier calls or on timing"
            return replace(call.failure, message=f"{call.failure.message} in the step; {note}")
        if Code.REFERENCE_FAILED in row.codes:
            reason = "it has no float64 kernel on the CPU, and no reference"
            if reference_for(call.operator, self.references):
                reason = "its reference fails"
            return Skip(f"{reason} ({row.message.partition(': ')[2].splitlines()[0]:.120})").row
        if row.status == "pass" and len(checker.used_outputs or ()) < len(call.judged_outputs):
            return Skip("the model uses outputs that its reference does not give").row
        if row.status == "inconclusive" or (row.status == "pass" and call.direction == UPDATE):
            # Terms may cancel, as in the gradient of a bias before a norm, or a change may be too small to see.
            again = replace(checker, random_values=Code.ALL_RANDOM_VALUES).check_call()
            row = again if again.status in ("pass", "fail") and again.status != row.status else row
        elif row.status == "pass" and any(map(_is_zeros_or_ones, call.arguments.tensors)):
            # Many wrong kernels are right on a fresh adapter's zeros, or on a fresh norm's ones.
            again = replace(checker, random_values=Code.RANDOM_VALUES).check_call()
            row = again if again.status in FAILED or Code.LARGE_ERROR in again.codes else row
        if call.has_dropout and call.operator not in DROPOUTS:
            row.codes.append(Code.DROPOUT_OFF)
        return row if row.status in FAILED else call.failure or row

    def checker_for(
        self, row: int, codes: Sequence[str] = (), implementation: Function | None = None
    ) -> CallChecker:
        """Returns the checker of a row's call. The row's `codes` restore the settings that gave its result."""
        if (call := self.calls.get(row)) is None:
            raise Error("This process holds no such call.")
        if call.skip:
            raise Error(f"That call cannot be run again: {call.skip.reason}.")
        return self.checker_of(call, codes, implementation)

    def checker_of(
        self, call: OperatorCall, codes: Sequence[str] = (), implementation: Function | None = None
    ) -> CallChecker:
        if result := call.result:
            implementation = lambda *_, **__: result.outputs  # noqa: E731
        reference = reference_for(call.operator, self.references)
        used = [0] if call.outputs is None else list(call.judged_outputs)
        if reference in BUILT_IN.values():
            used = used[:1]
        tested: partial[Any] = partial(_only, used, implementation or call.implementation)
        if call.operator in DROPOUTS and not call.result:
            tested = partial(_seeded, self.seed, self.device, tested)
        reference = partial(_only, used, reference or self._default_reference(call, tested))
        # torch leaves the order of an unsorted topk open, and the signs of singular vectors and eigenvectors.
        if call.operator == "aten.topk.default" and not call.by_name()["sorted"]:
            reference, tested = (partial(_sorted_topk, call.by_name()["dim"], f) for f in (reference, tested))
        if vectors := SIGNED_VECTORS.get(call.operator):
            reference, tested = (partial(_fixed_signs, vectors, f) for f in (reference, tested))
        kernel = Kernel(
            call.operator,
            inputs=lambda: dict(call.arguments.values),
            reference=reference,
            axes={axis: [value] for axis, value in call.case.items()},
            overwrites=call.overwritten,
            ties=_ties(call),
        )
        function = implementation or call.function
        is_bare_operator = not function and tested.func is _only
        return CallChecker(
            kernel,
            tested,
            self.device,
            self.seed,
            "input" if Code.HALF_SUMS in codes else self.accumulate,
            rules=(),
            deterministic=False,
            importable_name=f"torch:ops.{call.operator}" if is_bare_operator else importable_name(function),
            used_outputs=used,
            call=call,
            random_values=next((code for code in _RANDOM_VALUES if code in codes), ""),
        )

    def _default_reference(self, call: OperatorCall, tested: Function) -> Function:
        """Returns the operator itself on the CPU, unless its result depends on the device's mask or indices."""
        operator, name = call.implementation, call.aten_name
        if call.operator == ATTENTION:
            return unfused_attention
        if call.operator in DROPOUTS:
            return self._dropout_reference(call, tested)
        if name in POOLS and call.differentiated and call.saves_outputs:
            named = call.by_name()
            named["self"] = copy_with_strides(named["self"], named["self"], self.device)
            indices = chosen_indices(operator, named, operator(*named.values())[1])
            return lambda x, *_: pooled(x, indices, POOLS[name])
        return lambda *args, **kwargs: operator(*_with_device(CPU, args), **_with_device(CPU, kwargs))

    def _dropout_reference(self, call: OperatorCall, tested: Function) -> Function:
        """Returns dropout with the kernel's own mask, unless that keeps too many elements or too few."""
        x, p, *_ = call.by_name().values()
        keep = p if call.operator == BERNOULLI else 1 - p
        if not call.result or call.operator == BERNOULLI:
            x = copy_with_strides(torch.ones(x.shape, dtype=x.dtype), x, CPU if call.result else self.device)
        elif call.differentiated:  # the mask shows in the gradient as it does in the output
            x = call.result.incoming[0]
        count = int(x.count_nonzero())  # where the input is zero, the output does not show the mask
        mask = call.arguments.with_tensors([x]).call(tested)[0].cpu() != 0
        excess = int(mask.sum()) - keep * count
        # The step's incoming gradient may be zero just where the mask is.
        if (-excess if call.differentiated else abs(excess)) > 6 * math.sqrt(count * keep * (1 - keep)) + 6:
            mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(self.seed)) < keep
        if call.operator == BERNOULLI:
            return lambda x, *_, **__: x.copy_(mask)
        return lambda x, *_: x * mask / (keep or 1)

    def _register(self, call: OperatorCall) -> Skip | None:
        """Imports the model's code if an isolated process lacks a call's operator. Returns a Skip if that fails."""
        if hasattr(call, "implementation"):
            return None
        cause = "no module registers it"
        for name in self.model_imports:
            try:
                import_module(name)
            except Exception as error:  # it runs the user's code
                cause = f"importing {name} fails with {describe(error).splitlines()[0]:.120}"
        return None if hasattr(call, "implementation") else Skip(f"an isolated process lacks it, as {cause}")


def _with_note(row: Row, code: str, note: str) -> Row:
    return replace(row, message="; ".join(filter(None, [row.message, note])), codes=[*row.codes, code])


def _is_zeros_or_ones(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.numel() > 0 and (not tensor.any() or bool((tensor == 1).all()))


def _may_accumulate_in_half(call: OperatorCall) -> bool:
    names = [each.aten_name.rstrip("_") for each in call.inner.values() or [call]]
    return call.dtype.itemsize < 4 and any(map(_HALF_ACCUMULATORS.fullmatch, names))


def _with_device(device: torch.device, values: Any) -> Any:
    return map_arguments(torch.device, lambda _: device, values)


def _only(used: list[int], operator: Function, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Returns the outputs up to the last that the model uses, with None in place of the unused ones."""
    outputs = private.tree_leaves(operator(*args, **kwargs))[: max(used, default=-1) + 1]
    return [each if number in used else None for number, each in enumerate(outputs)]


def _seeded(seed: int, device: torch.device, operator: Function, /, *args: Any, **kwargs: Any) -> Any:
    seed_everything(seed, device)
    return operator(*args, **kwargs)


def _sorted_topk(dim: int, topk: Function, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    values, indices = topk(*args, **kwargs)
    order = values.argsort(dim=dim, stable=True)
    return values.gather(dim, order), indices.gather(dim, order)


def _fixed_signs(vectors: dict[int, int], operator: Function, /, *args: Any, **kwargs: Any) -> list[Any]:
    outputs = operator(*args, **kwargs)
    for number, each in enumerate(outputs):
        if number in vectors and each is not None and each.numel():
            largest = each.gather(vectors[number], each.abs().argmax(vectors[number], keepdim=True))
            outputs[number] = each / largest.sgn()
    return outputs


def _ties(call: OperatorCall) -> dict[int, Function]:
    """Returns a Kernel's `ties`: for an output of indices, the function that gives the values they select."""
    name = call.aten_name
    if name in POOLS and 1 in call.judged_outputs:
        return {1: lambda indices, x, *_, **__: pooled(x, indices, POOLS[name])}
    output = (INDEX_OUTPUT | {"mode": 1}).get(name)
    if output is None or len(call.outputs or ()) <= output or call.by_name().get("stable"):
        return {}
    dim = call.by_name().get("dim")
    return {output: lambda indices, x, *_, **__: selected_values(x, indices, dim)}
