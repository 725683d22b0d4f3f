"""Finding the function that a module really runs, and its syntax tree."""

import ast
import inspect
import io
import linecache
import pkgutil
import tokenize
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from nbpkg.errors import Error, describe


@dataclass(frozen=True)
class FunctionSource:
    """A function's syntax tree, and the lines of its whole file."""

    node: ast.FunctionDef
    file: str
    lines: list[str]
    code_lines: list[str]  # the same, with no comments


@dataclass(frozen=True)
class Method:
    """A live function with the module that is its `self`, and its wrappers, outermost first."""

    module: nn.Module
    function: FunctionType
    wrappers: tuple[FunctionType, ...]


def find_methods(paths: list[str], module: nn.Module) -> list[Method]:
    """Returns the functions that an adapter's paths may stand for, the likeliest first.

    A path that names what the module runs wins without being imported: importing MindSpeed patches Megatron.
    """
    live = _unwrap(module.forward)
    known: dict[str, Any] = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in type(module).__mro__}
    known |= {f"{f.__globals__.get('__name__')}.{f.__code__.co_name}": f for f in live}
    target = next((known[path] for path in paths if path in known), None) or _first_import(paths)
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


def _first_import(paths: list[str]) -> Any:
    failures = []
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except Exception as error:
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
    enclosed = enclosed_values(function).values()
    passes_all_on = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if declared := getattr(function, "__wrapped__", None):
        # `functools.wraps` also decorates replacements that never call the original.
        calls_it = any(value is declared for value in enclosed) or passes_all_on
        return declared if calls_it else None
    methods = [f for f in enclosed if isinstance(f, FunctionType) and f.__code__.co_varnames[:1] == ("self",)]
    return methods[0] if passes_all_on and len(methods) == 1 else None


def enclosed_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def source_of(function: FunctionType) -> FunctionSource:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise Error(f"the source of {code.co_name} cannot be read from {code.co_filename}.")
    try:
        return parse_function(text, code.co_filename, code.co_name, code.co_firstlineno)
    except (SyntaxError, LookupError):
        raise Error(
            f"{code.co_filename} does not define {code.co_name} at line {code.co_firstlineno}. "
            "If the file was edited after it was imported, restart Python."
        ) from None


@cache
def parse_function(text: str, file: str, name: str, line: int) -> FunctionSource:
    """Returns the function `name`, whose first decorator or `def` stands at `line` of `text`."""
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
