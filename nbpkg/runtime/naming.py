"""Values and objects, as people name them in a text field or on the command line."""

import ast
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbpkg.errors import Error, describe


def typed_value(text: str) -> Any:
    """A Python literal if `text` is one, and otherwise the text."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.strip())
    return text.strip()


def find_object(name: str) -> Any:
    """Imports `module:name` or `folder/file.py:name`. As with `python -m`, the current folder is searched."""
    module, _, attribute = name.rpartition(":")
    folder = Path(module).parent if module.endswith(".py") else Path()
    if (place := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, place)
    try:
        return pkgutil.resolve_name(f"{Path(module).stem if module.endswith('.py') else module}:{attribute}")
    except Exception as error:
        raise Error(f"Cannot load {name}: {describe(error)}") from error
