"""Compiles a cut into a function of its own, in memory, with the original's globals and closure."""

import ast
import hashlib
import keyword
import linecache
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from nbpkg.extraction.cuts import Cut, changes
from nbpkg.extraction.source import Branch, cells_of, leaves

CARRY = "__carry__"  # a cut that runs to its end passes its locals to this


def write_function(cut: Cut) -> str:
    """Returns the cut's source text. Kept statements are copied verbatim."""
    overwritten = _overwritten_too_early(cut)
    body = [f"given_{name} = {name}" for name in overwritten]
    body += _statements(cut, cut.source.node.body, overwritten)
    if not cut.always_returns:
        known = [name for name in cut.adapter.return_values if name in cut.variables]
        body += [f"{CARRY}(locals())", f"return {', '.join(known)}".rstrip()]
    name = re.sub(r"\W|^(?=\d)", "_", cut.name)
    if keyword.iskeyword(cut.name):
        name += "_"
    lines = [f"def {name}(", *_indented(_signature(cut)), "):", *_indented(body)]
    return "\n".join(lines) + "\n"


def _indented(texts: Iterable[str]) -> list[str]:
    return [textwrap.indent(text, "    ") for text in texts]


def _overwritten_too_early(cut: Cut) -> dict[str, ast.stmt]:
    """Returns the arguments that must be assigned again, since an earlier kept statement sets the same name."""
    running = [*cut.kept, *cut.recomputed]
    return {
        name: place
        for name, place in cut.set_at.items()
        if (name in cut.carried or name not in cut.parameters)
        and any(name in changes(leaf) and leaf.lineno < place.lineno for leaf in running)
    }


def _signature(cut: Cut) -> Iterator[str]:
    spec = cut.source.node.args
    positional = [arg.arg for arg in [*spec.posonlyargs, *spec.args]]
    defaults = dict(zip(reversed(positional), reversed(spec.defaults), strict=False))
    defaults |= {
        arg.arg: value for arg, value in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if value
    }
    appended = [name for name in cut.adapter.append_method_signatures or [] if name not in cut.parameters]
    carried = [name for name in cut.carried if name not in [*cut.parameters, *appended]]
    named = [*(arg.arg for arg in spec.kwonlyargs), *carried]

    def line(name: str) -> str:
        note = f"  # carried from {cut.carried[name]!r}" if name in cut.carried else ""
        default = ast.unparse(defaults[name]) if name in defaults else "None"
        return f"{name}={default},{note}"

    yield f"{positional[0]},"
    yield from map(line, positional[1:])
    if spec.vararg:
        yield f"*{spec.vararg.arg},"
        yield from map(line, named + appended)
    else:
        yield from map(line, appended)
        if named:
            yield "*,"
            yield from map(line, named)
    if spec.kwarg:
        yield f"**{spec.kwarg.arg},"


def _statements(cut: Cut, body: list[ast.stmt], overwritten: dict[str, ast.stmt]) -> list[str]:
    lines: list[str] = []
    for node in body:
        inside = leaves([node])
        if inside and (set(inside) <= set(cut.kept) or isinstance(node, ast.Global | ast.Nonlocal)):
            lines.append(_statement_text(cut, node))
        elif node in cut.recomputed:
            lines += [f"# recomputed, from line {node.lineno}", _statement_text(cut, node)]
        elif isinstance(node, Branch):
            lines += _part_of_branch(cut, node)
        lines += [f"{name} = given_{name}" for name, place in overwritten.items() if place in inside]
    return lines


def _part_of_branch(cut: Cut, node: Branch) -> list[str]:
    then = _statements(cut, node.body, {})
    otherwise = _statements(cut, node.orelse, {}) if isinstance(node, ast.If) else []
    if not (then or otherwise or node in cut.entered):
        return []
    if isinstance(node, ast.With):
        return [f"with {', '.join(map(ast.unparse, node.items))}:", *_indented(then or ["pass"])]
    lines = [f"if {ast.unparse(node.test)}:", *_indented(then or ["pass"])]
    return [*lines, "else:", *_indented(otherwise)] if otherwise else lines


def _statement_text(cut: Cut, node: ast.stmt) -> str:
    """Returns a statement verbatim, unless indenting it could change its meaning."""
    verbatim = textwrap.dedent("\n".join(cut.source.lines[node.lineno - 1 : node.end_lineno]))
    verbatim = re.sub(r"^elif\b", "if", verbatim)
    try:
        moved = ast.parse("if True:\n" + textwrap.indent(verbatim, "\t")).body[0].body  # type: ignore[attr-defined]
    except SyntaxError:
        return ast.unparse(node)
    return verbatim if list(map(ast.dump, moved)) == [ast.dump(node)] else ast.unparse(node)


def compile_function(text: str, original: FunctionType) -> Callable[[Callable[..., None]], FunctionType]:
    """Compiles `text` in the scope of `original`. Returns a factory that takes `CARRY` and returns the function."""
    tree = ast.parse(text)
    name = tree.body[0].name  # type: ignore[attr-defined]
    file = f"<block {name} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # for tracebacks

    # The class mangles private names as the original's did; the outer function declares its free variables.
    cells = cells_of(original)
    scopes = [part for part in original.__qualname__.split(".")[:-1] if part.isidentifier()]
    owner = scopes[-1] if scopes else "_"
    nest = ast.parse(f"class {owner}:\n def outer({', '.join([*cells, CARRY])}): pass")
    nest.body[0].body[0].body = tree.body  # type: ignore[attr-defined]
    code = compile(nest, file, "exec", dont_inherit=True)
    for level in (owner, "outer", name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == level)

    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    defaults = dict.fromkeys(arguments[1:]) | defaults_of(original)

    def make(carry: Callable[..., None]) -> FunctionType:
        closure = tuple(cells[free] if free in cells else CellType(carry) for free in code.co_freevars)
        positional = tuple(defaults[argument] for argument in arguments[1 : code.co_argcount])
        function = FunctionType(code, original.__globals__, name, positional, closure)
        function.__kwdefaults__ = {argument: defaults[argument] for argument in arguments[code.co_argcount :]}
        return function

    return make


def defaults_of(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})
