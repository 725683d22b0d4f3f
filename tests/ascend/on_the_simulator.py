"""What only a device with a known clock can show. test_simulated.py runs these, in a process of their own."""

import pytest
import torch

import nbpkg
from tests.ascend import simulator
from tests.small_net import TOKENS, Net


def test_it_is_as_awkward_as_a_real_one():
    assert torch.ones(2, dtype=torch.float64).to("npu").dtype == torch.float32
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).npu() + torch.ones(2)
    assert torch.cuda.is_available()


def test_the_npu_is_preferred_to_the_cuda_that_it_claims(monkeypatch):
    monkeypatch.delenv("NBPKG_DEVICE")
    assert str(nbpkg.choose_device()) == "npu:0"
    with pytest.raises(nbpkg.Error, match="Ask for 'npu'"):
        nbpkg.choose_device("cuda")


def test_queued_work_lands_on_its_own_block_and_compiling_on_the_cold_call():
    model = Net((4, 16))
    for layer, ms in zip(model.layers, (50, 1), strict=True):
        layer.register_forward_hook(lambda *_, ms=ms: simulator.queue(ms))
    simulator.card.compiled.clear()
    result = nbpkg.profile(model, TOKENS, device="npu", repeats=3)
    assert result.table.forward_ms.tolist() == pytest.approx([0, 50, 1, 0, 0], abs=0.1)
    assert result.totals.step_ms[0] == pytest.approx(51, abs=0.2) and result.totals.cold_ms[0] > 600


def test_a_kernels_time_is_its_own():
    def slow(features, indices):
        return (nbpkg.group_points(features, indices), simulator.queue(7))[0]

    result = nbpkg.sweep("group_points", implementation=slow, grid={}, device="npu")
    assert result.table.time_ms[0] == pytest.approx(7, abs=0.1)


def test_running_out_of_memory_is_a_row(monkeypatch):
    monkeypatch.setattr(simulator.card, "capacity", simulator.card.held + 2**20)
    grid = {"size": [10, 10**5, 20]}
    result = nbpkg.profile(
        Net(), lambda size: {"tokens": torch.arange(size) % 10}, grid=grid, device="npu", repeats=1
    )
    assert result.totals.status.tolist() == ["ok", "out of memory", "ok"]


def test_references_stay_in_float64_on_the_cpu():
    before = simulator.card.demotions
    grid = {"dtype": ["float32", "float64"], "N": 2, "direction": "backward"}
    there, here = (
        nbpkg.sweep("group_points", implementation="torch", grid=grid, device=d).table for d in ("npu", "cpu")
    )
    assert (
        there.status.tolist() == ["pass", "unsupported"] and there.max_abs_err[0] == here.max_abs_err[0] > 0
    )
    assert nbpkg.precision(Net(), TOKENS, device="npu").table.error.max() > 0
    assert simulator.card.demotions == before


def test_what_the_vendor_excludes_is_unsupported_and_falls_back():
    grid = [{"C": [8, 1025]}, {"dtype": "bfloat16"}, {"index_dtype": "int64"}]
    vendor = nbpkg.sweep("group_points", grid=grid, device="npu")
    assert (
        vendor.meta["backend"] == "mx_driving"
        and vendor.table.status.tolist() == ["pass"] + ["unsupported"] * 3
    )
    assert set(
        nbpkg.sweep("group_points", implementation=nbpkg.group_points, grid=grid, device="npu").table.status
    ) == {"pass"}
