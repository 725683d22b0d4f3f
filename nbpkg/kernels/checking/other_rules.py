"""The verdicts of the two rules in common use on Ascend, for comparison with ours."""

from collections.abc import Callable

import torch

Tensor = torch.Tensor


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
    mine, exact = got.double().flatten(), exact.flatten()
    if len(mine) > 1 and _point_apart(mine, exact):
        return "fail"
    absolute = (mine - exact).abs()
    if absolute.max() < 1e-3:
        return "pass"
    relative = absolute / (exact.abs() + floor)
    limits = {"fail": 1e-2, "warning": 1e-3} if half else {"fail": 1e-3, "warning": 1e-4}
    for verdict, limit in limits.items():
        if (relative < limit).double().mean() <= 1 - limit:
            return verdict
    return "pass"


def _point_apart(mine: Tensor, exact: Tensor) -> bool:
    """Returns whether only one of two vectors is zero, or their cosine is too low for msprobe."""
    sizes = [side.abs().max() for side in (mine, exact)]
    zeros = [size for size in sizes if size <= 2**-52]
    if zeros:
        return len(zeros) == 1
    return bool(torch.cosine_similarity(mine / sizes[0], exact / sizes[1], 0) <= 0.99)


RULES: dict[str, Callable[[Tensor, Tensor], str]] = {"assertRtolEqual": assert_rtol_equal, "msprobe": msprobe}


def verdict(rule: str, pairs: list[tuple[Tensor | None, Tensor]]) -> str:
    """Returns a rule's worst verdict over an operator's results, each paired with its exact value."""
    found = [
        RULES[rule](got, exact) if got is not None and got.shape == exact.shape else "fail"
        for got, exact in pairs
    ]
    return max(found, key=["pass", "warning", "fail"].index)
