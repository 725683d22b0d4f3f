"""Telling whether two machines hold the same weights and the same batch, even in different dtypes."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from nbpkg.model_check.precision.dtypes import HALVES, MASKED, coarsest, is_inexact, unit
from nbpkg.model_check.precision.plain import checksum_of, plain_values
from nbpkg.model_check.precision.sketch import real, sketch
from nbpkg.model_check.precision.taps import unobserved
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.batch import Batch

_SUMS = 16


class Print(TypedDict):
    """Stands for one tensor."""

    shape: list[int]
    dtype: str
    trained: bool
    checksum: str | None  # of whole numbers
    norm: float
    sums: dict[str, list[float]]  # of floating ones, as they would be after a cast to each dtype


class Fingerprints(TypedDict):
    """Stands for all that a step starts from."""

    parameters: dict[str, Print]
    buffers: dict[str, Print]
    batch: dict[str, Print]
    arguments: dict[str, str]  # what the batch holds besides tensors


@unobserved()
def fingerprints(model: nn.Module, batch: Batch) -> Fingerprints:
    return {
        "parameters": {name: _print(tensor) for name, tensor in model.named_parameters()},
        "buffers": {name: _print(tensor) for name, tensor in nn.Module.named_buffers(model)},
        "batch": {name: _print(tensor) for name, tensor in batch.tensors().items()},
        "arguments": plain_values(batch.args + batch.targets, batch.kwargs),
    }


def other_weights(here: Fingerprints, there: Fingerprints) -> list[str]:
    """Returns a phrase for each weight that differs. A buffer may be missing, as versions of a model drop some."""
    shared = [name for name in here["buffers"] if name in there["buffers"]]
    buffers = ({name: side["buffers"][name] for name in shared} for side in (here, there))
    return _differences(here["parameters"], there["parameters"]) + _differences(*buffers)


def other_batch(here: Fingerprints, there: Fingerprints) -> list[str]:
    """Returns a phrase for each part of the batch that differs."""
    found = _differences(here["batch"], there["batch"])
    for name in here["arguments"] | there["arguments"]:
        own, theirs = (side["arguments"].get(name, "not given") for side in (here, there))
        if checksum_of(own) != checksum_of(theirs):
            found.append(f"{name} is {own}, and was {theirs}")
    return found


def _print(tensor: Tensor) -> Print:
    values = real(tensor).cpu()
    found: Print = {
        "shape": list(tensor.shape),
        "dtype": dtype_name(values.dtype),
        "trained": tensor.requires_grad,
        "checksum": None,
        "norm": 0.0,
        "sums": {},
    }
    if not is_inexact(values):
        found["checksum"] = xxhash.xxh3_64_hexdigest(values.long().contiguous().numpy().tobytes())
        return found
    for dtype in (*HALVES, torch.float32):
        cast = values.to(dtype).to(torch.float32, copy=True)
        cast.masked_fill_(cast <= MASKED, -1).nan_to_num_(2, 1)  # a mask's number changes with the dtype
        sums = sketch(cast)
        found["sums"][dtype_name(dtype)] = (sums @ _signs()[: len(sums)]).tolist()
        found["norm"] = float(sums.norm())
    return found


def _differences(here: Mapping[str, Print], there: Mapping[str, Print]) -> list[str]:
    found = [f"{name} is missing" for name in there if name not in here]
    for name, own in here.items():
        if name not in there:
            found.append(f"{name} is not in the recording")
        elif own["shape"] != there[name]["shape"]:
            found.append(f"{name} has the shape {tuple(own['shape'])}, and had {tuple(there[name]['shape'])}")
        elif not _same_values(own, there[name]):
            found.append(f"{name} has other values")
        elif own["trained"] != there[name]["trained"]:
            found.append(f"{name} takes a gradient only {'here' if own['trained'] else 'in the recording'}")
    return found


def _same_values(one: Print, other: Print) -> bool:
    """Compares two tensors in the coarser of their dtypes, where a cast of the finer gives the other exactly.

    The last bits of float32 may differ, as they do when two machines compute a table.
    """
    if one["checksum"] or other["checksum"]:
        return one["checksum"] == other["checksum"]
    dtypes = {FLOAT_TYPES.get(each["dtype"], torch.float32) for each in (one, other)}
    dtype = coarsest([*dtypes, torch.float32])
    if dtypes == set(HALVES):  # each was rounded in its own way, and float16 loses the smallest values
        underflow = 2**-24 * math.sqrt(math.prod(one["shape"]))
        allowed = 3 * unit(dtype) * one["norm"] + underflow
    else:
        allowed = one["norm"] * (unit(dtype) / 8 if dtype in HALVES else unit(dtype))
    return math.dist(one["sums"][dtype_name(dtype)], other["sums"][dtype_name(dtype)]) <= allowed


@cache
def _signs() -> Any:
    """Returns what folds a sketch into a few sums, and keeps distances."""
    return torch.from_numpy(np.random.RandomState(1).randint(2, size=(1021, _SUMS)) * 2.0 - 1) / _SUMS**0.5
