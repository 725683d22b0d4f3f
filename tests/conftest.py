import gc
import os
import re
import shutil

import matplotlib
import pytest
from hypothesis import settings

import nbpkg

matplotlib.use("agg")
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for the run, so that what one worker has compiled or traced serves the others."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    os.environ["NBPKG_CACHE"] = str(folder / "cache")


@pytest.fixture(scope="module", autouse=True)
def libraries_frozen():
    """Spares Python's collector the millions of objects that earlier imports have left."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(autouse=True)
def every_verdict_reads_at_a_glance(monkeypatch):
    """Holds each verdict that any test meets to the rules of its wording."""
    made, finish = [], nbpkg.Verdict.__post_init__
    monkeypatch.setattr(nbpkg.Verdict, "__post_init__", lambda self: (finish(self), made.append(self)))
    yield
    for verdict in made:
        assert len(verdict.headline.split()) <= 25 and verdict.headline.endswith("."), verdict
        assert not re.search(r"\w\. +\w", verdict.headline), verdict
        assert all(each.advice or each.level == "note" for each in verdict.findings), verdict
