"""Judging a result by what its Kernel states: a tolerance, a comparison, or what counts as a tie."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nbpkg.errors import describe
from nbpkg.kernels.checking.arguments import Arguments, is_inexact
from nbpkg.kernels.checking.rule import A_FEW_PERCENT, Judgement
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.runtime.dtypes import dtype_name


def tolerance_for(kernel: Kernel, dtype: torch.dtype) -> tuple[float, float] | None:
    """Returns the stated (rtol, atol) for a result of this dtype, if there is one."""
    if isinstance(kernel.tolerance, Mapping):
        return {dtype_name(name): pair for name, pair in kernel.tolerance.items()}.get(dtype_name(dtype))
    return kernel.tolerance if dtype.is_floating_point or dtype.is_complex else None


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distances(got: Tensor, exact: Tensor) -> Tensor:
    """Returns each element's error. NaN and inf must be matched by the same, once the exact value is rounded."""
    alike = (got == exact.to(got.dtype)) & ~got.isfinite() | (got.isnan() & exact.isnan())
    return (_wide(got) - _wide(exact)).abs().nan_to_num(torch.inf, torch.inf).masked_fill(alike, 0)


def within_tolerance(name: str, got: Tensor, exact: Tensor, rtol: float, atol: float) -> Judgement:
    allowed = atol + rtol * _wide(exact).abs().nan_to_num(0, 0)
    distances = _distances(got, exact)
    if not got.numel():
        return Judgement()
    worst = (distances / allowed).nan_to_num(0, torch.inf).argmax()
    found = Judgement(
        max_abs_err=float(distances.max()),
        error=float(distances.flatten()[worst]),
        allowed=float(allowed.flatten()[worst]),
    )
    if wrong := int((distances > allowed).sum()):
        found.problem = f"{name} is beyond the stated tolerance in {wrong:,} of {got.numel():,} elements"
    else:
        found.doubt = _doubt(
            name, exact, got.dtype, lambda other: bool((_distances(other, exact) <= allowed).all())
        )
    return found


def by_comparison(name: str, got: Tensor, exact: Tensor, compare: Function) -> Judgement:
    def objection(candidate: Tensor) -> str:
        try:
            verdict = compare(candidate, exact.to(got.dtype))
        except AssertionError as error:
            return describe(error).splitlines()[0]
        return "" if verdict is None or verdict else "it returns False"

    found = Judgement(max_abs_err=float(_distances(got, exact).max()) if got.numel() else 0)
    if why := objection(got):
        found.problem = f"{name} fails the stated comparison: {why}"
    else:
        found.doubt = _doubt(name, exact, got.dtype, lambda other: not objection(other))
    return found


def _doubt(name: str, exact: Tensor, dtype: torch.dtype, accepts: Callable[[Tensor], bool]) -> str:
    """Returns why a check could not have failed, or nothing if it could."""
    wrong = {"zeros": torch.zeros_like(exact)}
    if is_inexact(exact):
        wrong[f"a result {A_FEW_PERCENT:.0%} off"] = exact * (1 + A_FEW_PERCENT)
    for what, values in wrong.items():
        if not torch.equal(values.to(dtype), exact.to(dtype)) and accepts(values.to(dtype)):
            return f"{what} would also have been accepted for {name}"
    return ""


def as_a_tie(name: str, got: Tensor, exact: Tensor, chosen: Function, arguments: Arguments) -> Judgement:
    """Accepts other indices than the reference's where they choose the same values."""
    expected = arguments.give_to(chosen, exact)
    try:
        found = arguments.give_to(chosen, got)
    except (IndexError, RuntimeError) as error:
        return Judgement(f"{name} cannot be used as indices: {describe(error)}", max_abs_err=None)
    if wrong := int((_distances(found, expected) > 0).sum()):
        problem = f"{name} chooses another value, and no tie, in {wrong:,} of {expected.numel():,} elements"
        return Judgement(problem, max_abs_err=None)
    for dim in range(got.ndim) if got.ndim == arguments.tensors[0].ndim else ():
        is_chosen_along = got.shape[dim] < arguments.tensors[0].shape[dim]  # as by `topk`
        if is_chosen_along and _repeats(got, dim) and not _repeats(exact, dim):
            return Judgement(f"{name} chooses one element twice", max_abs_err=None)
    return Judgement()


def _repeats(indices: Tensor, dim: int) -> bool:
    return bool((indices.sort(dim).values.diff(dim=dim) == 0).any())
