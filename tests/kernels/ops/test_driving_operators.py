"""scatter_max and three_interpolate, against loops that follow mx_driving's source."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nbpkg
from nbpkg.kernels.ops import common, scatter_max


def looped_maxima(updates, indices, out):
    largest = np.full((indices.max() + 1, *updates.shape[1:]), -np.inf) if out is None else out.copy()
    np.maximum.at(largest, indices, updates)
    largest[largest == -np.inf] = 0
    rows = np.full(largest.shape, len(updates))
    for row, *rest in np.ndindex(updates.shape):
        if updates[(row, *rest)] == largest[(indices[row], *rest)]:
            rows[(indices[row], *rest)] = row
    return largest, rows


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("row", [(), (5,), (2, 3), (2, 1, 3, 2)])
@pytest.mark.parametrize("ones", [(), (1,), (1, 1)])
def test_scatter_max_with_ties_and_empty_groups(row, ones, with_out):
    rng = np.random.default_rng(len(row) + 10 * len(ones))
    choices = [-np.inf, -2.0, -1.0, 0.0, 1.0, 2.0]
    values, indices = rng.choice(choices, (12, *row)), rng.choice([0, 1, 3, 6], 12)
    start = rng.choice(choices, (9, *row)) if with_out else None
    largest, rows = looped_maxima(values, indices, start)

    updates, out = torch.tensor(values, requires_grad=True), torch.tensor(start) if with_out else None
    got, got_rows = nbpkg.scatter_max(updates, torch.tensor(indices).int().view(12, *ones), out)
    assert got.tolist() == largest.tolist() and got_rows.tolist() == rows.tolist()
    assert got_rows.dtype == torch.int32 and (out is None or out.tolist() == largest.tolist())

    incoming, gradient = rng.random(largest.shape), np.zeros((13, *row))
    np.put_along_axis(gradient, rows, incoming, 0)
    got.backward(torch.tensor(incoming))
    assert updates.grad.tolist() == gradient[:12].tolist()


def test_scatter_max_returns_its_out_and_keeps_a_nan():
    out = torch.tensor([9.0, 0.0, 4.0])
    got, rows = nbpkg.scatter_max(torch.tensor([1.0, torch.nan, 2.0]), torch.tensor([0, 1, 1]), out=out)
    assert got is out and str(out.tolist()) == "[9.0, nan, 4.0]" and rows.tolist() == [3, 1, 3]


def test_mx_driving_is_given_two_dimensions(monkeypatch):
    def theirs(updates, indices, out):
        assert (updates.shape, indices.shape, out.shape) == ((3, 8), (3,), (2, 8))
        return out.fill_(7), torch.zeros(2, 8)

    monkeypatch.setattr(scatter_max, "vendor_module", lambda *_: SimpleNamespace(scatter_max=theirs))
    out, indices = torch.zeros(2, 2, 4), torch.zeros(3, 1, 1).int()
    got, rows = nbpkg.scatter_max(torch.ones(3, 2, 4), indices, out, backend="mx_driving")
    assert got.shape == rows.shape == (2, 2, 4) and (out == 7).all()


def test_only_the_default_backend_falls_back(monkeypatch):
    monkeypatch.setattr(common, "default_backend", lambda *_: "mx_driving")
    arguments = torch.tensor([1.0, 2.0]), torch.tensor([0, 0])
    assert nbpkg.scatter_max(*arguments)[0].tolist() == [2]
    with pytest.raises(nbpkg.Unsupported, match="NPU"):
        nbpkg.scatter_max(*arguments, backend="mx_driving")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_three_interpolate_and_its_backward_alone(dtype):
    rng = np.random.default_rng(0)  # small integers, which both types sum exactly
    values, weights, incoming = (rng.integers(-4, 5, shape) for shape in [(2, 3, 4), (2, 5, 3), (2, 3, 5)])
    places = rng.integers(0, 4, (2, 5, 3))
    expected, gradient = np.zeros((2, 3, 5)), np.zeros((2, 3, 4))
    for b, n, k in np.ndindex(places.shape):
        expected[b, :, n] += weights[b, n, k] * values[b, :, places[b, n, k]]
        gradient[b, :, places[b, n, k]] += weights[b, n, k] * incoming[b, :, n]

    indices, grad_out = torch.tensor(places).int(), torch.tensor(incoming, dtype=dtype)
    for function in (nbpkg.three_interpolate, nbpkg.ThreeInterpolateFunction.apply):
        features, weight = (torch.tensor(each, dtype=dtype, requires_grad=True) for each in (values, weights))
        got = function(features, indices, weight)
        got.backward(grad_out)
        assert got.dtype == dtype and got.tolist() == expected.tolist()
        assert features.grad.tolist() == gradient.tolist() and weight.grad is None
    ctx = SimpleNamespace(three_interpolate_for_backward=(indices, weight, 4))
    alone, *others = nbpkg.ThreeInterpolateFunction.backward(ctx, grad_out)
    assert alone.dtype == dtype and alone.tolist() == gradient.tolist() and others == [None, None]


ROWS, GROUPS, CUBE = torch.ones(2, 3), torch.tensor([0, 4]), torch.ones(1, 2, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("scatter_max", (ROWS, ROWS.long()), r"shape \(2,\) or"),
        ("scatter_max", (ROWS, GROUPS[0]), r"shape \(2,\) or"),
        ("scatter_max", (ROWS, -GROUPS - 1), "outside the range"),
        ("scatter_max", (ROWS, GROUPS, torch.ones(4, 3)), r"is 4, outside the range \[0, 4\)"),
        ("scatter_max", (ROWS, GROUPS, torch.ones(5, 2)), "first size alone"),
        ("scatter_max", (ROWS, GROUPS, torch.ones(5, 3).half()), "one floating-point dtype"),
        ("scatter_max", (ROWS[:0], GROUPS[:0]), "at least one row"),
        ("scatter_max", (ROWS, [0, 1]), "dense tensor"),
        ("three_interpolate", (CUBE, CUBE, CUBE), "int32 or int64"),
        ("three_interpolate", (CUBE, CUBE.int(), CUBE[:, :1]), r"\(B, N, 3\)"),
        ("three_interpolate", (CUBE, CUBE.int() * 3, CUBE), "outside the range"),
    ],
)
def test_bad_input(name, arguments, words):
    with pytest.raises(nbpkg.Error, match=words):
        getattr(nbpkg, name)(*arguments)
