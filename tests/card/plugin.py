"""The pytest plugin of `make test-card`. It logs each test as it starts and ends, and leaves out those that ran."""

import json
import os
from pathlib import Path

import pytest

from tests.card.__main__ import read_log

LOG = Path(os.environ["CARD_LOG"])


def log(test, outcome, **more):
    with LOG.open("a") as file:
        print(json.dumps({"test": test, "outcome": outcome, **more}), file=file)


@pytest.fixture
def card():
    import nbpkg

    return nbpkg.choose_device()


def pytest_collectreport(report):
    if not report.passed:
        log(report.nodeid, report.outcome, message=report.longreprtext)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    done = {test for test, entry in read_log(LOG).items() if entry["outcome"] != "not run"}
    items[:] = [item for item in items if item.nodeid not in done]
    for item in items:
        log(item.nodeid, "not run")


def pytest_runtest_logstart(nodeid):
    log(nodeid, "running")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        message = report.longrepr[2] if report.skipped else report.longreprtext[-6000:]
        figures = dict(report.user_properties)
        log(
            report.nodeid, report.outcome, seconds=round(report.duration, 2), message=message, figures=figures
        )
