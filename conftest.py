"""What unit tests and notebook tests share: which device this run is on."""

import os

import pytest

import nbpkg  # before torch, which cannot be imported beside a torch_npu that has no CANN

pytest_plugins = ["tests.results.reports.blank_plots"]

if "PYTEST_XDIST_WORKER" in os.environ:  # or the workers' threads fight for the cores
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    try:
        config.device = nbpkg.choose_device()
    except nbpkg.Error as error:
        raise pytest.UsageError(str(error)) from None
    os.environ["NBPKG_DEVICE"] = str(config.device)
    if config.device.type != "cpu" and config.option.nbval:  # the stored outputs are a CPU's
        config.option.nbval, config.option.nbval_lax = False, True


def pytest_report_header(config):
    return f"device: {config.device}"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("card") and config.device.type == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs an NPU or a GPU, and this run is on the CPU"))
