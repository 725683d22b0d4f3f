"""Fingerprints that tell whether two machines have the same weights and batch, even in different dtypes.

Saved recordings hold them, so their keys and values must never change.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Number
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from nbpkg.errors import Error
from nbpkg.model_check.precision.difference import (
    MASKED,
    SKETCH_LENGTH,
    coarsest,
    dense_real,
    random_signs,
    rounding_error,
    sketch,
)
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import listed
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import HALVES, is_inexact
from nbpkg.runtime.private import unobserved
from nbpkg.runtime.tensor_store import checksum, raw_bytes
from nbpkg.step.batch import Batch

OPAQUE = "an object"  # stands for an argument whose content is not compared
_SUMS = 16
_MAX_TEXT, _MAX_DEPTH = 60, 6


class Fingerprint(TypedDict):
    """Summarizes one tensor."""

    shape: list[int]
    dtype: str
    trained: bool
    checksum: str | None  # of an integer tensor
    norm: float
    sums: dict[str, list[float]]  # random projections of a floating tensor, after a cast to each dtype


class Fingerprints(TypedDict):
    """Summarizes everything that a step starts from."""

    parameters: dict[str, Fingerprint]
    buffers: dict[str, Fingerprint]
    batch: dict[str, Fingerprint]
    arguments: dict[str, str]  # what the batch holds besides tensors


@unobserved()
def fingerprints(model: nn.Module, batch: Batch) -> Fingerprints:
    return {
        "parameters": {name: _fingerprint(tensor) for name, tensor in model.named_parameters()},
        "buffers": {name: _fingerprint(tensor) for name, tensor in nn.Module.named_buffers(model)},
        "batch": {name: _fingerprint(tensor) for name, tensor in batch.tensors().items()},
        "arguments": non_tensor_arguments(batch.args + batch.targets, batch.kwargs),
    }


def check_fingerprints(here: Fingerprints, there: Fingerprints) -> None:
    """Raises an error that names the differences, unless the weights and the batch are the recorded ones."""
    shared = [name for name in here["buffers"] if name in there["buffers"]]  # versions of a model drop some
    buffers = ({name: side["buffers"][name] for name in shared} for side in (here, there))
    weights = [
        *_mismatches(*_without_rearranged(here["parameters"], there["parameters"])),
        *_mismatches(*buffers),
    ]
    batch = [*_mismatches(here["batch"], there["batch"])]
    for name in here["arguments"] | there["arguments"]:
        ours, theirs = (side["arguments"].get(name, "not given") for side in (here, there))
        if _text_checksum(ours) != _text_checksum(theirs):
            batch.append(f"{name} is {ours}, and was {theirs}")
    if problems := [
        f"The recording was made with {what}: {listed(found, between='; ')}."
        for what, found in [("other weights", weights), ("another batch", batch)]
        if found
    ]:
        advice = "Nothing was compared. Copy them between the machines: a seed may not give the same values."
        hint = ["A buffer that no checkpoint holds may be computed or cast differently."] * bool(weights)
        raise Error(" ".join([*problems, advice, *hint]))


def find_tensor(wanted: Fingerprint, tensors: Iterable[Tensor]) -> Tensor | None:
    """Returns the first of `tensors` that has this fingerprint."""
    for tensor in tensors:
        is_alike = list(tensor.shape) == wanted["shape"] and dtype_name(tensor.dtype) == wanted["dtype"]
        if is_alike and _same_values(_fingerprint(tensor), wanted):
            return tensor.requires_grad_(wanted["trained"])
    return None


def _without_rearranged(*sides: dict[str, Fingerprint]) -> tuple[dict[str, Fingerprint], ...]:
    """Leaves out the parameters that only one side has, if both have as many elements in those, as after a fusion."""
    shared = sides[0].keys() & sides[1].keys()
    sizes = {sum(math.prod(side[name]["shape"]) for name in side.keys() - shared) for side in sides}
    return tuple({name: side[name] for name in side if name in shared or len(sizes) > 1} for side in sides)


def _fingerprint(tensor: Tensor) -> Fingerprint:
    values = dense_real(tensor).cpu()
    found: Fingerprint = {
        "shape": list(tensor.shape),
        "dtype": dtype_name(values.dtype),
        "trained": tensor.requires_grad,
        "checksum": None,
        "norm": 0.0,
        "sums": {},
    }
    if not is_inexact(values):
        found["checksum"] = checksum("", raw_bytes(values.long()))
        return found
    projection = random_signs(1, SKETCH_LENGTH, _SUMS) / _SUMS**0.5  # scaled so that it keeps distances
    for dtype in (*HALVES, torch.float32):
        cast = values.to(dtype).to(torch.float32, copy=True)
        cast.masked_fill_(cast <= MASKED, -1).nan_to_num_(2, 1)  # a mask's fill value depends on the dtype
        sums = sketch(cast)
        found["sums"][dtype_name(dtype)] = (sums @ projection[: len(sums)]).tolist()
        found["norm"] = float(sums.norm())
    return found


def _mismatches(here: Mapping[str, Fingerprint], there: Mapping[str, Fingerprint]) -> Iterator[str]:
    yield from (f"{name} is missing" for name in there if name not in here)
    for name, ours in here.items():
        if name not in there:
            yield f"{name} is not in the recording"
        elif ours["shape"] != there[name]["shape"]:
            yield f"{name} has the shape {tuple(ours['shape'])}, and had {tuple(there[name]['shape'])}"
        elif not _same_values(ours, there[name]):
            yield f"{name} has other values{_how_far(ours, there[name])}"
        elif ours["trained"] != there[name]["trained"]:
            yield f"{name} requires a gradient only {'here' if ours['trained'] else 'in the recording'}"


def _how_far(ours: Fingerprint, theirs: Fingerprint) -> str:
    if not (ours["sums"] and theirs["sums"] and theirs["norm"]):
        return ""
    distance = math.dist(ours["sums"]["float32"], theirs["sums"]["float32"]) / theirs["norm"]
    return f", about {float(f'{100 * distance:.1g}'):g}% apart"


def _same_values(one: Fingerprint, other: Fingerprint) -> bool:
    """Compares two tensors in the coarser of their dtypes, where a cast of the finer gives the other exactly.

    The last bits of float32 may differ, as they do when two machines compute a table.
    """
    if one["checksum"] or other["checksum"]:
        return one["checksum"] == other["checksum"]
    dtypes = {FLOAT_TYPES.get(each["dtype"], torch.float32) for each in (one, other)}
    dtype = coarsest([*dtypes, torch.float32])
    allowed = one["norm"] * rounding_error(dtype)
    if dtypes == set(HALVES):  # each was rounded in its own way, and float16 loses the smallest values
        allowed = 3 * allowed + 2**-24 * math.sqrt(math.prod(one["shape"]))
    elif dtype in HALVES:
        allowed /= 8
    return math.dist(one["sums"][dtype_name(dtype)], other["sums"][dtype_name(dtype)]) <= allowed


def non_tensor_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Returns each as text, under a name such as `inputs['use_cache']`. Dtypes and devices are left out."""
    found: dict[str, str] = {}

    def visit(name: str, value: Any, depth: int) -> None:
        if value is None or isinstance(value, Tensor | torch.dtype | torch.device):
            return
        if isinstance(value, np.ndarray | np.generic):
            found[name] = _shortened(repr(value.tolist()))
        elif isinstance(value, Number | str | bytes | Enum):
            found[name] = _shortened(repr(value))
        elif depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{name}[{key!r}]", each, depth + 1)
        elif depth < _MAX_DEPTH and is_dataclass(value) and not isinstance(value, type):
            for field in fields(value):
                visit(f"{name}.{field.name}", getattr(value, field.name, None), depth + 1)
        else:
            found[name] = OPAQUE

    visit("inputs", {**dict(enumerate(args)), **kwargs}, 0)  # type: ignore[dict-item]
    return found


def _shortened(text: str) -> str:
    """Redacts and truncates a value's text. If that changes it, a checksum of the whole is appended."""
    shown = redact(text)[:_MAX_TEXT]
    return text if shown == text else f"{shown}… (checksum {_text_checksum(text)})"


def _text_checksum(text: str) -> str:
    """Returns the same for a value's text and for its shortened form."""
    found = re.search(r"… \(checksum (\w{16})\)$", text)
    return found[1] if found else checksum(text)
