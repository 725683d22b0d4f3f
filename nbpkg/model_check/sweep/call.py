"""One operator call of a model, kept so that it can be made again."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbpkg.kernels.checking.arguments import Arguments, is_inexact
from nbpkg.kernels.checking.bounds import roundoff
from nbpkg.kernels.checking.operations import mapped, tensors_in
from nbpkg.kernels.columns import Code
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.private import by_name

# What tells one call from another: its operator, its shapes, the rest of its arguments, and its direction.
Identity = tuple[str, str, str, str]
_DROPOUT_OFF = {"dropout_p": 0.0, "keep_prob": 1.0}  # in the arguments of fused attention


class Skip(NamedTuple):
    """Why a call is not judged."""

    why: str
    code: str = Code.NOT_JUDGED


@dataclass
class Call:
    """The first of the calls that are alike but for their values. Its tensors lie on the CPU."""

    operator: str  # as in "aten.mm.default", or the name of an autograd Function
    module: str
    direction: str  # the pass of the step that it belongs to
    arguments: Arguments
    outputs: list[Tensor | None] | None = None  # with no data. None if the call raised
    # The outputs to judge. The rest are kept for backward.
    used: set[int] = field(default_factory=lambda: {0})
    function: Callable[..., Any] | None = None  # an autograd Function's `apply`
    differentiated: tuple[int, ...] = ()  # if any, it stands for its own backward, to these of its tensors
    inner: dict[Identity, "Call"] = field(default_factory=dict)  # that backward's calls which have no row
    not_judged: Skip | None = None
    is_random: bool = False
    is_torch_function: bool = False  # whether `function` is one of torch's, and so its own reference
    count: int = 1

    @property
    def implementation(self) -> Callable[..., Any]:
        return self.function or pkgutil.resolve_name(self.importable_name)

    @property
    def importable_name(self) -> str:
        return f"torch:ops.{self.operator}"

    @property
    def judged_outputs(self) -> dict[int, Tensor]:
        """The tensors that the model uses, by their numbers among the outputs."""
        return {n: each for n, each in enumerate(self.outputs or ()) if each is not None and n in self.used}

    @property
    def keeps_outputs(self) -> bool:
        """Whether it has outputs that only its backward reads."""
        return any(each is not None and n not in self.used for n, each in enumerate(self.outputs or ()))

    @property
    def has_zeros(self) -> bool:
        """Whether an operand is all zeros, as a fresh adapter's weight is. Many wrong kernels are right on those."""
        return any(map(is_all_zeros, self.arguments.tensors))

    @property
    def is_torchs(self) -> bool:
        return self.operator.startswith("aten.")

    @property
    def aten_name(self) -> str:
        """Such as "mm" for "aten.mm.default", and empty for what is not one of torch's operators."""
        return self.operator.split(".")[1] if self.is_torchs else ""

    @property
    def dtype(self) -> torch.dtype:
        """float64 if it has any, and else its coarsest floating type, or the type of its first tensor."""
        tensors = [*self.arguments.tensors, *self.judged_outputs.values()]
        floats = [each.dtype.to_real() for each in tensors if is_inexact(each)]
        if torch.float64 in floats:
            return torch.float64
        return max(floats, key=roundoff) if floats else next((each.dtype for each in tensors), torch.float32)

    @property
    def case(self) -> dict[str, Any]:
        """Its values on the axes of a Kernel of its own."""
        return {
            "operator": self.operator,
            "shapes": shapes_of(self.arguments.values),
            "dtype": dtype_name(self.dtype) if dtype_name(self.dtype) in FLOAT_TYPES else "float32",
            "direction": "backward" if self.differentiated else "forward",
            "layout": "recorded",
            "grad_layout": "contiguous",
        }

    def named(self) -> dict[str, Any]:
        """Returns an operator's arguments by name, with the defaults of those that were left out."""
        return self.arguments.give_to(lambda *args, **kwargs: by_name(self.implementation, args, kwargs))

    def switch_dropout_off(self) -> None:
        """Has a fused attention judged without its dropout, whose mask cannot be seen."""
        values, names = self.arguments.values, list(self.named())
        for key in values:
            name = names[key] if isinstance(key, int) else key
            if name in _DROPOUT_OFF and values[key] != _DROPOUT_OFF[name]:
                values[key], self.is_random = _DROPOUT_OFF[name], True


def is_all_zeros(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.numel() > 0 and not tensor.any()


def shapes_of(values: Any) -> str:
    return ", ".join("×".join(map(str, each.shape)) or "scalar" for each in tensors_in(values))


def described(arguments: Arguments) -> str:
    """Returns all of a call's arguments but their shapes and their values."""

    def tensor(each: Tensor) -> _Shown:
        strides = "" if each.is_contiguous() else f" with strides {each.stride()}"
        return _Shown(dtype_name(each.dtype) + strides + (" at an offset" if each.storage_offset() else ""))

    values = mapped(torch.device, lambda _: _Shown("the device"), mapped(Tensor, tensor, arguments.values))
    return ", ".join(
        repr(value) if isinstance(key, int) else f"{key}={value!r}" for key, value in values.items()
    )


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)
