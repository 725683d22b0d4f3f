"""From keywords to the statements that a cut keeps.

An `if` or a `with` is a *branch*: a cut may keep part of it, under the same guard. Every other statement,
loops included, is a *leaf*, kept or dropped whole.
"""

import ast
from collections.abc import Iterator
from difflib import SequenceMatcher

from nbpkg.adapters.records import MethodLocation
from nbpkg.errors import Error
from nbpkg.extraction.cutting.source import FunctionSource

Branch = ast.If | ast.With


def children(node: ast.stmt) -> list[ast.stmt]:
    return [*node.body, *getattr(node, "orelse", [])] if isinstance(node, Branch) else []


def header(node: Branch) -> list[ast.expr]:
    if isinstance(node, ast.If):
        return [node.test]
    return [part for item in node.items for part in (item.context_expr, item.optional_vars) if part]


def walk(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields branches and leaves in reading order, without docstrings."""
    for node in body:
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield node
            yield from walk(children(node))


def leaves(body: list[ast.stmt]) -> list[ast.stmt]:
    return [node for node in walk(body) if not isinstance(node, Branch)]


class KeywordRange:
    """The leaves from a start keyword to an end keyword, as positions among the method's leaves."""

    def __init__(self, source: FunctionSource, location: MethodLocation) -> None:
        self.source, self.inverted = source, location.cut_mode
        self.leaves = leaves(source.node.body)
        self._branches = [n for n in walk(source.node.body) if isinstance(n, Branch) and leaves([n])]
        start, end = location.start_key_word, location.end_key_word
        self._start_node = None if start is None else self._hits(start)[0]
        self.first = 0 if self._start_node is None else self._extent(self._start_node).start
        self.stop = len(self.leaves) if end is None else self._extent(self._hits(end)[-1]).stop
        if self.stop <= self.first:
            raise Error(f"in {source.file}, the last {end!r} comes before the first {start!r}.")
        if self.inverted:  # an `if` whose test is dropped goes whole
            tests = [branch for branch in self._branches if isinstance(branch, ast.If)]
            opens_at = self._start_node.lineno if self._start_node else 0
            dropped = [self._extent(branch) for branch in tests if branch.lineno >= opens_at]
            self.stop = max([self.stop, *(span.stop for span in dropped if span.start < self.stop)])

    def claimed(self) -> set[ast.stmt]:
        """Returns the leaves that the keywords ask for, to the letter."""
        inside = set(self.leaves[self.first : self.stop])
        return set(self.leaves) - inside if self.inverted else inside

    def kept(self, others: set[ast.stmt]) -> list[ast.stmt]:
        """Returns the claim, widened to whole branches wherever that takes nothing which `others` claim."""
        kept = self.claimed()
        if not self.inverted:
            for span in map(self._extent, self._branches):
                before = self.leaves[span.start : self.first] if self.first in span else []
                after = self.leaves[self.stop : span.stop] if self.stop - 1 in span else []
                for rest in (before, after):
                    if others.isdisjoint(rest):
                        kept.update(rest)
        return [leaf for leaf in self.leaves if leaf in kept]

    def _extent(self, node: ast.stmt) -> range:
        inside = leaves([node])
        first = self.leaves.index(inside[0])
        return range(first, first + len(inside))

    def _hits(self, keyword: str) -> list[ast.stmt]:
        wanted = " ".join(keyword.split())
        nodes = [node for node in walk(self.source.node.body) if leaves([node])]
        hits = [node for node in nodes if any(wanted in text for text in _spellings(node, self.source))]
        if not hits or not wanted:
            raise Error(_missing_keyword_message(keyword, self.source))
        return hits


def _code(node: ast.stmt, source: FunctionSource) -> dict[int, str]:
    """Returns a statement's lines by number, without comments and docstrings; of a branch, only its header."""
    last = (header(node)[-1] if isinstance(node, Branch) else node).end_lineno or node.lineno
    lines = {number: source.code_lines[number - 1] for number in range(node.lineno, last + 1)}
    for inner in ast.walk(node):
        if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Constant):
            for number in range(inner.lineno, (inner.end_lineno or 0) + 1):
                lines.pop(number, None)
    return lines


def _spellings(node: ast.stmt, source: FunctionSource) -> list[str]:
    """Returns the statement on one line, with and without a space where its lines were broken."""
    lines = [" ".join(line.rstrip().removesuffix("\\").split()) for line in _code(node, source).values()]
    return [" ".join(lines), "".join(lines)]


def _missing_keyword_message(keyword: str, source: FunctionSource) -> str:
    lines = {n: line.strip() for node in walk(source.node.body) for n, line in _code(node, source).items()}

    def likeness(number: int) -> tuple[int, float]:
        matcher = SequenceMatcher(None, keyword, lines[number])
        return sum(run.size**2 for run in matcher.get_matching_blocks()), matcher.ratio()

    nearest = sorted(sorted(lines, key=likeness, reverse=True)[:3])
    return (
        f"no statement of {source.node.name} in {source.file} holds the keyword {keyword!r}. "
        "The nearest lines:" + "".join(f"\n  {number:>5}  {lines[number]}" for number in nearest)
    )
