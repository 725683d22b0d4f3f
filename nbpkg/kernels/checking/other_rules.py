"""Alternatives to the pass rule: a Kernel's `tolerance`, `compare` and `ties`, and two rules common on Ascend."""

from collections.abc import Callable

import torch
from torch import Tensor

from nbpkg.errors import describe
from nbpkg.kernels.checking.rule import SENSITIVITY, Judgement, why_inconclusive
from nbpkg.kernels.checking.sample import Arguments
from nbpkg.kernels.kernel import Function
from nbpkg.runtime.float64 import is_inexact


def judge_by_tolerance(name: str, got: Tensor, exact: Tensor, rtol: float, atol: float) -> Judgement:
    if not got.numel():
        return Judgement(max_abs_err=0.0)
    errors, allowed = _errors(got, exact), atol + rtol * _double(exact).abs().nan_to_num(0, 0)
    worst = (errors / allowed).nan_to_num(0, torch.inf).argmax()
    judgement = Judgement(
        max_abs_err=float(errors.max()),
        error=float(errors.flatten()[worst]),
        allowed=float(allowed.flatten()[worst]),
    )
    if wrong := int((errors > allowed).sum()):
        judgement.failure = f"{name} exceeds the Kernel's tolerance in {wrong:,} of {got.numel():,} elements"
    else:
        judgement.inconclusive = _why_inconclusive(
            name, exact, got.dtype, lambda other: bool((_errors(other, exact) <= allowed).all())
        )
    return judgement


def judge_by_comparison(name: str, got: Tensor, exact: Tensor, compare: Function) -> Judgement:
    def why_rejected(candidate: Tensor) -> str:
        try:
            accepted = compare(candidate, exact.to(got.dtype))
        except (AssertionError, IndexError) as error:  # it may use a wrong result as indices
            return describe(error).splitlines()[0]
        return "" if accepted is None or accepted else "it returns False"

    judgement = Judgement()
    if got.shape == exact.shape:
        judgement.max_abs_err = float(_errors(got, exact).max()) if got.numel() else 0
    if why := why_rejected(got):
        judgement.failure = f"{name} fails the Kernel's `compare`: {why}"
    else:
        judgement.inconclusive = _why_inconclusive(name, exact, got.dtype, lambda x: not why_rejected(x))
    return judgement


def judge_indices(name: str, got: Tensor, exact: Tensor, select: Function, arguments: Arguments) -> Judgement:
    """Accepts indices that differ from the reference's only where they select equal values."""
    expected = arguments.call(select, exact)
    try:
        selected = arguments.call(select, got)
    except (IndexError, RuntimeError) as error:
        return Judgement(f"{name} cannot be used as indices: {describe(error)}")
    if wrong := int((_errors(selected, expected) > 0).sum()):
        return Judgement(f"{name} selects a different value in {wrong:,} of {expected.numel():,} elements")
    for dim in range(got.ndim) if got.ndim == arguments.tensors[0].ndim else ():
        selects_along = got.shape[dim] < arguments.tensors[0].shape[dim]  # as `topk` does
        if selects_along and _has_duplicates(got, dim) and not _has_duplicates(exact, dim):
            return Judgement(f"{name} selects one element twice")
    return Judgement(max_abs_err=0.0)


def _has_duplicates(indices: Tensor, dim: int) -> bool:
    return bool((indices.sort(dim).values.diff(dim=dim) == 0).any())


def _double(tensor: Tensor) -> Tensor:
    """Unlike `to_float64`, this converts integers too, whose difference could wrap around."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _errors(got: Tensor, exact: Tensor) -> Tensor:
    """Returns each element's absolute error. NaN and inf must match those of the rounded exact value."""
    matches = (got == exact.to(got.dtype)) & ~got.isfinite() | (got.isnan() & exact.isnan())
    return (_double(got) - _double(exact)).abs().nan_to_num(torch.inf, torch.inf).masked_fill(matches, 0)


def _why_inconclusive(name: str, exact: Tensor, dtype: torch.dtype, accepts: Callable[[Tensor], bool]) -> str:
    def accepts_scaled(factor: float) -> bool:
        wrong = (exact * factor if factor else torch.zeros_like(exact)).to(dtype)
        return not torch.equal(wrong, exact.to(dtype)) and accepts(wrong)

    return why_inconclusive(name, accepts_scaled, [0.0, 1 + SENSITIVITY] if is_inexact(exact) else [0.0])


def assert_rtol_equal(got: Tensor, exact: Tensor) -> str:
    """Returns the verdict of torch_npu's `assertRtolEqual`, with the reference rounded to `got`'s dtype."""
    golden = exact.to(got.dtype)
    if got.dtype == torch.bfloat16:
        return "pass" if torch.allclose(golden, got, rtol=1e-3, atol=1e-3) else "fail"
    if not torch.equal(golden.isnan(), got.isnan()):
        return "fail"
    limit, floor = (1e-3, 6e-8) if got.dtype == torch.float16 else (1e-4, 1e-9)
    if not got.is_floating_point():
        got, golden = got.double(), golden.double()
    absolute = (got - golden).abs().masked_fill(golden.isnan(), 0)
    relative = absolute / (torch.maximum(got.abs(), golden.abs()) + floor)
    outliers = min(int((~(errors <= limit)).sum()) for errors in (absolute, relative))
    return "fail" if outliers > limit * got.numel() else "pass"


def msprobe(got: Tensor, exact: Tensor) -> str:
    """Returns the verdict of msprobe's general rule: a cosine, then absolute, then relative errors."""
    if not got.is_floating_point() or not got.numel():
        return "pass" if torch.equal(got, exact.to(got.dtype)) else "fail"
    half = got.element_size() == 2
    wider = torch.float32 if half else torch.float64
    floor = 2**-8 if got.dtype == torch.bfloat16 else torch.finfo(wider).eps
    flat, exact = got.double().flatten(), exact.flatten()
    if len(flat) > 1 and _fails_cosine(flat, exact):
        return "fail"
    absolute = (flat - exact).abs()
    if absolute.max() < 1e-3:
        return "pass"
    relative = absolute / (exact.abs() + floor)
    limits = {"fail": 1e-2, "warning": 1e-3} if half else {"fail": 1e-3, "warning": 1e-4}
    for verdict, limit in limits.items():
        if (relative < limit).double().mean() <= 1 - limit:
            return verdict
    return "pass"


def _fails_cosine(flat: Tensor, exact: Tensor) -> bool:
    """Returns whether only one of two vectors is zero, or their cosine is too low for msprobe."""
    sizes = [side.abs().max() for side in (flat, exact)]
    zeros = [size for size in sizes if size <= 2**-52]
    if zeros:
        return len(zeros) == 1
    return bool(torch.cosine_similarity(flat / sizes[0], exact / sizes[1], 0) <= 0.99)


RULES: dict[str, Callable[[Tensor, Tensor], str]] = {"assertRtolEqual": assert_rtol_equal, "msprobe": msprobe}


def verdict(rule: str, pairs: list[tuple[Tensor | None, Tensor]]) -> str:
    """Returns the worst verdict of one of `RULES` over an operator's results, each paired with its exact value."""
    verdicts = [
        RULES[rule](got, exact) if got is not None and got.shape == exact.shape else "fail"
        for got, exact in pairs
    ]
    return max(verdicts, key=["pass", "warning", "fail"].index)
