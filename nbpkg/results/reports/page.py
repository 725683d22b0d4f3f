"""Render an executed notebook as one self-contained HTML page, with LaTeX as MathML, which needs no script."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape, unescape
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from bs4 import BeautifulSoup
from jinja2 import Environment, FileSystemLoader, pass_context
from latex2mathml.converter import convert_to_element
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import (
    IPythonRenderer,
    MarkdownWithMath,
    MathInlineParser,
    markdown2html_mistune,
)
from nbformat import NotebookNode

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
_ENTITY = re.compile(r"&#x[0-9A-Fa-f]+;")
_CHILD_COUNTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
# The start of `$5 or $6`, `$5-$6` and `$HOME/$USER`, up to the second dollar sign.
_NOT_A_FORMULA = re.compile(r"\w.*\s|[\w.,]+[-–/:]", re.DOTALL)
_WHOLE_OUTPUT = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\[(.+)\\\]|(\\begin\{.+\})", re.DOTALL)


class _MathParser(MathInlineParser):
    """Finds inline formulas, without mistaking a price such as `$5` for a delimiter."""

    # Not as in `US$5` or `5$`, but as in `H$_2$O`.
    _OPENING = r"(?<![$\\])(?:(?<![A-Za-z0-9])\$|\$(?=[_^\\]))"
    _BODY = r"(?!\s)(?:\\.|[^$\\])+(?<!\s)| [^$]+ "  # with a space at both ends, or at neither
    SPECIFICATION = MathInlineParser.SPECIFICATION | {
        "inline_math_tex": rf"{_OPENING}(?P<math_inline_tex>{_BODY})\$(?!\d)"
    }


class _MathRenderer(IPythonRenderer):
    """Renders markdown, and the formulas in it."""

    def inline_math(self, body: str) -> str:
        typed = super().inline_math(body)
        return typed if _NOT_A_FORMULA.fullmatch(body) else _mathml(body, "inline") or typed

    def block_math(self, body: str) -> str:
        return _mathml(body, "block") or super().block_math(body)

    def latex_environment(self, name: str, body: str) -> str:
        latex = rf"\begin{{{name}}}{body}\end{{{name}}}"
        return _mathml(latex, "block") or escape(latex)


def latex_output(text: str) -> str:
    """Returns the HTML of a `text/latex` output, which is one formula, or text with formulas in it."""
    if whole := _WHOLE_OUTPUT.fullmatch(text.strip()):
        return _mathml(next(filter(None, whole.groups())), "block") or escape(text)
    renderer = _MathRenderer()
    pieces = re.split(r"\$([^$]+)\$", text)
    pieces[::2] = map(escape, pieces[::2])
    pieces[1::2] = map(renderer.inline_math, pieces[1::2])
    return "".join(pieces)


def _mathml(latex: str, display: str) -> str | None:
    """Returns None unless all of the formula was understood."""
    # The converter lacks `aligned`, which looks the same.
    latex = re.sub(r"\\(begin|end)\{aligned\}", r"\\\1{align*}", latex)
    try:
        math = convert_to_element(latex, display=display)
    except Exception:  # its errors share no base class
        return None
    if not all(map(_understood, math.iter())):
        return None
    # The converter's own serializer would turn the text in `\text{<b>}` into markup.
    for element in math.iter():
        element.text = _ENTITY.sub(lambda found: unescape(found[0]), element.text or "")
        for name in ("href", "style"):
            element.attrib.pop(name, None)
    return tostring(math, encoding="unicode", short_empty_elements=False)


def _understood(element: Element) -> bool:
    text = element.text or ""
    is_unknown = element.tag == "mi" and (text.startswith("\\") or text == "&")
    return not is_unknown and len(element) == _CHILD_COUNTS.get(element.tag, len(element))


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
        renderer = _MathRenderer(
            escape=False,
            attachments=context.get("cell", {}).get("attachments", {}),
            embed_images=True,
            path=context["resources"]["metadata"]["path"],
            exclude_anchor_links=True,
        )
        markdown = MarkdownWithMath(renderer=renderer, inline=_MathParser(hard_wrap=False))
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
            cell.outputs = [output for output in map(_redacted, _merge_streams(cell.outputs)) if output]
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


def _merge_streams(outputs: list[NotebookNode]) -> Iterator[NotebookNode]:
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


def _redacted(output: NotebookNode) -> NotebookNode | None:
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
