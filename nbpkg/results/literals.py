"""Values as people type them, in an explorer's field or on the command line."""

import ast
from contextlib import suppress
from typing import Any


def typed_value(text: str) -> Any:
    """Returns a Python literal if `text` is one, and otherwise the text."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text.strip())
    return text.strip()
