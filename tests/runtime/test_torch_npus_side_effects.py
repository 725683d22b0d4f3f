"""What torch_npu does to the process that it runs in."""

import multiprocessing
import sys
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum
from unittest import mock

import pytest
import torch
from torch import nn

import nbpkg
from nbpkg.cli import doctor
from nbpkg.runtime.devices import npu_profiler

Activity = Enum("Activity", "CPU NPU")


@contextmanager
def transferred_to_npu():
    """Patches the profiler as `transfer_to_npu._patch_profiler` does. torch_npu's has no `events`."""
    with (
        mock.patch.object(torch.profiler, "profile", lambda **_: nullcontext()),
        mock.patch.multiple(torch.profiler.ProfilerActivity, CPU=Activity.CPU, CUDA=Activity.NPU),
    ):
        yield
        assert torch.profiler.ProfilerActivity.CPU is Activity.CPU


def profiled():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2)))
    return nbpkg.profile(model, {"input": torch.randn(4, 8)}, device="cpu", repeats=3)


def test_operators_on_the_cpu_after_transfer_to_npu():
    with transferred_to_npu():
        result = profiled()
        assert "aten::addmm" in set(result.operators(result.table.block.iloc[-2]).table.operator)


@pytest.mark.parametrize("method", [None, "spawn"])
@pytest.mark.parametrize("raises", [False, True])
def test_tracing_leaves_the_start_method_as_it_was(method, raises, monkeypatch, tmp_path, request):
    @contextmanager
    def profile(**_):
        try:
            yield
        finally:
            multiprocessing.set_start_method("fork", force=True)  # as `_npu_profiler.py` does

    monkeypatch.setitem(sys.modules, "torch_npu.profiler", mock.Mock(profile=profile))
    before = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(before, force=True))
    multiprocessing.set_start_method(method, force=True)
    with suppress(ZeroDivisionError), npu_profiler(str(tmp_path)):
        assert 1 / (not raises)
    assert multiprocessing.get_start_method(allow_none=True) == method


@pytest.mark.parametrize("saturates", [False, True])
def test_the_doctor_names_a_card_that_saturates(saturates, monkeypatch):
    card = f"""
import torch
from unittest import mock
from nbpkg.runtime import devices
torch.npu = mock.Mock(**{{"utils.is_support_inf_nan": lambda: {not saturates}, "device_count": lambda: 1}})
torch.get_device_module = lambda kind: getattr(torch, kind)
devices.choose_device = lambda kind: devices.CPU
"""
    monkeypatch.setattr(doctor, "_DEVICES", card + doctor._DEVICES)
    found = list(doctor._check_devices({"torch": "2.7.1"}, "", {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}))
    assert dict(found)["npu"].startswith("1 × ")
    assert any(topic == "problem" and "saturates" in text for topic, text in found) == saturates
