"""The arguments of a call that are not tensors, as text that is the same on every machine."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash

from nbpkg.results.sharing import redact

OBJECT = "an object"  # whose content is not looked at
_LONGEST = 60
_DEEPEST = 6


def plain_values(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Returns each under a name such as `inputs['use_cache']`. Dtypes and devices may differ, and are left out."""
    found: dict[str, str] = {}

    def note(name: str, value: Any, depth: int) -> None:
        if value is None or isinstance(value, torch.Tensor | torch.dtype | torch.device):
            return
        if isinstance(value, np.ndarray | np.generic):
            found[name] = _shortened(repr(value.tolist()))
        elif isinstance(value, Number | str | bytes | Enum):
            found[name] = _shortened(repr(value))
        elif depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                note(f"{name}[{key!r}]", each, depth + 1)
        elif depth < _DEEPEST and is_dataclass(value) and not isinstance(value, type):
            for field in fields(value):
                note(f"{name}.{field.name}", getattr(value, field.name, None), depth + 1)
        else:
            found[name] = OBJECT

    note("inputs", {**dict(enumerate(args)), **kwargs}, 0)  # type: ignore[dict-item]
    return found


def _shortened(text: str) -> str:
    """Returns what a recording may hold of a value. If that is not all of it, a checksum stands for the rest."""
    shown = redact(text)[:_LONGEST]
    return text if shown == text else f"{shown}… (checksum {checksum_of(text)})"


def checksum_of(text: str) -> str:
    """Returns the same for a value's text and for its shortened form."""
    found = re.search(r"… \(checksum (\w{16})\)$", text)
    return found[1] if found else xxhash.xxh3_64_hexdigest(text.encode())
