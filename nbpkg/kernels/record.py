"""What it takes to check an operator."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from nbpkg.errors import Error

Function = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    """An operator, as `sweep` needs to know it.

    Attributes:
        name: Its name in results.
        inputs: From the axes that it names to the operator's arguments, on the CPU. It may draw from the
            global generators, which are seeded for each case. Floating tensors are cast to the case's dtype.
        reference: The operator in plain, differentiable torch. It runs in float64 on the CPU, and the error
            that each element may have is derived from the operations that it performs.
        axes: The values worth checking on each axis, the plain default first. `dtype`, `direction`, `layout`
            and `grad_layout` come by themselves, unless they are given here.
        backends: Implementations by name.
        differentiable: The positions of the arguments that get a gradient. By default, every floating tensor.
        corners: Grids that the acceptance grid should include too.
        backward_sums: A shortcut for an operator whose backward only adds up incoming gradients. From
            `(gradient, *arguments)` to float64 `(sums, sums of magnitudes, counts)`.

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
    differentiable: Sequence[int] | None = None
    corners: Sequence[Mapping[str, Any]] = ()
    backward_sums: Function | None = None

    def __post_init__(self) -> None:
        for part in ("inputs", "reference"):
            if not callable(getattr(self, part)):
                raise Error(f"Kernel {self.name!r}: `{part}` must be a function.")
        if not isinstance(self.axes, Mapping):
            raise Error(
                f"Kernel {self.name!r}: `axes` must map names to values, as in {{'rows': [4, 1, 33]}}."
            )

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, axes={list(self.axes)})"


def default_backend(names: Mapping[str, Any], device: torch.device) -> str:
    """Returns the back end made for this kind of device if it is installed, else the first."""
    best = {"cpu": "cpu", "cuda": "triton", "npu": "mx_driving"}.get(device.type, "")
    if best in names and (best == "cpu" or installed(best)):
        return best
    return next(iter(names))


def installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None
