"""Runs a kernel's reference on the CPU, to get the exact results of a case and their allowed errors."""

import random
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbpkg.errors import Error, describe
from nbpkg.kernels.checking import error_model
from nbpkg.kernels.checking.bounds import BoundTracker
from nbpkg.kernels.checking.error_model import Expected
from nbpkg.kernels.checking.rounding import RoundingMode, step_error, sum_error, tf32_error
from nbpkg.kernels.checking.sample import (
    ResultSpec,
    Sample,
    float64_copy,
    gradients_of,
    in_float64,
    outputs_of,
)
from nbpkg.kernels.columns import Code
from nbpkg.kernels.golden.cache import cached_reference
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.kernel import Kernel
from nbpkg.runtime.float64 import float64_by_default, float64_dtype, is_inexact, round_scaled, unit_roundoff
from nbpkg.runtime.tf32 import Formats

_MIN_RUNS, _MAX_RUNS = 2, 8
_ELEMENT_BUDGET = 2**19  # between those limits, the elements that all runs together may compute
_REFINEMENT = 5  # times as many runs, before a result that nearly passes is failed


class _NumpyDetector(TorchFunctionMode):
    """Detects floats being converted to NumPy or to lists, where no dispatch mode can follow them."""

    detected = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "__array__", "tolist") and is_inexact(args[0]):
            self.detected = True
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Reference:
    """A kernel's reference, applied to one sample."""

    kernel: Kernel
    sample: Sample
    dtype: torch.dtype  # the case's
    accumulator: torch.dtype  # the lowest precision that a sum may use
    formats: Formats  # what the device may round float32 operands to

    def expected(self, use_cache: bool) -> list[Expected]:
        """Returns what is expected of each of the sample's results."""
        sample = self.sample
        data = digest([sample.arguments.values, sample.periods]) if use_cache else None
        dtypes = [self.dtype, self.accumulator, *(spec.dtype for spec in sample.results)]
        key = [self.kernel.name, data, sample.differentiated, dtypes, self.formats]

        @cache
        def with_effort(effort: int) -> list[Expected]:
            if not use_cache:
                return self._compute(effort)
            stored: list[Any] = cached_reference(
                [key, effort], lambda: list(map(tuple, self._compute(effort)))
            )
            return [Expected(*each) for each in stored]

        def refined(index: int) -> Expected:
            return with_effort(_REFINEMENT)[index]

        return [
            each if each.rms_error is None else each._replace(refine=partial(refined, index))
            for index, each in enumerate(with_effort(1))
        ]

    def _compute(self, effort: int) -> list[Expected]:
        sample, tensors = self.sample, self.sample.arguments.tensors
        if sample.differentiated is not None and self.kernel.backward_sums:
            total, magnitude, count = sample.arguments.call(self.kernel.backward_sums, *sample.gradients)
            return [error_model.from_sums(total, magnitude, count, self.accumulator)]
        copies, incoming = list(map(float64_copy, tensors)), list(map(float64_copy, sample.gradients))
        tracker = BoundTracker(self.dtype, self.accumulator)
        with float64_by_default(), _NumpyDetector() as numpy, tracker:
            values = self._run(copies, incoming)

        tf32 = 0.0
        if all(each.dtype == torch.float32 for each in tensors if is_inexact(each)):
            tf32 = max((tf32_error(name, self.formats) for name in tracker.operators), default=0.0)
        run_count = effort * max(_MIN_RUNS, min(_MAX_RUNS, _ELEMENT_BUDGET // max(tracker.elements, 1)))
        emulate = cache(lambda: self._emulate(run_count, values, numpy.detected))

        def expected_of(index: int, value: Tensor, spec: ResultSpec) -> Expected:
            dtype = spec.dtype
            if not is_inexact(dtype) or not value.numel():
                return Expected(value)
            is_bounded = tracker.is_bounded(value) and not numpy.detected
            strict = tracker.bound(value) if is_bounded else None
            value = value.to(float64_dtype(dtype))
            if is_bounded and (strict is None or _is_tight(strict, value, dtype)):
                return Expected(value, strict)
            runs, perturbed, fallback = emulate()
            results = [run[index] for run in runs]
            model = error_model.from_runs(value, results, dtype, self.dtype, tf32, spec.before)
            if strict is not None and model.bound is not None:
                model = model._replace(bound=strict.where(strict.isinf(), strict.minimum(model.bound)))
            codes = (Code.REDUCED,) * (tf32 > 0) + (Code.PERTURBED_INPUTS,) * perturbed
            return model._replace(codes=codes, fallback=fallback)

        pairs = enumerate(zip(values, sample.results, strict=True))
        return [expected_of(index, value, spec) for index, (value, spec) in pairs]

    def _run(self, tensors: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
        """Returns the reference's results or gradients. It may modify the tensors."""
        sample, writable = self.sample, self.sample.arguments.positions(self.kernel.overwrites)
        leaves = [tensors[index].requires_grad_() for index in sample.differentiated or ()]
        inputs = [each.clone() if index in writable else each for index, each in enumerate(tensors)]
        outputs = outputs_of(sample.arguments.with_tensors(inputs).call(self.kernel.reference))
        results = [each for each in outputs if each is not None]
        if sample.differentiated is None:
            return [each.detach() for each in results + [inputs[index] for index in sample.written]]
        if not any(each.requires_grad for each in results):
            raise Error("it is not differentiable. If the operator has no backward, set its `directions`.")
        pairs = zip(leaves, gradients_of(results, leaves, incoming), strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient.detach() for leaf, gradient in pairs]

    def _emulate(
        self, count: int, exact: list[Tensor], uses_numpy: bool
    ) -> tuple[list[list[Tensor]], bool, str]:
        """Emulates `count` correct kernels. A run is dropped if rounding makes its inputs invalid.

        Returns:
            The results of each run, whether any needed `_run_perturbed`, and the first error, if there was one.
        """
        methods = [self._run_perturbed] if uses_numpy else [self._run_rounded, self._run_perturbed]
        runs, perturbed, first_error = [], False, ""
        for seed in range(count):
            for method in methods:
                try:
                    results = method(seed)
                    if [each.shape for each in results] != [each.shape for each in exact]:
                        raise Error("its results change shape")
                except Exception as error:  # the user's reference may raise anything
                    first_error = first_error or describe(error)
                else:
                    runs.append(results)
                    perturbed = perturbed or method == self._run_perturbed
                    break
        return runs, perturbed, first_error

    def _run_rounded(self, seed: int) -> list[Tensor]:
        """Runs the reference in the case's dtypes."""
        tensors = self.sample.arguments.tensors
        copies = [each.detach().clone(memory_format=torch.contiguous_format) for each in tensors]
        incoming = self.sample.gradients
        with RoundingMode(self.dtype, self.accumulator, self.formats, seed):
            return self._run(copies, incoming)

    def _run_perturbed(self, seed: int) -> list[Tensor]:
        """Runs the reference in float64, with its inputs and its results perturbed by one rounding."""
        rng, tensors = random.Random(seed), self.sample.arguments.tensors
        longest = max((length for each in tensors for length in each.shape), default=1)

        def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            error = max(step_error(dtype), sum_error(longest, self.accumulator))
            return round_scaled(float64_copy(tensor), error, 2 ** -rng.random())

        inputs = [rounded(each, each.dtype) for each in tensors]
        incoming = [rounded(each, each.dtype) for each in self.sample.gradients]
        results = in_float64(lambda copies: self._run(copies, incoming), inputs)
        return [rounded(each, self.dtype) for each in results]


def _is_tight(bound: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether a bound is so close to one rounding that an error model could not improve on it."""
    allowed = unit_roundoff(dtype) * (0.5 if dtype.itemsize < 4 else 16)
    return bool(bound.nan_to_num(0, 0).sum() <= allowed * value.abs().nan_to_num(0, 0).sum())
