"""Every broken kernel fails the acceptance grid, and every correct one passes."""

import pytest
import torch
from torch.nn import functional

import nbpkg
from nbpkg.kernels.cases import cases_of
from nbpkg.kernels.checking.checker import make_checker
from nbpkg.kernels.kernel import BUILT_IN
from tests.kernels.ops.suspects import OPERATORS
from tests.kernels.suspects import BROKEN, CORRECT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_is_caught(fault):
    checker = make_checker("group_points", BROKEN[fault], "cpu")  # not a sweep, in order to stop early
    statuses = set()
    for case in cases_of(checker.kernel, None):
        statuses.add(checker.check(case).status)
        if statuses >= {"pass", "fail"}:  # it passes some cases, and fails by its values, not by raising
            return
    pytest.fail(f"only {statuses}")


@pytest.mark.parametrize("order", CORRECT)
def test_another_order_of_summation_passes(order):
    result = nbpkg.sweep("group_points", implementation=CORRECT[order])
    assert set(result.table.status) == {"pass"}, result
    assert result.table.deterministic.all() == (order != "shuffled")


@pytest.mark.parametrize(
    ("kernel", "backend"), [("group_points", "cpu"), *((k, "torch") for k in BUILT_IN if k not in OPERATORS)]
)
def test_the_built_in_kernels_pass(kernel, backend):
    result = nbpkg.sweep(kernel, implementation=backend)
    assert set(result.table.status) == {"pass"}, result
    assert set(result.table.direction) == {"forward", "backward"}


def rms_norm(x, weight, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def in_float32(function):
    def call(*tensors):
        dtype = tensors[0].dtype
        return function(*(each.to(torch.promote_types(dtype, torch.float32)) for each in tensors)).to(dtype)

    return call


# A reference, a correct implementation, and a slightly wrong one.
OWN = {
    "rms_norm": (
        rms_norm,
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
        lambda x, w: rms_norm(x, w, 1e-3),
    ),
    "layer_norm": (*[lambda x, w: functional.layer_norm(x, w.shape, w)] * 2, rms_norm),
    "softmax": (*[lambda x, w: (x * w).softmax(-1)] * 2, lambda x, w: (x * w * 1.001).softmax(-1)),
    "gelu": (
        *[lambda x, w: functional.gelu(x) * w] * 2,
        lambda x, w: functional.gelu(x, approximate="tanh") * w,
    ),
    "swiglu": (*[lambda x, w: functional.silu(x) * w] * 2, lambda x, w: functional.hardswish(x) * w),
    "matmul": (lambda x, w: x @ w, lambda x, w: (x * w).sum(-1), lambda x, w: x.bfloat16().to(x) @ w),
}


@pytest.mark.parametrize("name", OWN)
def test_bounds_are_derived_for_a_users_operator(name):
    reference, right, wrong = OWN[name]
    kernel = nbpkg.Kernel(
        name,
        inputs=lambda rows, width: (torch.randn(rows, width), torch.randn(width)),
        reference=reference,
        axes={"rows": [4], "width": [64]},
    )
    grid = {
        "rows": [1, 33],
        "width": [1, 7, 300],
        "dtype": ["fp32", "fp16", "bf16", "fp64"],
        "direction": ["forward", "backward"],
    }
    nbpkg.sweep(kernel, implementation=in_float32(right), grid=grid).assert_ok()
    failures = nbpkg.sweep(kernel, implementation=in_float32(wrong), grid=grid | {"dtype": "fp32"}).failures
    assert set(failures.status) == {"fail"} and set(failures.direction) == {"forward", "backward"}
