"""For an argument that a kernel overwrites, the change is what is judged."""

from functools import partial

import pytest
import torch
from torch.optim.adamw import adamw

import nbpkg


def by_torch(weight, gradient, mean, square, lr, weight_decay=0.01, **how):
    settings = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
    tensors = [weight], [gradient], [mean], [square], [], [torch.tensor(9.0)]
    adamw(*tensors, lr=lr, weight_decay=weight_decay, **settings, **how)


def reference(weight, gradient, mean, square, lr):
    mean.mul_(0.9).add_(gradient, alpha=0.1)
    square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.mul_(1 - lr * 0.01)
    weight.sub_(lr * (mean / (1 - 0.9**10)) / ((square / (1 - 0.999**10)).sqrt() + 1e-8))


def all_in_float32(weight, gradient, mean, square, lr):
    beta1, beta2, gradient = torch.tensor(0.9), torch.tensor(0.999), gradient.float()
    first = beta1 * mean.float() + (1 - beta1) * gradient
    second = beta2 * square.float() + (1 - beta2) * gradient**2
    update = first / (1 - beta1**10) / ((second / (1 - beta2**10)).sqrt() + 1e-8)
    weight.copy_(weight.float() - lr * (update + 0.01 * weight.float()))
    mean.copy_(first)
    square.copy_(second)


def never_moves(weight, *others):
    by_torch(weight.clone(), *others)


def statuses(implementation, dtype, lr, scale=(1.0, 0.02), **fields):
    def inputs(lr, scale):
        return scale * torch.randn(1024), torch.randn(1024), torch.randn(1024) / 4, torch.rand(1024) / 10, lr

    kernel = nbpkg.Kernel(
        "adamw",
        inputs=inputs,
        reference=reference,
        axes={"lr": lr, "scale": scale},
        overwrites=[0, 2, 3],
        directions=["forward"],
        **fields,
    )
    grid = {"dtype": dtype, "lr": lr, "scale": scale}
    return set(nbpkg.sweep(kernel, implementation=implementation, grid=grid).table.status)


@pytest.mark.parametrize("correct", [by_torch, partial(by_torch, fused=True), all_in_float32])
def test_a_correct_update_passes_where_it_is_visible(correct):
    assert statuses(correct, "float32", [1e-5, 1e-3]) == {"pass"}
    assert statuses(correct, "bfloat16", [1e-3]) == {"pass"}


def test_weights_that_never_move_fail():
    assert statuses(never_moves, ["float32", "bfloat16"], [1e-3]) == {"fail"}


def test_a_missing_weight_decay_fails_at_a_small_learning_rate():
    assert statuses(partial(by_torch, weight_decay=0), "float32", [1e-5]) == {"fail"}


@pytest.mark.parametrize("implementation", [by_torch, never_moves])
def test_an_update_that_the_dtype_or_the_tolerance_hides_is_inconclusive(implementation):
    assert statuses(implementation, "bfloat16", [1e-8], [1.0]) == {"inconclusive"}
    assert statuses(implementation, "float32", [1e-6], [1.0], tolerance=(1e-3, 1e-4)) == {"inconclusive"}


def test_an_argument_that_is_rightly_unchanged_passes():
    kernel = nbpkg.Kernel(
        "clip", inputs=lambda: torch.rand(64), reference=torch.relu_, axes={}, overwrites=[0]
    )
    assert nbpkg.sweep(kernel, implementation=lambda x: x, grid={}).ok
