import os

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NBPKG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Tests state facts about the CPU, whatever else the machine has."""
    monkeypatch.setenv("NBPKG_DEVICE", "cpu")
    yield
    from matplotlib import pyplot

    pyplot.close("all")
