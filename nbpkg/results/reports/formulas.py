"""Convert LaTeX to MathML, which browsers render without a script."""

import re
from html import escape, unescape
from xml.etree.ElementTree import Element, tostring

from latex2mathml.converter import convert_to_element
from nbconvert.filters.markdown_mistune import IPythonRenderer, MathInlineParser

_ENTITY = re.compile(r"&#x[0-9A-Fa-f]+;")
_CHILD_COUNTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
# The start of `$5 or $6`, `$5-$6` and `$HOME/$USER`, up to the second dollar sign.
_NOT_A_FORMULA = re.compile(r"\w.*\s|[\w.,]+[-–/:]", re.DOTALL)
_WHOLE_OUTPUT = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\[(.+)\\\]|(\\begin\{.+\})", re.DOTALL)


class MathParser(MathInlineParser):
    """Finds inline formulas, without mistaking a price such as `$5` for a delimiter."""

    _OPENING = (
        r"(?<![$\\])(?:(?<![A-Za-z0-9])\$|\$(?=[_^\\]))"  # not as in `US$5` or `5$`, but as in `H$_2$O`
    )
    _BODY = r"(?!\s)(?:\\.|[^$\\])+(?<!\s)| [^$]+ "  # with a space at both ends, or at neither
    SPECIFICATION = MathInlineParser.SPECIFICATION | {
        "inline_math_tex": rf"{_OPENING}(?P<math_inline_tex>{_BODY})\$(?!\d)"
    }


class MathRenderer(IPythonRenderer):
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
    renderer = MathRenderer()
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
