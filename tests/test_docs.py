"""The examples in the README and in docs/ run, and their commands and links are real."""

import re
import shlex
from pathlib import Path

import pytest

import nbpkg
from nbpkg.cli.options import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
pages = pytest.mark.parametrize("page_path", PAGES, ids=lambda path: path.name)


def anchors(page_path):
    prose = re.sub(r"(?s)```.*?```", "", page_path.read_text())
    return {
        re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.+)", prose)
    }


def test_the_manual_is_short():
    assert len(PAGES) <= 11
    assert sum(len(path.read_text().split()) for path in PAGES) <= 16_000


@pages
def test_the_links_of_a_page(page_path):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target = page_path.parent / path if path else page_path
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("nbpkg/**/*.py"), ROOT / "Makefile", ROOT / "environment.yml"]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.slow
@pages
def test_the_examples_of_a_page(page_path, tmp_path, monkeypatch):
    text = page_path.read_text()
    for command in re.findall(
        r"(?m)^(?:torchrun .*-m )?nbpkg (.+)", "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    ):
        assert build_parser().parse_args(shlex.split(command, comments=True)).command
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(compile(example, page_path.name, "exec"), {"__name__": "__main__"})


def test_every_public_name_is_in_the_manual():
    text = (ROOT / "docs/results.md").read_text()
    assert [name for name in nbpkg.__all__ if not re.search(rf"`{name}\b", text)] == []
