"""The examples in the README and in docs/ run, and their commands and links are real."""

import re
import shlex
from pathlib import Path

import pytest

import nbpkg
from nbpkg.cli.options import build_parser

ROOT = Path(__file__).parents[1]
pages = pytest.mark.parametrize(
    "page_path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)


@pages
def test_a_page(page_path, tmp_path, monkeypatch):
    text = page_path.read_text()
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page_path.parent / link).exists(), link
    for command in re.findall(
        r"(?m)^(?:torchrun .*-m )?nbpkg (.+)", "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    ):
        assert build_parser().parse_args(shlex.split(command, comments=True)).command
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(compile(example, page_path.name, "exec"), {"__name__": "__main__"})


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in nbpkg.__all__ if not re.search(rf"`{name}\b", text)] == []
