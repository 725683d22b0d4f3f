"""A large case reuses its memory, and is checked like any other. The thresholds are lowered here."""

import weakref

import pytest
import torch

import nbpkg
from nbpkg.kernels import inputs, pages
from nbpkg.kernels.checking import execution

DOUBLE = nbpkg.Kernel("double", inputs=lambda: torch.randn(5, 64), reference=lambda x: 2 * x, axes={})


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(inputs, "_PERIOD", 31)
    monkeypatch.setattr(execution, "_LARGE_GRADIENT", 0)


def row_of(backward, grad_layout="contiguous"):
    outputs = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            outputs.append(weakref.ref((output := 2 * x).untyped_storage()))
            return output

        @staticmethod
        def backward(ctx, gradient):
            assert [each() for each in outputs] == [None, None]
            return backward(gradient)

    grid = {"direction": "backward", "grad_layout": grad_layout}
    return nbpkg.sweep(DOUBLE, implementation=Double.apply, grid=grid).table.iloc[0]


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "expanded"])
def test_the_outputs_are_freed_before_backward_which_is_still_judged(layout):
    assert row_of(lambda gradient: 2 * gradient, layout).status == "pass"
    assert row_of(lambda gradient: 2.1 * gradient, layout).status == "fail"


@pytest.mark.parametrize(
    ("layout", "at", "message"),
    [
        ("contiguous", 319, "the incoming gradient was changed"),
        ("padded", 64, "memory outside the incoming gradient was written to"),
    ],
)
def test_one_stray_write_is_found(layout, at, message):
    def backward(gradient):
        result = 2 * gradient
        gradient.as_strided([1], [1], at).fill_(7)
        return result

    assert message in row_of(backward, layout).message


def test_memory_is_reused_only_once_its_tensor_is_freed():
    def allocate():
        return pages.empty_on_huge_pages([2**20], torch.float32)

    with pages.reusing_pages():
        view = allocate().fill_(1)[5:]
        allocate().fill_(2)
        assert (view == 1).all() and (allocate() == 2).all()
        with execution.fill_uninitialized_memory():
            assert allocate().isnan().all()
    assert (view == 1).all()
