import base64

from nbformat.v4 import new_markdown_cell, new_notebook

from nbpkg.reporting import page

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


def test_images_in_markdown_are_embedded(tmp_path):
    image = tmp_path / "plot.png"
    image.write_bytes(b"\xff\xff\xff a picture")
    prose = f'![a](plot.png) ![b]({image}) ![c][plot] <img alt="d" src="{image}">\n\n[plot]: {image}'
    html = rendered(prose, tmp_path)
    assert html.count(f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}") == 4
    assert str(tmp_path) not in html
