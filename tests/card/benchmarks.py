"""Short benchmarks for a card. Each records its figures for the report, and none fails on a time."""

import json
import time

import pytest
import torch
from torch.nn import functional

import nbpkg


def records(table):
    return json.loads(table.to_json(orient="records"))


def test_a_profile_beside_a_plain_step(card, record_property):
    pytest.importorskip("transformers")
    model, inputs = nbpkg.example("llama", seq_length=256)
    model, inputs = model.to(card, torch.bfloat16), {name: each.to(card) for name, each in inputs.items()}
    backend, seconds = torch.get_device_module(card.type), []
    for _ in range(5):
        model.zero_grad()
        backend.synchronize()
        backend.reset_peak_memory_stats(card)
        start, held = time.perf_counter(), backend.memory_allocated(card)
        model(**inputs).loss.backward()
        backend.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = backend.max_memory_allocated(card) - held
    model.zero_grad()
    totals = nbpkg.profile(model, inputs, device=card, repeats=5, progress=False).totals.iloc[0]
    record_property("blocks / step", totals.explained)
    record_property("step / plain step", totals.step_ms / 1e3 / sorted(seconds)[2])
    record_property("peak / allocator's peak", totals.peak_bytes / peak)
    assert totals.status == "ok"


@pytest.mark.parametrize(
    ("kernel", "grid"),
    [
        ("group_points", {"B": 4, "C": 64, "N": 1024, "npoints": 256, "nsample": 32}),
        ("rms_norm", {"tokens": 128, "hidden": 4096, "dtype": "bfloat16"}),
        ("attention", {"tokens": 256, "head_dim": 128, "dtype": "bfloat16"}),
    ],
)
def test_backends_side_by_side(card, record_property, kernel, grid):
    grid = grid | {"direction": ["forward", "backward"]}
    table = nbpkg.time_kernel(kernel, grid=grid, device=card, repeats=10, progress=False).table
    record_property("timings", records(table.drop(columns=[*grid.keys() - {"direction"}])))
    assert "fail" not in set(table.status) and "pass" in set(table.status)


def test_how_far_the_device_is_from_float64(card, record_property):
    """What the sources leave open, or say and nobody has seen: HF32's precision, GELU's formula and denormals."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator) for shape in [(2, 64, 16, 16), (64, 64, 3, 3)])
    functions = {
        "convolution": functional.conv2d,
        "matmul": lambda x, _: x.view(128, 256) @ x.view(256, 128),
        "gelu": lambda x, _: functional.gelu(x),
        "denormals": lambda x, _: x * 1e-20 * 1e-20,
    }
    for name, function in functions.items():
        exact = function(x.double(), weight.double())
        got = function(x.to(card), weight.to(card)).cpu()
        record_property(f"{name}: relative error", float((got - exact).norm() / exact.norm()))
        assert got.isfinite().all()
