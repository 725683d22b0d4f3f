"""Each explorer in a real JupyterLab. With SCREENSHOTS=FOLDER, pictures of both themes are left there."""

import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest

from nbpkg.runtime.processes import end_process
from tests.results.test_store import SAMPLES

KINDS = ["profile", "sweep", "audit", "plan", "precision", "operators"]


@pytest.fixture
def lab(page, tmp_path):
    pytest.importorskip("jupyterlab")
    cells = [
        f"import nbpkg\nresult = nbpkg.load({str(SAMPLES / 'v1' / f'{kind}.json')!r})\n"
        "display(result)\nresult.explore()"
        for kind in KINDS
    ]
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
        page.set_viewport_size({"width": 1300, "height": 6000})  # cells out of sight are not drawn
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
    profile, sweep, audit, plan, precision, operators = (
        lab.locator(".widget-vbox").nth(n) for n in range(len(KINDS))
    )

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
    shows_after(sweep, "Pass `implementation=`", sweep.get_by_text("Replay").click)
    shows_after(audit, "1.56e-05", lambda: enter(audit.get_by_label("Layer decay"), "0.5"))
    shows_after(precision, "embed_tokens", lambda: precision.get_by_label("Module").fill("embed"))
    shows_after(operators, "aten::as_strided", lambda: operators.get_by_label("Operator").fill("::as_s"))
    for theme in ("Light", "Dark") if (folder := os.environ.get("SCREENSHOTS")) else ():
        lab.evaluate(
            f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}}).then(() => null)"
        )
        lab.wait_for_timeout(3000)
        lab.locator(".jp-Notebook").screenshot(path=f"{folder}/{theme}.png")
    shows_after(plan, "row=3", lambda: plan.get_by_label("Row").fill("3"))
    shows_after(plan, "Nothing fits", lambda: plan.get_by_label("Memory (GiB)").fill("0"))
    shows_after(plan, "Memory (GiB): '1,024'", lambda: plan.get_by_label("Memory (GiB)").fill("1,024"))

    stills = lab.locator(".nbpkg-still:visible")
    expect(stills).to_have_count(0)
    lab.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    lab.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.reload()
    expect(stills).to_have_count(len(KINDS))
    expect(stills.nth(KINDS.index("plan"))).to_contain_text("Memory (GiB): ")
    expect(lab.get_by_text("model not found").first).to_be_attached()
    expect(lab.get_by_text("model not found").locator("visible=true")).to_have_count(0)
