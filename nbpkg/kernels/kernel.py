"""`nbpkg.Kernel`, which describes an operator to check, and the list of built-in ones."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from nbpkg.errors import Error, suggest
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact

Function = Callable[..., Any]
GRADIENT = "gradient"  # in `overwrites`, the incoming gradient
# The module of each, under `ops`. A saved sweep identifies a built-in's functions by module and name.
BUILT_IN = {
    "group_points": "group_points.record",
    "three_interpolate": "three_interpolate",
    "scatter_max": "scatter_max",
    "multi_scale_deformable_attn": "multi_scale_deformable_attn",
    "rms_norm": "rms_norm",
    "swiglu": "swiglu",
    "rotary": "rotary",
    "attention": "attention",
    "cross_entropy": "cross_entropy",
}


@dataclass(frozen=True)
class Kernel:
    """Describes an operator for `sweep`.

    Attributes:
        name: Its name in results.
        inputs: A function that takes axes by name and returns the operator's arguments on the CPU: a tuple, or a
            dict of keyword arguments. An argument may be a list of tensors. It may use the global RNGs, which are
            seeded for each case. Floating-point tensors are cast to the case's dtype.
        reference: The operator in torch, or in NumPy if only forward is checked. It runs in float64 on the CPU.
        axes: The values to check on each axis, with the default first. `dtype`, `direction`, `layout` and
            `grad_layout` are added automatically, unless they are given here.
        backends: Implementations by name.
        differentiable: The arguments that get a gradient, by position or keyword. By default, all float tensors.
        corners: Extra grids to include in the acceptance grid.
        backward_sums: A shortcut for an operator whose backward only sums incoming gradients: a function from
            `(gradient, *arguments)` to float64 `(sums, sums of magnitudes, counts)`.
        directions: `["forward"]` for an operator that has no backward.
        keywords: The names under which the last arguments of `inputs` are passed.
        argument_dtypes: The arguments whose dtype is not the case's, as in `{1: "float32"}`.
        output_dtypes: The outputs whose dtype is not the case's, by position.
        overwrites: The arguments that the operator may write to, and "gradient" if backward may write to the
            incoming one. Those that the reference also writes to are compared, like outputs.
        ties: For an output of indices, by position, a function from `(indices, *arguments)` to the values that
            they select. Indices that differ from the reference's are correct if they select the same values.
        tolerance: `(rtol, atol)` for floating-point results, instead of the pass rule. Or one pair for each
            result dtype that needs it, as in `{"int8": (0, 1)}`.
        compare: A function of `(got, expected)`, instead of the pass rule. For a wrong result it returns False or
            raises an AssertionError, as `torch.testing.assert_close` does. A function of
            `(got, expected, *arguments)` can accept any valid result, even one of another shape.

    Example:
        >>> double = nbpkg.Kernel(
        ...     "double", inputs=lambda n: torch.randn(n), reference=lambda x: 2 * x, axes={"n": [8, 1]}
        ... )
        >>> nbpkg.sweep(double, implementation=lambda x: x + x, grid={"n": [1, 33]}).ok
        True
    """

    name: str
    _: KW_ONLY
    inputs: Function
    reference: Function
    axes: Mapping[str, Sequence[Any]]
    backends: Mapping[str, Function] = field(default_factory=dict)
    differentiable: Sequence[int | str] | None = None
    corners: Sequence[Mapping[str, Any]] = ()
    backward_sums: Function | None = None
    directions: Sequence[str] = ("forward", "backward")
    keywords: Sequence[str] = ()
    argument_dtypes: Mapping[Any, str | torch.dtype] = field(default_factory=dict)
    output_dtypes: Mapping[int, str | torch.dtype] = field(default_factory=dict)
    overwrites: Sequence[int | str] = ()
    ties: Mapping[int, Function] = field(default_factory=dict)
    tolerance: tuple[float, float] | Mapping[Any, tuple[float, float]] | None = None
    compare: Function | None = None

    def __post_init__(self) -> None:
        for name in ("inputs", "reference"):
            if not callable(getattr(self, name)):
                raise Error(f"Kernel {self.name!r}: `{name}` must be a function.")
        if not isinstance(self.axes, Mapping):
            raise Error(
                f"Kernel {self.name!r}: `axes` must map names to values, as in {{'rows': [4, 1, 33]}}."
            )
        for name in ("directions", "keywords", "overwrites"):
            if not isinstance(getattr(self, name), list | tuple):
                raise Error(f"Kernel {self.name!r}: `{name}` must be a list, not {getattr(self, name)!r}.")
        if not self.directions or set(self.directions) - {"forward", "backward"}:
            raise Error(f"Kernel {self.name!r}: `directions` must hold 'forward', 'backward' or both.")
        for name in ("argument_dtypes", "output_dtypes", "ties"):
            if not isinstance(getattr(self, name), Mapping):
                raise Error(f"Kernel {self.name!r}: `{name}` must be a dict whose keys are positions.")
        for dtype in [*self.argument_dtypes.values(), *self.output_dtypes.values()]:
            parse_dtype(dtype)
        if self.compare is not None and not callable(self.compare):
            raise Error(f"Kernel {self.name!r}: `compare` must be a function of `(got, expected)`.")
        pairs = self.tolerance.values() if isinstance(self.tolerance, Mapping) else [self.tolerance]
        if self.tolerance is not None and not all(map(_is_tolerance, pairs)):
            raise Error(f"Kernel {self.name!r}: a `tolerance` is (rtol, atol), two numbers of 0 or more.")

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, axes={list(self.axes)})"


def find_kernel(kernel: str | Kernel) -> Kernel:
    """Returns the built-in kernel of this name, or a Kernel unchanged."""
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, str) or kernel not in BUILT_IN:
        raise Error(f"{kernel!r} is neither a Kernel nor a built-in one. {suggest(kernel, BUILT_IN)}")
    return pkgutil.resolve_name(f"nbpkg.kernels.ops.{BUILT_IN[kernel]}:KERNEL")


def parse_dtype(name: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, dtype_name(name), None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{name!r} is not a dtype.")
    return dtype


def tolerance_for(kernel: Kernel, dtype: torch.dtype) -> tuple[float, float] | None:
    """Returns the kernel's (rtol, atol) for a result of this dtype, if it has one."""
    if isinstance(kernel.tolerance, Mapping):
        return {dtype_name(name): pair for name, pair in kernel.tolerance.items()}.get(dtype_name(dtype))
    return kernel.tolerance if is_inexact(dtype) else None


def compares_with_arguments(kernel: Kernel) -> bool:
    """Returns whether the kernel's `compare` asks for more than `(got, expected)`."""
    try:
        others = list(inspect.signature(kernel.compare).parameters.values())[2:]  # type: ignore[arg-type]
    except (TypeError, ValueError):  # there is none, or it is compiled code
        return False
    return any(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in others)


def _is_tolerance(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(each, int | float) and each >= 0 for each in pair)


def default_backend(names: Mapping[str, Any], device: torch.device) -> str:
    """Returns the backend for this type of device if it is installed, and otherwise the first."""
    preferred = {"cpu": ["cpu"], "cuda": ["triton"], "npu": ["mx_driving", "torch_npu"]}
    for name in preferred.get(device.type, []):
        package = getattr(names.get(name), "requires", None if name == "cpu" else name)
        if name in names and (package is None or installed(package)):
            return name
    return next(iter(names))


def installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None
