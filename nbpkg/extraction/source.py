"""Finds the method that an adapter names, and the statements that its keywords select.

An `if` or a `with` is a *branch*: a block may keep part of it, under the same header. Every other statement,
loops included, is a *leaf*, which is kept or dropped whole.
"""

import ast
import inspect
import io
import linecache
import pkgutil
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from types import CellType, FunctionType
from typing import Any

from torch import nn

from nbpkg.adapters.records import MethodLocation
from nbpkg.errors import Error, describe

Branch = ast.If | ast.With


@dataclass(frozen=True)
class Method:
    """A function as it runs, with the module that is its `self`, and its decorators, outermost first."""

    module: nn.Module
    function: FunctionType
    wrappers: tuple[FunctionType, ...]


def class_paths(module: nn.Module) -> dict[str, type]:
    """Returns a module's class and its bases, by dotted name."""
    return {f"{cls.__module__}.{cls.__qualname__}": cls for cls in type(module).__mro__}


def find_methods(paths: list[str], module: nn.Module) -> list[Method]:
    """Returns the functions that an adapter's paths may refer to, the likeliest first.

    A path that names what the module runs wins without being imported: importing MindSpeed patches Megatron.
    """
    live = _unwrap(module.forward)
    known = class_paths(module) | {f"{f.__globals__.get('__name__')}.{f.__code__.co_name}": f for f in live}
    target = next((known[path] for path in paths if path in known), None) or _import_first(paths)
    if isinstance(target, type):
        named = _unwrap(getattr(target, "forward", None))
        chains = [live, named] if isinstance(module, target) else [named]
    else:
        named = _unwrap(target)
        chains = [live if named[-1:] == live[-1:] else named]
    methods = [Method(module, chain[-1], tuple(chain[:-1])) for chain in chains if chain]
    if not methods:
        raise Error(f"{target!r} is neither a Python function nor a class with a `forward`.")
    return list(dict.fromkeys(methods))


def _import_first(paths: list[str]) -> Any:
    failures = []
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except Exception as error:  # an import runs arbitrary code
            failures.append(f"\n  {path} ({describe(error)})")
    raise Error("nothing in source_method_path can be imported:" + "".join(failures))


def _unwrap(function: Any) -> list[FunctionType]:
    """Returns the Python functions that a call passes through, outermost first."""
    chain: list[FunctionType] = []
    while function is not None and function not in chain:
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType):
            chain.append(function)
            function = _wrapped_by(function)
        else:
            function = getattr(function, "__wrapped__", None)
    return chain


def _wrapped_by(function: FunctionType) -> Any:
    enclosed = closure_of(function).values()
    is_variadic = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if declared := getattr(function, "__wrapped__", None):
        # `functools.wraps` also decorates replacements that never call the original.
        return declared if is_variadic or any(value is declared for value in enclosed) else None
    methods = [f for f in enclosed if isinstance(f, FunctionType) and f.__code__.co_varnames[:1] == ("self",)]
    return methods[0] if is_variadic and len(methods) == 1 else None


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Returns the values of a function's free variables, without those that are not assigned yet."""
    return {name: cell.cell_contents for name, cell in cells_of(function).items() if cell != CellType()}


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@dataclass(frozen=True)
class FunctionSource:
    """A function's syntax tree, and the lines of its whole file."""

    node: ast.FunctionDef
    file: str
    lines: list[str]
    code_lines: list[str]  # the same, without comments


def source_of(function: FunctionType) -> FunctionSource:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise Error(f"the source of {code.co_name} cannot be read from {code.co_filename}.")
    try:
        return _parse(text, code.co_filename, code.co_name, code.co_firstlineno)
    except (SyntaxError, LookupError):
        raise Error(
            f"{code.co_filename} does not define {code.co_name} at line {code.co_firstlineno}. "
            "If the file was edited after it was imported, restart Python."
        ) from None


@cache  # adapters that share a method must get the same nodes
def _parse(text: str, file: str, name: str, line: int) -> FunctionSource:
    """Returns the function `name`, whose first decorator or `def` is at `line` of `text`."""
    functions = {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
    }
    lines = text.split("\n")
    code_lines = lines.copy()
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            code_lines[row - 1] = lines[row - 1][:column]
    return FunctionSource(functions[name, line], file, lines, code_lines)


def header(node: Branch) -> list[ast.expr]:
    if isinstance(node, ast.If):
        return [node.test]
    return [part for item in node.items for part in (item.context_expr, item.optional_vars) if part]


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _walk(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields branches and leaves in source order, without docstrings."""
    for node in body:
        if not _is_docstring(node):
            yield node
        if isinstance(node, Branch):
            yield from _walk([*node.body, *getattr(node, "orelse", [])])


def leaves(body: list[ast.stmt]) -> list[ast.stmt]:
    return [node for node in _walk(body) if not isinstance(node, Branch)]


def line_range(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


class KeywordRange:
    """The leaves from a start keyword to an end keyword. `claimed` has those that the adapter asks for."""

    def __init__(self, source: FunctionSource, location: MethodLocation) -> None:
        self.source, self._is_inverted = source, location.cut_mode
        self._leaves = leaves(source.node.body)
        # Each statement's leaves, as indices into those of the method.
        self._spans = {
            node: range(self._leaves.index(inside[0]), self._leaves.index(inside[-1]) + 1)
            for node in _walk(source.node.body)
            if (inside := leaves([node]))
        }
        start, end = location.start_key_word, location.end_key_word
        first = None if start is None else self._matches(start)[0]
        self._start = 0 if first is None else self._spans[first].start
        self._stop = len(self._leaves) if end is None else self._spans[self._matches(end)[-1]].stop
        if self._stop <= self._start:
            raise Error(f"in {source.file}, the last {end!r} comes before the first {start!r}.")
        if self._is_inverted:  # an `if` whose test is dropped is dropped whole
            tests = [
                n for n in self._spans if isinstance(n, ast.If) and (not first or n.lineno >= first.lineno)
            ]
            dropped = [self._spans[node] for node in tests if self._spans[node].start < self._stop]
            self._stop = max([self._stop, *(span.stop for span in dropped)])
        inside_range = set(self._leaves[self._start : self._stop])
        self.claimed = set(self._leaves) - inside_range if self._is_inverted else inside_range

    def kept(self, others: set[ast.stmt]) -> list[ast.stmt]:
        """Returns `claimed`, extended to whole branches wherever that takes none of `others`."""
        kept = set(self.claimed)
        for span in [] if self._is_inverted else self._spans.values():
            before = self._leaves[span.start : self._start] if self._start in span else []
            after = self._leaves[self._stop : span.stop] if self._stop - 1 in span else []
            kept.update(*filter(others.isdisjoint, (before, after)))
        return [leaf for leaf in self._leaves if leaf in kept]

    def _matches(self, keyword: str) -> list[ast.stmt]:
        """Returns the statements that contain a keyword, with or without a space where their lines break."""
        wanted, matches = " ".join(keyword.split()), []
        for node in self._spans:
            lines = [" ".join(line.removesuffix("\\").split()) for line in self._code(node).values()]
            if wanted and (wanted in " ".join(lines) or wanted in "".join(lines)):
                matches.append(node)
        if not matches:
            raise Error(
                f"no statement of {self.source.node.name} in {self.source.file} contains the keyword "
                f"{keyword!r}. The nearest lines:{self._nearest_lines(keyword)}"
            )
        return matches

    def _code(self, node: ast.stmt) -> dict[int, str]:
        """Returns a statement's lines by number, without comments and docstrings. A branch has only its header."""
        numbers = range(node.lineno, line_range(header(node)[-1] if isinstance(node, Branch) else node).stop)
        prose = {number for inner in ast.walk(node) if _is_docstring(inner) for number in line_range(inner)}
        return {
            number: self.source.code_lines[number - 1].strip() for number in numbers if number not in prose
        }

    def _nearest_lines(self, keyword: str) -> str:
        lines = {number: line for node in self._spans for number, line in self._code(node).items()}

        def similarity(number: int) -> tuple[int, float]:
            matcher = SequenceMatcher(None, keyword, lines[number])
            return sum(run.size**2 for run in matcher.get_matching_blocks()), matcher.ratio()

        nearest = sorted(lines, key=similarity, reverse=True)[:3]
        return "".join(f"\n  {number:>5}  {lines[number]}" for number in sorted(nearest))
