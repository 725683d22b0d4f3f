"""Each explorer in a real JupyterLab. With SCREENSHOTS=FOLDER, pictures of both themes are left there."""

import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
import torch

import nbpkg
from nbpkg.runtime.processes import end_process
from tests.model_check.sweep.test_npu_support import wheel
from tests.results.test_explorer import wide_sweep
from tests.results.test_store import SAMPLES

KINDS = ["profile", "sweep", "audit", "plan", "precision", "operators"]
NEWER = ["timing", "run", "comparison"]
REASON = "it differs in float64 too, so the two sides compute different things, and either may be wrong"
CUT_OFF = """tables => tables
    .filter(e => e.getBoundingClientRect().right > e.closest('.jp-OutputArea').getBoundingClientRect().right + 1)
    .map(e => e.innerText.slice(0, 90))"""


def wide_results(folder):
    """Saves a sweep over 64 values, and a precision check and a model's sweep with long names."""
    precision = nbpkg.load(SAMPLES / "v4" / "precision.json")
    table = precision.table
    table["module"] = "vision_model.encoder.layers.11.self_attention." + table.module
    table["tensor"], table["reason"] = "input of " + table.module, REASON
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.LayerNorm(6), torch.nn.Tanh())
    calls = nbpkg.sweep_model(model, torch.randn(2, 4, 8), torch_npu=wheel(folder), progress=False)
    calls.table["module"] = "vision_model.encoder.layers." + calls.table.module
    calls.table["npu"] = ["cpu fallback"] + ["decomposed"] * (len(calls.table) - 1)
    return [each.save(folder / f"{n}.json") for n, each in enumerate([wide_sweep(), precision, calls])]


@pytest.fixture
def lab(page, tmp_path):
    pytest.importorskip("jupyterlab")
    paths = [SAMPLES / ("v4" if kind in NEWER else "v1") / f"{kind}.json" for kind in KINDS + NEWER]
    cells = [
        f"import nbpkg\nresult = nbpkg.load({str(path)!r})\ndisplay(result)\nresult.explore()"
        for path in paths + wide_results(tmp_path)
    ]
    cells.append("result.plot()")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel),
        tmp_path / "a.ipynb",
    )
    homes = {
        f"JUPYTER{name}_DIR": str(tmp_path / "home" / name)
        for name in ("_RUNTIME", "_CONFIG", "_DATA", "LAB_SETTINGS", "LAB_WORKSPACES")
    }
    options = ["--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    options += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    environment = os.environ | homes | {"JUPYTER_TOKEN": (token := secrets.token_hex())}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        while not any(file.stat().st_size for file in tmp_path.glob("home/_RUNTIME/jpserver-*.json")):
            assert server.poll() is None
            time.sleep(0.1)
        port = json.loads(next(tmp_path.glob("home/_RUNTIME/jpserver-*.json")).read_text())["port"]
        page.set_default_timeout(120_000)
        page.set_viewport_size({"width": 1366, "height": 12500})  # cells out of sight are not drawn
        for attempt in range(100):  # the file is written just before the server listens
            try:
                page.goto(f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token={token}")
                break
            except Exception:
                assert attempt < 99
                time.sleep(0.2)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => null)")
        yield page
    finally:
        end_process(server)


@pytest.mark.slow
def test_controls_change_the_output_and_a_static_view_outlives_the_kernel(lab):
    from playwright.sync_api import expect

    expect.set_options(timeout=40_000)
    explorers = [lab.locator(".widget-vbox").nth(n) for n in range(len(KINDS + NEWER) + 3)]
    profile, sweep, audit, plan, precision, operators, *_, wide, long, calls = explorers

    def shows_after(explorer, text, act):
        expect(explorer.locator("table").first).to_be_visible()
        expect(explorer).not_to_contain_text(text)
        act()
        expect(explorer).to_contain_text(text)

    def enter(field, value):
        field.fill(value)
        field.press("Enter")

    shows_after(
        profile, "self.self_attn", lambda: profile.get_by_label("Source of").select_option("model.layers")
    )
    shows_after(sweep, "╲ B", lambda: sweep.get_by_label("Across").select_option("B"))
    shows_after(sweep, "Pass implementation=", sweep.get_by_text("Replay").click)
    shows_after(audit, "1.56e-05", lambda: enter(audit.get_by_label("Layer decay"), "0.5"))
    shows_after(precision, "embed_tokens", lambda: precision.get_by_label("Module").fill("embed"))
    shows_after(operators, "aten::as_strided", lambda: operators.get_by_label("Operator").fill("::as_s"))

    plot = lab.locator(".jp-CodeCell").nth(len(explorers)).locator(".jp-OutputArea-output")
    expect(plot.locator("img")).to_be_visible()
    expect(plot).to_have_count(1)
    expect(wide.locator("td", has_text="2/2")).to_have_count(8)
    expect(long).to_contain_text(REASON)
    shows_after(calls, "╲ operator", lambda: calls.get_by_label("Across").select_option("operator"))
    calls.get_by_label("Down").select_option("dtype")
    expect(calls).to_contain_text("dtype ╲ operator")
    menu = wide.get_by_label("C", exact=True)
    menu.select_option("60")
    expect(wide.get_by_label("Case")).to_have_value("59")
    shows_after(wide, "of 17 rows", lambda: menu.select_option("any"))
    expect(menu).to_have_value("any")
    for theme in ("Light", "Dark") if (folder := os.environ.get("SCREENSHOTS")) else ():
        lab.evaluate(
            f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}}).then(() => null)"
        )
        lab.wait_for_timeout(3000)
        lab.locator(".jp-Notebook").screenshot(path=f"{folder}/{theme}.png")
    assert lab.locator(".nbpkg table:visible").evaluate_all(CUT_OFF) == []
    shows_after(calls, "of 1 row.", lambda: calls.get_by_label("npu").select_option("cpu fallback"))
    shows_after(plan, "row=3", lambda: plan.get_by_label("Row").fill("3"))
    shows_after(plan, "Nothing fits", lambda: plan.get_by_label("Memory (GiB)").fill("0"))
    shows_after(plan, "Memory (GiB): '1,024'", lambda: plan.get_by_label("Memory (GiB)").fill("1,024"))

    stills = lab.locator(".nbpkg-still:visible")
    expect(stills).to_have_count(0)
    lab.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    lab.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.reload()
    expect(stills).to_have_count(len(explorers))
    expect(stills.nth(KINDS.index("plan"))).to_contain_text("Memory (GiB): ")
    expect(lab.get_by_text("model not found").first).to_be_attached()
    expect(lab.get_by_text("model not found").locator("visible=true")).to_have_count(0)
