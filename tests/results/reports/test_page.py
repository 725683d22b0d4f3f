import base64

from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output, new_raw_cell

from nbpkg.results.reports import page

PROSE = """# Study of /data/alice/model
It gives 9 tokens /s/card with /home/alice/__init__.py and `~/alice/span.py`.
See [the log](/home/alice/run.log), [another][log] and [the site](https://example.org/data/a/b).

```python
%run /home/alice/fenced.py
```

![absent](/home/alice/absent.png)

[log]: /home/alice/other.log
"""


def rendered(prose, folder):
    notebook = new_notebook(cells=[new_markdown_cell(prose)])
    return page.render(notebook, page.summarise(notebook, "study"), folder)


def test_paths_in_markdown_are_cut(tmp_path):
    html = rendered(PROSE, tmp_path)
    assert "alice" not in html
    for kept in ("tokens /s/card", "<code>…/span.py</code>", "run.log", "https://example.org/data/a/b"):
        assert kept in html


def test_nothing_private_is_anywhere_in_a_report(tmp_path):
    text = r"https://bob:TOKEN@example.org/?X-Amz-Signature=TOKEN C:\Users\alice\a -I/home/alice/inc"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg"><text>{text}</text></svg>'
    outputs = [
        new_output("stream", name="stdout", text=text),
        new_output("error", ename="OSError", evalue=text, traceback=[text]),
        new_output(
            "display_data",
            {"text/html": text},
            metadata={"nbpkg": {"headline": text, "status": "pass", "origin": text}},
        ),
        new_output("display_data", {"image/svg+xml": svg}),
    ]
    cells = [new_markdown_cell(f"# {text}"), new_raw_cell(text), new_code_cell(text, outputs=outputs)]
    notebook = new_notebook(cells=cells)
    html = page.render(notebook, page.summarise(notebook, "study"), tmp_path)
    image = BeautifulSoup(html, "html.parser").select_one(".jp-RenderedSVG img")["src"]
    for shown in (html, base64.b64decode(image.partition(",")[2]).decode()):
        assert "example.org" in shown and "TOKEN" not in shown and "alice" not in shown


def test_each_finding_has_the_heading_above_it():
    shown = {"nbpkg": {"headline": "Right", "status": "pass", "origin": "cpu"}}
    outputs = [new_output("display_data", metadata=shown)]
    cells = [new_code_cell(outputs=outputs)]
    for prose in ["# Study\n## The `sound` one", "```python\n# a comment\n```", "A planted bug\n---"]:
        cells += [new_markdown_cell(prose), new_code_cell(outputs=outputs)]
    findings = page.summarise(new_notebook(cells=cells), "study").findings
    assert [each.section for each in findings] == ["", "The sound one", "The sound one", "A planted bug"]


def test_formulas_are_drawn_and_all_else_stays_as_typed(tmp_path):
    drawn = [r"$a<\alpha$", r"$$\text{<script>}$$", r"$$\begin{aligned}a&=b\\c&=d\end{aligned}$$"]
    typed = [
        "$5 or $6",
        "US$5 or US$6",
        "pay 5$ or 6$.",
        "$HOME/$USER",
        r"$\unknown{<b>}$",
        r"$\frac{1}$",
        "$x^$",
    ]
    html = rendered("\n\n".join([*drawn, *typed, "`$x$`"]), tmp_path)
    main = BeautifulSoup(html, "html.parser").main
    assert [math.get_text() for math in main.select("math")] == ["a<α", "<script>", "a=bc=d"]
    assert [each.get_text() for each in main.select("p")][len(drawn) :] == [*typed, "$x$"]
    assert "<script" not in html


def test_a_price_does_not_hide_the_formula_after_it(tmp_path):
    main = BeautifulSoup(
        rendered("It costs $5, with $x^2$ of H$_2$O and $ y $.", tmp_path), "html.parser"
    ).main
    assert [math.get_text() for math in main.select("math")] == ["x2", "2", "y"]
    assert "It costs $5, with" in main.get_text()


def test_images_in_markdown_are_embedded(tmp_path):
    image = tmp_path / "plot.png"
    image.write_bytes(b"\xff\xff\xff a picture")
    prose = f'![a](plot.png) ![b]({image}) ![c][plot] <img alt="d" src="{image}">\n\n[plot]: {image}'
    html = rendered(prose, tmp_path)
    assert html.count(f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}") == 4
    assert str(tmp_path) not in html
