"""Render an executed notebook as one self-contained HTML page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from jinja2 import Environment, FileSystemLoader, pass_context
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import MarkdownWithMath, markdown2html_mistune
from nbformat import NotebookNode

from nbpkg.results.reports.formulas import MathParser, MathRenderer, latex_output
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import MARKS

_TEMPLATES = Path(__file__).with_name("template")
_STATIC = (
    "text/html",
    "text/markdown",
    "text/latex",
    "text/plain",
    "image/svg+xml",
    "image/png",
    "image/jpeg",
)
# What may name an image's file: `![text](file)`, `<img src=file>` and `[label]: file`.
_IMAGE = re.compile(r"(!\[[^\]]*\]\(.*?\)|<img\b[^>]*>|^ *\[[^\]]+\]:.*)", re.IGNORECASE | re.MULTILINE)


@dataclass
class Headline:
    """The verdict of a result that a cell shows."""

    cell: str  # its id
    section: str  # the last heading above the cell
    text: str
    status: str
    origin: str

    @property
    def mark(self) -> str:
        return MARKS[self.status]


@dataclass
class Summary:
    """What a report opens with."""

    title: str
    findings: list[Headline]
    origins: list[str]  # devices and versions


class _Exporter(HTMLExporter):
    @pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        """Renders markdown with formulas as MathML and paths redacted.

        Paths are redacted in the source, since emphasis and highlighting would break them up. Those of images are
        redacted afterwards, once the files have been embedded.
        """
        pieces = _IMAGE.split(source)
        pieces[::2] = [redact(text) for text in pieces[::2]]
        renderer = MathRenderer(
            escape=False,
            attachments=context.get("cell", {}).get("attachments", {}),
            embed_images=True,
            path=context["resources"]["metadata"]["path"],
            exclude_anchor_links=True,
        )
        markdown = MarkdownWithMath(renderer=renderer, inline=MathParser(hard_wrap=False))
        return redact(markdown.render("".join(pieces)))


def _last_heading(markdown: str) -> str:
    html = BeautifulSoup(markdown2html_mistune(redact(markdown)), "html.parser")
    headings = html.select("h1, h2, h3, h4, h5, h6")
    return headings[-1].get_text().removesuffix("¶").strip() if headings else ""


def summarise(notebook: NotebookNode, name: str) -> Summary:
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# +(.+)", prose, re.MULTILINE)
    findings = []
    section = ""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            section = _last_heading(cell.source) or section
        for output in cell.get("outputs", []):
            if written := output.get("data", {}).get("text/markdown"):
                section = _last_heading(written) or section
            if shown := output.get("metadata", {}).get("nbpkg"):
                about = redact([shown["headline"], shown["status"], shown["origin"]])
                findings.append(Headline(cell.get("id", ""), section, *about))
    origins = list(dict.fromkeys(finding.origin for finding in findings))
    # Versions are added as packages load, so a later origin often holds all that an earlier one does.
    parts = {origin: set(origin.split(" · ")) for origin in origins}
    origins = [origin for origin in origins if not any(parts[origin] < other for other in parts.values())]
    return Summary(redact(heading[1]) if heading else name, findings, origins)


def render(notebook: NotebookNode, summary: Summary, folder: Path, index: str | None = None) -> str:
    """Returns the page. `folder` is where its images are, and `index` is a page that it links back to."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type != "markdown":
            cell.source = redact(cell.source)
        if cell.cell_type == "code":
            cell.outputs = [output for output in map(_shareable, _joined(cell.outputs)) if output]
    exporter = _Exporter(
        template_name="lab",
        template_file="report.html.j2",
        extra_template_paths=[str(_TEMPLATES)],
        embed_images=True,
    )
    exporter.exclude_input_prompt = exporter.exclude_output_prompt = exporter.exclude_anchor_links = True
    exporter.register_filter("latex_output", latex_output)
    resources = {"metadata": {"path": str(folder)}, "summary": summary, "index": index}
    html, _ = exporter.from_notebook_node(notebook, resources)
    return html.replace("No description has been provided for this image", "A plot")


def _joined(outputs: list[NotebookNode]) -> Iterator[NotebookNode]:
    """Yields each stream as one output, as a terminal would show it. nbclient's own way takes quadratic time."""
    streams = {"stdout", "stderr"}
    for output in outputs:
        if output.output_type != "stream":
            yield output
        elif output.name in streams:
            streams.remove(output.name)
            lines = "".join(each.text for each in outputs if each.get("name") == output.name).split("\n")
            output.text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
            yield output


def _shareable(output: NotebookNode) -> NotebookNode | None:
    """Returns the output with no widget and no path, or None if nothing is left to see."""
    if output.output_type == "stream":
        output.text = redact(output.text)
    elif output.output_type == "error":  # from a cell that is tagged as raising
        output.traceback = [redact(f"{output.ename}: {output.evalue}")]
    else:
        shown = {kind: value for kind, value in output.data.items() if kind in _STATIC and value}
        if re.match(r"(array\(\[)?<Axes:", shown.get("text/plain", "")) and len(shown) == 1:
            return None
        output.data = {
            kind: value if kind in ("image/png", "image/jpeg") else redact(value)
            for kind, value in shown.items()
        }
        return output if shown else None
    return output


def render_index(reports: dict[str, Summary]) -> str:
    templates = Environment(loader=FileSystemLoader(_TEMPLATES), autoescape=True)
    return templates.get_template("contents.html.j2").render(reports=reports)
