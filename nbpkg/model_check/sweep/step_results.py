"""Checks what every call returned in the step itself, where a kernel may go wrong only once.

Each result is compared with one float64 run. Only one that is far from it pays for the pass rule, and only one
that fails is kept. Attention with dropout, and a custom operator with no reference, are only checked for NaN here.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbpkg.kernels.checking.checker import error_message
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.sample import gradients_of, in_float64, outputs_of
from nbpkg.model_check.sweep.call import DROPOUTS, OperatorCall, Skip, StepResult
from nbpkg.model_check.sweep.checker import SIGNED_VECTORS, CallChecker, ModelChecker
from nbpkg.model_check.sweep.references import reference_for
from nbpkg.runtime import tf32
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.float64 import is_inexact, unit_roundoff
from nbpkg.runtime.rng import save_rng_state

_ROUNDINGS = 8  # a result this close to float64 needs no closer look
_FLOAT32_ERROR = 2**-16  # the same for float32, where long sums outweigh the last rounding
_MARGIN = 3  # times the allowed error, since among a step's thousands of calls a few exceed it by chance
_HUGE = 1e30  # a mask's fill value, which says nothing of the size of the other elements


class StepChecker:
    """Puts the first call that fails in the place of the first call with its signature.

    The references run in a thread, which has none of the step's modes, hooks and autocast.
    """

    def __init__(self, checker: ModelChecker) -> None:
        self.is_running = False  # then operators and Functions are not the model's
        self._checker = checker

    def open(self) -> ThreadPoolExecutor:
        self._thread = ThreadPoolExecutor(1)
        return self._thread

    def check(self, first: OperatorCall, call: OperatorCall, read: Callable[[], StepResult]) -> None:
        """Checks a call, which has its own arguments and module. `read` returns its results."""
        if first.skip or first.failure:
            return
        self.is_running = True
        try:
            result = read()
            if self._is_repeatable(call) or any(each.isnan().any() for each in result.tensors):
                checker = self._checker.checker_of(replace(call, result=result))
                if failure := self._thread.submit(_failure, checker).result():
                    first.module, first.arguments, first.outputs = call.module, call.arguments, call.outputs
                    first.failure = failure
        except Exception as error:  # a reference may raise anything
            reason = (
                f"its result in the step could not be checked ({error_message(error).splitlines()[0]:.120})"
            )
            first.failure = Skip(reason).row
        finally:
            self.is_running = False

    def _is_repeatable(self, call: OperatorCall) -> bool:
        """Returns False if its mask is unknown, or its only reference is the user's code, which may have state."""
        if call.has_dropout:
            return call.operator in DROPOUTS
        has_reference = reference_for(call.operator, self._checker.references) is not None
        return has_reference or bool(call.aten_name) or call.is_torch_function


def _failure(checker: CallChecker) -> Row | None:
    """Returns the call's row if its result in the step is wrong."""
    call = checker.call
    if call.differentiated and (
        checker.kernel.ties or call.operator in SIGNED_VECTORS
    ):  # the step's may differ
        return None
    sample = checker.sample(call.case)

    def run(tensors: list[Tensor]) -> list[Any]:
        leaves = [tensors[index].requires_grad_() for index in call.differentiated]
        inputs = [each.clone() if each.requires_grad else each for each in tensors]
        returned = sample.arguments.with_tensors(inputs).call(checker.kernel.reference)
        outputs = [each for each in outputs_of(returned) if each is not None]
        if leaves:
            return gradients_of(outputs, leaves, [each.double() for each in sample.gradients])
        return outputs + [tensors[index] for index in sample.written]

    exact: list[Any] = in_float64(run, sample.arguments.tensors)
    if any(each is not None and each.isnan().any() for each in exact):  # kernels differ in how NaN spreads
        return None
    formats = tf32.allowed_formats(checker.device)
    dtype = call.dtype if is_inexact(call.dtype) else torch.float32
    roundoff = unit_roundoff(tf32.format_of(call.aten_name, formats) or dtype)
    tolerance = max(_ROUNDINGS * max(roundoff, unit_roundoff(dtype)), _FLOAT32_ERROR)
    before = [None] * (len(exact) - len(sample.written)) + [
        sample.arguments.tensors[n] for n in sample.written
    ]
    if all(_is_close(*each, tolerance) for each in zip(checker.step_results(), exact, before, strict=True)):
        return None
    restore_rng = save_rng_state(CPU)
    try:
        row = checker.check_call()
    finally:
        restore_rng()
    return row if row.status == "fail" and (row.ratio or math.inf) > _MARGIN else None


def _is_close(got: Tensor | None, exact: Tensor | None, before: Tensor | None, tolerance: float) -> bool:
    """Returns whether a result is plainly right. If it overwrote `before`, so must its change be."""
    if got is None or exact is None or got.shape != exact.shape:
        return got is exact
    if torch.equal(got, exact.to(got.dtype)):
        return True
    if not is_inexact(got):
        return False

    def allowed_for(values: Tensor) -> Tensor:
        sizes = values.abs()
        return sizes.add_(sizes.where(sizes < _HUGE, 0).mean()).mul_(tolerance)

    allowed = allowed_for(exact)
    if before is not None:
        allowed = allowed.fmin(allowed_for(exact - before) + unit_roundoff(got.dtype) * exact.abs())
    return bool((((got - exact).abs() <= allowed.nan_to_num_(0, 0)) | (got == exact)).all())
