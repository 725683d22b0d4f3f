"""Parsing a value typed on the command line or in an explorer. It imports no pandas, so `--help` is quick."""

import ast
from typing import Any


def typed_value(text: str) -> Any:
    """Parses a value from a field or the command line: a Python literal if it is one, and otherwise text."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        return text.strip()
