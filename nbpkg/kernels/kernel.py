"""What it takes to check an operator."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from nbpkg.errors import Error
from nbpkg.runtime.dtypes import dtype_name

Function = Callable[..., Any]
GRADIENT = "gradient"  # among the arguments that are overwritten, the incoming gradient


@dataclass(frozen=True)
class Kernel:
    """An operator, as `sweep` needs to know it.

    Attributes:
        name: Its name in results.
        inputs: From the axes that it names to the operator's arguments, on the CPU: a tuple, or a dict of keyword
            arguments. An argument may be a list of tensors. It may draw from the global generators, which are
            seeded for each case. Floating tensors are cast to the case's dtype.
        reference: The operator in torch, or for forward alone in NumPy. It runs in float64 on the CPU.
        axes: The values worth checking on each axis, the plain default first. `dtype`, `direction`, `layout`
            and `grad_layout` come by themselves, unless they are given here.
        backends: Implementations by name.
        differentiable: The arguments that get a gradient, by position or keyword. By default, every floating tensor.
        corners: Grids that the acceptance grid should include too.
        backward_sums: A shortcut for an operator whose backward only adds up incoming gradients. From
            `(gradient, *arguments)` to float64 `(sums, sums of magnitudes, counts)`.
        directions: `["forward"]` for an operator that has no backward.
        keywords: The names under which the last arguments of `inputs` are passed.
        argument_dtypes: The arguments whose dtype is not the case's, as in `{1: "float32"}`.
        output_dtypes: The outputs whose dtype is not the case's, by position.
        overwrites: The arguments that the operator may write to, and "gradient" if backward may write to the
            incoming one. Those that the reference writes to as well are compared, like outputs.
        ties: For an output of indices, by position, a function from `(indices, *arguments)` to the values that
            they choose. Other indices than the reference's are right if they choose the same.
        tolerance: `(rtol, atol)` for floating results, in place of the pass rule. Or such a pair for each dtype of
            result that is to have one, as in `{"int8": (0, 1)}`.
        compare: A function of `(got, expected)`, in place of the pass rule. It returns False, or raises an
            AssertionError, for a wrong result. `torch.testing.assert_close` will do.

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
    compare: Callable[[torch.Tensor, torch.Tensor], Any] | None = None

    def __post_init__(self) -> None:
        for part in ("inputs", "reference"):
            if not callable(getattr(self, part)):
                raise Error(f"Kernel {self.name!r}: `{part}` must be a function.")
        if not isinstance(self.axes, Mapping):
            raise Error(
                f"Kernel {self.name!r}: `axes` must map names to values, as in {{'rows': [4, 1, 33]}}."
            )
        for part in ("directions", "keywords", "overwrites"):
            if not isinstance(getattr(self, part), list | tuple):
                raise Error(f"Kernel {self.name!r}: `{part}` must be a list, not {getattr(self, part)!r}.")
        if not self.directions or set(self.directions) - {"forward", "backward"}:
            raise Error(f"Kernel {self.name!r}: `directions` must hold 'forward', 'backward' or both.")
        for part in ("argument_dtypes", "output_dtypes", "ties"):
            if not isinstance(getattr(self, part), Mapping):
                raise Error(f"Kernel {self.name!r}: `{part}` must be a dict whose keys are positions.")
        for dtype in [*self.argument_dtypes.values(), *self.output_dtypes.values()]:
            stated_dtype(dtype)
        if self.compare is not None and not callable(self.compare):
            raise Error(f"Kernel {self.name!r}: `compare` must be a function of `(got, expected)`.")
        pairs = self.tolerance.values() if isinstance(self.tolerance, Mapping) else [self.tolerance]
        if self.tolerance is not None and not all(map(_is_tolerance, pairs)):
            raise Error(f"Kernel {self.name!r}: a `tolerance` is (rtol, atol), two numbers of 0 or more.")

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, axes={list(self.axes)})"


def stated_dtype(stated: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, dtype_name(stated), None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"{stated!r} is not a dtype.")
    return dtype


def _is_tolerance(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(each, int | float) and each >= 0 for each in pair)


def default_backend(names: Mapping[str, Any], device: torch.device) -> str:
    """Returns the back end made for this kind of device if it is installed, else the first."""
    made_for = {"cpu": ["cpu"], "cuda": ["triton"], "npu": ["mx_driving", "torch_npu"]}
    for name in made_for.get(device.type, []):
        package = getattr(names.get(name), "requires", None if name == "cpu" else name)
        if name in names and (package is None or installed(package)):
            return name
    return next(iter(names))


def installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None
