import os
import shutil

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


@pytest.fixture
def card(pytestconfig):
    return pytestconfig.device


@pytest.fixture
def page():
    """A tab in headless Chromium."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1200, "height": 1400})
        browser.close()
