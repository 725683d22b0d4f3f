"""Exports one failing case as a folder that needs no nbpkg: its tensors, its limits and `reproduce.py`."""

import json
import math
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from nbpkg.errors import Error, describe
from nbpkg.kernels import reproduce
from nbpkg.kernels.cases import Case, case_at
from nbpkg.kernels.checking.checker import Checker
from nbpkg.kernels.checking.error_model import ELEMENT_MARGIN, Expected
from nbpkg.kernels.checking.execution import OutputMismatch
from nbpkg.kernels.checking.isolation import checking
from nbpkg.kernels.checking.rule import RMS_MARGIN
from nbpkg.kernels.checking.sample import Sample
from nbpkg.kernels.columns import FAILED
from nbpkg.kernels.kernel import Function, compares_with_arguments, tolerance_for
from nbpkg.results.grid import point_name
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.files import PathLike, as_path, atomic_write, check_output, read_prefix
from nbpkg.runtime.float64 import as_real

_SCRIPT, _CASE, _TENSORS = "reproduce.py", "case.json", "case.safetensors"


def export(checker: Checker, point: Mapping[str, Any], folder: PathLike, overwrite: bool) -> Path:
    """Runs a case again, and writes the folder if it still fails."""
    target = as_path(folder)
    case = case_at(checker.kernel, point)
    subject = f"{checker.kernel.name}, seed {checker.seed}, with {point_name(case)}"
    script = Path(reproduce.__file__).read_bytes()
    check_output(target / _SCRIPT, lambda file: file.read_bytes() == script, overwrite=overwrite)
    for name in (_CASE, _TENSORS):
        check_output(
            target / name,
            lambda _: b'"found_with"' in read_prefix(target / _CASE, 2**16),
            overwrite=overwrite,
        )
    saved: dict[str, Tensor] = {}
    with checking(checker, checker.timeout) as check, checker.context():
        row = check(case)
        if row.status not in FAILED:
            raise Error(f"That case's status is now {row.status!r}, so there is no failure to export.")
        try:
            sample = checker.sample(case)
            call = _describe_call(checker, case, sample, saved)
            runs = _runs(checker, case) if row.status == "fail" else []  # an error may be a crash
            results = list(_describe_results(checker, case, sample, runs, saved))
        except Exception as error:
            raise Error(f"That case cannot be exported: {describe(error)}") from error
    description = {
        "case": subject,
        "found": f"{row.status}: {row.message}",
        "found_with": provenance(checker.device, checker.seed),
        "implementation": checker.importable_name or importable_name(checker.implementation),
        "device": checker.device.type,
        "deterministic": checker.deterministic,
        "ignores_other_outputs": bool(checker.used_outputs),
        **call,
        "results": results,
        "complex": [name for name, tensor in saved.items() if tensor.is_complex()],  # saved as pairs of reals
    }
    lines = ",\n".join(
        f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in redact(description).items()
    )
    with (
        atomic_write(target / _SCRIPT) as script_draft,
        atomic_write(target / _TENSORS) as tensors_draft,
        atomic_write(target / _CASE) as case_draft,
    ):
        script_draft.write_bytes(script)
        tensors_draft.write_bytes(save({redact(name): _storable(tensor) for name, tensor in saved.items()}))
        case_draft.write_text(f"{{\n{lines}\n}}\n")
    return target


def _describe_call(checker: Checker, case: Case, sample: Sample, saved: dict[str, Tensor]) -> dict[str, Any]:
    """Describes the call, and adds to `saved` the whole buffer of each tensor that goes into it."""
    on_device = checker.on_device(case, sample)
    inputs = [f"argument {name}" for name in sample.arguments.names]
    incoming = [f"incoming gradient {number}" for number in range(len(on_device.gradients))]
    tensors: dict[str, dict[str, Any]] = {}
    passed = on_device.tensors + on_device.gradients
    for name, tensor, writable in zip(inputs + incoming, passed, on_device.writable, strict=True):
        tensors[name] = {"writable": writable}
        if tensor.storage_offset() == reproduce.HUGE_OFFSET:  # only its own elements are saved
            tensors[name]["huge_strides"] = tensor.stride()
            tensor = tensor.contiguous()
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        fills_storage = tensor.is_contiguous() and count == tensor.numel()
        buffer = tensor if fills_storage else tensor.as_strided([count], [1], 0)
        saved[name] = buffer.detach().to(CPU, copy=True)
        tensors[name]["view"] = [tensor.shape, tensor.stride(), tensor.storage_offset()]
    names = iter(inputs)
    values = {key: _encoded(value, names) for key, value in sample.arguments.values.items()}
    return {
        "arguments": [value for key, value in values.items() if isinstance(key, int)],
        "keywords": {"dict": [[key, value] for key, value in values.items() if isinstance(key, str)]},
        "tensors": tensors,
        "outputs": [each is not None for each in sample.outputs],
        "written": [inputs[index] for index in sample.written],
        "gradients_of": [inputs[index] for index in sample.differentiated or ()],
        "incoming": incoming,
    }


def _encoded(value: Any, names: Iterator[str]) -> Any:
    """Returns an argument as `reproduce.decoded` reads it. Each tensor takes the next name."""
    if isinstance(value, Tensor):
        return {"tensor": next(names)}
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value)  # a subclass, such as an enum or a named tuple, would lose its type
    if kind is complex or (kind is float and not math.isfinite(value)):
        return {kind.__name__: repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encoded(each, names) for each in value]
    if kind in (tuple, torch.Size):
        return {"tuple": _encoded(list(value), names)}
    if kind is dict:
        return {"dict": _encoded([list(pair) for pair in value.items()], names)}
    if kind is slice:
        return {"slice": _encoded([value.start, value.stop, value.step], names)}
    if value is ...:
        return {"ellipsis": None}
    if kind in (torch.dtype, torch.memory_format, torch.layout):
        return {"torch": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": str(value)}
    raise Error(f"an argument is a {kind.__name__}, which cannot be saved as plain data.")


def _runs(checker: Checker, case: Case) -> list[list[Tensor | None]]:
    """Returns the results of two calls. Each gets a new sample, in case it modifies its inputs."""
    runs = []
    with suppress(OutputMismatch):  # then that is the failure, and there are no results to save
        for _ in range(2):
            execution = checker.on_device(case, checker.sample(case)).run(checker.implementation)
            runs.append(execution.results_on_cpu(copy=True))
    return runs


def _describe_results(
    checker: Checker, case: Case, sample: Sample, runs: list[list[Tensor | None]], saved: dict[str, Tensor]
) -> Iterator[dict[str, Any]]:
    """Describes each tensor to compare, and adds to `saved` its expected and its actual value."""
    kernel = checker.kernel
    for number, (spec, expected) in enumerate(
        zip(sample.results, checker.expected(case, sample), strict=True)
    ):
        saved[f"expected: {spec.name}"] = exact = expected.value.resolve_conj()
        got, failure = None, ""
        for run in runs:
            if not failure and (got := run[number]) is not None:
                saved[f"got: {spec.name}"] = got
                failure = checker.judge(sample, spec, got, expected).failure
        has_ties = spec.output in kernel.ties or bool(kernel.ties and sample.differentiated)
        entry = {
            "name": spec.name,
            "shape": None if compares_with_arguments(kernel) else list(exact.shape),
            "dtype": str(spec.dtype),
            "failure": failure,
            "inconclusive": checker.judge(sample, spec, exact.to(spec.dtype), expected).inconclusive,
            "limits": _limits(spec.name, expected, tolerance_for(kernel, spec.dtype), saved),
            "limits_decide": not (has_ties or kernel.compare),  # else a correct result may exceed them
        }
        fits = got is not None and got.shape == exact.shape and got.dtype == spec.dtype
        if failure and fits and not reproduce.check_limits(saved[f"got: {spec.name}"], entry, saved):
            entry |= {"limits": {}, "limits_decide": False}  # limits that miss this failure prove nothing
        yield entry


def _limits(
    name: str, expected: Expected, tolerance: tuple[float, float] | None, saved: dict[str, Tensor]
) -> dict[str, Any]:
    """Returns the limits for `reproduce.check_limits`. Those that are tensors go into `saved`."""
    if tolerance:
        return {"rtol": tolerance[0], "atol": tolerance[1]}
    if expected.refine:
        expected = expected.refine()
    limits: dict[str, Any] = {}
    for part, tensor in [("bound", expected.bound), ("rms_error", expected.rms_error)]:
        if tensor is not None:
            limits[part] = f"{part}: {name}"
            saved[limits[part]] = tensor
    if expected.rms_error is not None:
        limits |= {"max_bias": float(expected.max_bias), "max_rms": RMS_MARGIN, "clamp": ELEMENT_MARGIN}
    return limits


def importable_name(function: Function | None) -> str | None:
    """Returns `module:name` for a function that can be imported by name, unless it is nbpkg's or a notebook's."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if isinstance(owner, type):  # such as the `apply` of an autograd function
        module, name = owner.__module__, f"{owner.__qualname__}.{name}"
    else:
        module = getattr(function, "__module__", None) or "__main__"
    if module.partition(".")[0] in ("__main__", "nbpkg"):
        return None
    for path in (name, getattr(function, "__qualname__", name)):
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{module}:{path}") == function:
                return f"{module}:{path}"
    return None


def _storable(tensor: Tensor) -> Tensor:
    return as_real(tensor).clone(memory_format=torch.contiguous_format)
