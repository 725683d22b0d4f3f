import os
import signal

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import nbpkg
from nbpkg.cli import main
from tests.results.test_store import SAMPLES

HOSTILE = "<img src=x onerror=\"document.title='run'\">'\"; import os"


def notebook(path, *sources):
    cells = [new_markdown_cell("# A *small* study\n![far away](http://127.0.0.1:9/picture.png)")]
    cells += [
        new_code_cell(source, metadata={"tags": ["parameters"] * (not n)}) for n, source in enumerate(sources)
    ]
    nbformat.write(
        new_notebook(cells=cells, metadata={"kernelspec": {"name": "gone", "display_name": "Gone"}}), path
    )
    return path


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    path = notebook(
        folder / "a #1.ipynb",
        "name = 'default'\nsize: int = 1",
        f"import os, nbpkg\nresult = nbpkg.load({str(SAMPLES / 'v1' / 'sweep.json')!r})",
        "print(os.getcwd(), size + 1, os.environ['NBPKG_DEVICE'])\nresult.meta['kernel'] = name\nresult",
        "result.plot()",
        "result.explore()",
        r"from IPython.display import Math; Math(r'\sqrt{x}')",
    )
    before = path.read_bytes()
    arguments = ["-p", f"name={HOSTILE}", "size=41", "--device", "npu:3"]
    assert main(["report", str(folder), "-o", str(folder / "out"), *arguments]) == 0
    assert path.read_bytes() == before
    return folder / "out"


def test_a_report_holds_no_script_no_widget_and_no_path(reports):
    html = (reports / "a #1.html").read_text()
    assert "42 npu:3" in html
    for unwanted in ("<script", "widget-view", str(reports.parent), str(SAMPLES), "&lt;Axes"):
        assert unwanted not in html


def test_in_a_browser(reports, page):
    answered = []
    page.on("requestfinished", lambda request: answered.append(request.url))
    page.on("requestfailed", lambda request: request.failure == "csp" or answered.append(request.url))
    page.goto((reports / "index.html").as_uri())
    assert HOSTILE in page.inner_text("body")
    page.click("h2 a")
    assert page.title() == "A *small* study"
    opening = page.inner_text("header")
    assert HOSTILE in page.inner_text("header li.fail")
    assert "cpu (" in opening
    assert "Failing cases, of those judged" in page.inner_text("main")  # in the widget's place
    assert page.locator("img[alt='A plot']").evaluate("image => image.naturalWidth") > 500
    assert "result.plot()" in page.inner_text("main")
    page.check("#hide-code")
    assert "result.plot()" not in page.inner_text("main")
    assert all(url.startswith("file:") for url in answered)

    assert page.locator(".jp-RenderedLatex msqrt").is_visible()
    assert page.inner_text("header .section") == "A small study"

    page.set_viewport_size({"width": 375, "height": 700})
    plot = page.locator("img[alt='A plot']").bounding_box()
    assert plot["width"] > 340 and plot["x"] + plot["width"] <= 375
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.click("nav a")
    assert page.title() == "Reports"


def test_one_report_links_only_to_an_index_that_lists_it(reports, tmp_path, monkeypatch):
    monkeypatch.setattr("nbpkg.results.reports.running.execute", lambda *_: None)
    (tmp_path / "index.html").write_bytes((reports / "index.html").read_bytes())
    for name, linked in [("a #1.html", True), ("other.html", False)]:
        out = nbpkg.report(notebook(tmp_path / "a.ipynb"), tmp_path / name)
        assert ('href="index.html"' in out.read_text()) == linked


def test_an_interrupt_leaves_no_kernel_and_no_file(tmp_path, capfd):
    source = f"import os, time\nos.kill({os.getpid()}, {signal.SIGINT:d})\ntime.sleep(600)"
    path = notebook(tmp_path / "a.ipynb", source)
    before = set(psutil.Process().children(recursive=True))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        assert main(["report", str(path), "-o", str(tmp_path / "a.html")]) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(psutil.Process().children(recursive=True)) <= before
    assert list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("import os; os._exit(1)", "killed"),
        ("while True: pass", "took over 3 s"),
    ],
)
def test_a_failing_cell_keeps_the_earlier_report(source, message, reports, tmp_path, capsys):
    out = tmp_path / "out.html"
    out.write_text(earlier := (reports / "a #1.html").read_text())
    path = notebook(tmp_path / "a.ipynb", source)
    assert main(["report", str(path), "-o", str(out), "--timeout", "3" if "while" in source else "60"]) == 1
    assert f"Cell 2 of a.ipynb {message}" in capsys.readouterr().err
    assert out.read_text() == earlier


def test_a_very_long_line_and_a_progress_bar(tmp_path):
    """In quadratic time, the line would take an hour."""
    bar = "for text in ('old', '\\rnew /home/al', 'ice/a'): print(text, end='', flush=True)"
    path = notebook(tmp_path / "a.ipynb", "print([n / 7 for n in range(100_000)])", bar)
    html = nbpkg.report(path, tmp_path / "a.html").read_text()
    assert str(99_999 / 7) in html and "<pre>new …/a</pre>" in html


def test_bad_input(tmp_path):
    path, out = notebook(tmp_path / "a.ipynb", "size = 1"), tmp_path / "a.html"
    (tmp_path / "list.ipynb").write_text("[1]")
    (tmp_path / "empty").mkdir()
    for arguments, options, message in [
        ((tmp_path / "b.ipynb", out), {}, "Cannot read"),
        ((tmp_path / "list.ipynb", out), {}, "not a notebook"),
        ((tmp_path / "empty", tmp_path), {}, "holds no notebook"),
        ((path, path), {}, "one of the inputs"),
        ((path, out), {"parameters": {"sise": 2}}, "Did you mean 'size'"),
        ((path, out), {"parameters": {"size": object()}}, "numbers, text"),
    ]:
        with pytest.raises(nbpkg.Error, match=message):
            nbpkg.report(*arguments, **options)
