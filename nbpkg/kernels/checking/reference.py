"""What a case should give: float64 values from the CPU, and how far from them a sound kernel may be."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nbpkg.kernels.checking.arguments import is_inexact
from nbpkg.kernels.checking.bounds import ErrorTracker, ExitWatch, InFloat64, bound_of_sum, roundoff
from nbpkg.kernels.checking.rounding import Rounding, shaken, unit_of, unit_of_operands, unit_of_sum
from nbpkg.kernels.checking.yardstick import measure, of_half_sums
from nbpkg.kernels.golden.cache import Cache, cached_call
from nbpkg.kernels.golden.keys import Known, own_code
from nbpkg.runtime.devices import float64_by_default
from nbpkg.runtime.private import is_zero_tensor
from nbpkg.runtime.tf32 import Formats

T = TypeVar("T")
_LARGEST_CACHED = 64 * 2**20  # reading a larger reference back takes about as long as computing it
_WORK = 2**19  # the elements that a yardstick's runs may make between them, unless they are the fewest
_FEWEST_RUNS, _MOST_RUNS = 2, 8
_SECOND_LOOK = 5  # times as many runs, before a result that is nearly right is failed


@dataclass(frozen=True)
class Question:
    """What the reference is asked in one case. All its tensors lie on the CPU."""

    function: Callable[..., list[Tensor]]  # the reference, from flat tensors to flat tensors
    tensors: list[Tensor]  # in the dtypes that the kernel gets them in
    wanted: list[int] | None  # in a backward case, the tensors whose gradients are the results
    incoming: list[Tensor]  # in a backward case, a gradient for each inexact output
    dtype: torch.dtype
    accumulator: torch.dtype  # the least precision that a sum may be made in
    formats: Formats  # what the device may round float32 operands to
    result_dtypes: list[torch.dtype]
    sums: Callable[[], tuple[Tensor, Tensor, Tensor]] | None  # the Kernel's `backward_sums`, on this case


class Expected(NamedTuple):
    """One result's exact value, and what it is allowed. It begins with a Yardstick's fields."""

    value: Tensor
    bound: Tensor | None = None  # None if the value is exact
    spread: Tensor | None = None  # None if the bound says all
    slope: float = 0.0
    is_reduced: bool = False  # whether that allows for TF32 or its like
    has_perturbed_inputs: bool = False  # whether it was measured on the reference in float64
    second_look: "Callable[[], Expected] | None" = None  # returns the same, measured on more runs


def exactly(function: Callable[..., T], tensors: list[Tensor]) -> T:
    """Returns what a function gives on float64 copies of the tensors."""
    wide = list(map(_widened, tensors))
    with float64_by_default(), InFloat64():
        return function(*wide)


def gradients_of(outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor]) -> list[Any]:
    """Returns the gradient of each leaf, or None for a leaf that gets none."""
    pairs = zip(filter(is_inexact, outputs), incoming, strict=True)
    used = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    if not used:
        return [None] * len(leaves)
    results, gradients = zip(*used, strict=True)
    found = torch.autograd.grad(results, leaves, gradients, allow_unused=True)
    return [each if each is None else _in_memory(each) for each in found]


def _in_memory(gradient: Tensor) -> Tensor:
    """Returns a plain tensor for a sparse gradient, and for the zeros that autograd keeps no memory for."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    return torch.zeros_like(gradient) if is_zero_tensor(gradient) else gradient


def expected_of(question: Question, key: str | None) -> list[Expected]:
    """Returns what is expected of each result. With a `key` for its function and data, that is cached."""

    @cache
    def found(effort: int) -> list[tuple[Any, ...]]:
        if key is None:
            return _compute(Known(None, question), effort)
        settings = [
            key,
            question.wanted,
            question.dtype,
            question.accumulator,
            question.formats,
            question.result_dtypes,
        ]
        store = Cache(f"sweep {own_code()}", largest=_LARGEST_CACHED, quiet=True)
        return cached_call(store, _compute, (Known(settings, question), effort), {})

    def looked_at_again(number: int) -> Expected:
        return Expected(*found(_SECOND_LOOK)[number])

    first = [Expected(*each) for each in found(1)]
    return [
        each if each.spread is None else each._replace(second_look=partial(looked_at_again, number))
        for number, each in enumerate(first)
    ]


def _compute(known: Known, effort: int) -> list[tuple[Any, ...]]:
    """Returns the fields of each Expected as a plain tuple, which the cache can store."""
    question: Question = known.value
    if question.wanted is not None and question.sums:
        total, magnitude, count = question.sums()
        bound = bound_of_sum(total, magnitude, count, question.accumulator)
        if question.accumulator.itemsize >= 4:
            return [(total, bound)]
        return [(total, bound, *of_half_sums(total, magnitude, count, question.accumulator))]
    wide, incoming = list(map(_widened, question.tensors)), list(map(_widened, question.incoming))
    with (
        float64_by_default(),
        ExitWatch() as watch,
        ErrorTracker(question.dtype, question.accumulator) as tracker,
    ):
        values = _results(question, wide, incoming)

    has_float32 = all(each.dtype == torch.float32 for each in question.tensors if is_inexact(each))
    reduced = max(
        (unit_of_operands(name, question.formats) for name in tracker.names if has_float32), default=0
    )

    methods: set[Any] = set()

    @cache
    def runs() -> list[list[Tensor]]:
        count = effort * max(_FEWEST_RUNS, min(_MOST_RUNS, _WORK // max(tracker.work, 1)))
        found = [_sound_run(question, number, watch.left, values) for number in range(count)]
        methods.update(method for method, _ in filter(None, found))
        return [results for _, results in filter(None, found)]

    expected: list[tuple[Any, ...]] = []
    for number, (value, dtype) in enumerate(zip(values, question.result_dtypes, strict=True)):
        if not (dtype.is_floating_point or dtype.is_complex) or not value.numel():
            expected.append((value,))
            continue
        is_bounded = tracker.is_bounded(value) and not watch.left
        strict = tracker.error_of(value) if is_bounded else None
        value = value.to(_wide(dtype))
        if is_bounded and (strict is None or _is_tight(strict, value, dtype)):
            expected.append((value, strict))
            continue
        results = [run[number] for run in runs()]
        value, bound, spread, slope = measure(value, results, dtype, question.dtype, reduced)
        if strict is not None:
            bound = strict.where(strict.isinf(), strict.minimum(bound))
        expected.append((value, bound, spread, slope, reduced > 0, _on_rounded_inputs in methods))
    return expected


def _results(question: Question, tensors: list[Tensor], incoming: list[Tensor]) -> list[Tensor]:
    """Returns the outputs or the gradients that the reference gives on tensors that it may keep."""
    leaves = [tensors[place].requires_grad_() for place in question.wanted or ()]
    results = question.function(*tensors)
    if question.wanted is not None:
        found = gradients_of(results, leaves, incoming)
        results = [torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found, strict=True)]
    return [result.detach() for result in results]


def _sound_run(
    question: Question, number: int, is_opaque: bool, values: list[Tensor]
) -> tuple[Any, list[Tensor]] | None:
    """Returns the method that worked and a correct kernel's results, or None if rounding made its inputs invalid."""
    for run in [_on_rounded_inputs] if is_opaque else [_as_written, _on_rounded_inputs]:
        with suppress(Exception):
            results = run(question, number)
            if [each.shape for each in results] == [each.shape for each in values]:
                return run, results
    return None


def _as_written(question: Question, number: int) -> list[Tensor]:
    """Runs the reference in the case's dtypes. The first run rounds to nearest, as torch would."""
    tensors = [each.detach().clone(memory_format=torch.contiguous_format) for each in question.tensors]
    incoming = [each.clone() for each in question.incoming]
    with Rounding(question.dtype, question.accumulator, question.formats, seed=number or None):
        return _results(question, tensors, incoming)


def _on_rounded_inputs(question: Question, number: int) -> list[Tensor]:
    """Runs the reference in float64, with its inputs and its results rounded once more."""
    draw = random.Random(number)
    length = max((length for each in question.tensors for length in each.shape), default=1)

    def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not is_inexact(tensor):
            return tensor
        unit = max(unit_of(dtype), unit_of_sum(length, question.accumulator))
        return shaken(_widened(tensor), unit, 2 ** -draw.random())

    tensors = [rounded(each, each.dtype) for each in question.tensors]
    incoming = [rounded(each, each.dtype) for each in question.incoming]
    results = exactly(lambda *wide: _results(question, [*wide], incoming), tensors)
    return [rounded(each, question.dtype) for each in results]


def _is_tight(bound: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether a bound is so near one rounding that a yardstick could add nothing."""
    allowed = roundoff(dtype) * (0.5 if dtype.itemsize < 4 else 16)
    return bool(bound.nan_to_num(0, 0).sum() <= allowed * value.abs().nan_to_num(0, 0).sum())


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def _widened(tensor: Tensor) -> Tensor:
    kind = _wide(tensor.dtype) if is_inexact(tensor) else tensor.dtype
    return tensor.detach().to(kind, copy=True, memory_format=torch.contiguous_format)
