"""The exceptions that users catch, and help with wording them."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from numbers import Integral
from types import ModuleType


class Error(RuntimeError):
    """Something that nbpkg was asked for cannot be done. The message says why."""

    __module__ = "nbpkg"


class Unsupported(Error, NotImplementedError):
    """The inputs are valid, but outside what this backend promises. A sweep reports it, and does not fail."""

    __module__ = "nbpkg"


def suggest(typed: object, known: Iterable[object]) -> str:
    """Returns a sentence for someone who typed a name that does not exist."""
    names = {str(name).lower(): str(name) for name in known}
    close = get_close_matches(str(typed).lower(), names, n=1)
    guess = f"Did you mean {names[close[0]]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(names.values()) or '(nothing)'}."


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise Error(f"`{name}` must be an integer, {least} or more. Got {value!r}.")


def describe(error: BaseException) -> str:
    """Returns an exception as text, with its type unless it is ours."""
    text = str(error).strip()
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}".rstrip(": ")


def function_name(function: object) -> str:
    """Returns what to call a user's function. A `functools.partial` has the name of the one that it wraps."""
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def require(module: str, package: str) -> ModuleType:
    """Imports `module`, or says which `package` to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"This needs {package} ({describe(error)}). Run: pip install {package}") from error
