"""One operator call of a model, with its arguments, so that it can be run again."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.sample import Arguments
from nbpkg.kernels.columns import Code
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dispatch import arguments_by_name, map_arguments, tensors_in, written_arguments
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact, unit_roundoff

ATTENTION = "aten.scaled_dot_product_attention.default"  # stands for every device's fused kernel
BERNOULLI = "aten.bernoulli_.float"  # fills its input with the mask of an unfused dropout
# These are judged given the mask that they generate. Each takes its input, and then a probability.
DROPOUTS = (
    "aten.native_dropout.default",
    "npu._npu_dropout.default",
    "npu._dropout_with_byte_mask.default",
    BERNOULLI,
)
UPDATE = "update"  # the direction of the calls that clip the gradients and step the optimizer
_RUNNING_STATISTICS = ("running_mean", "running_var")  # batch norms write to these without declaring it
_DROPOUT_OFF = {
    "dropout_p": 0.0,
    "keep_prob": 1.0,
}  # fused attention's arguments, and the values that disable it


class Signature(NamedTuple):
    """What makes a call distinct: everything but the values of its tensors. Each field is a column."""

    operator: str
    shapes: str
    arguments: str
    direction: str


class Skip(NamedTuple):
    """Why a call is not judged."""

    reason: str
    code: str = Code.NOT_JUDGED

    @property
    def row(self) -> Row:
        return Row("inconclusive", f"not judged: {self.reason}", codes=[self.code])


class StepResult(NamedTuple):
    """What a call gave in the step, on the CPU."""

    outputs: list[Any]  # of a backward, its gradients
    overwritten: list[Tensor]
    incoming: list[Tensor]  # the gradients that a backward was given

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in([self.outputs, self.overwritten])


@dataclass
class OperatorCall:
    """The first of the calls that have one signature, or the first that failed. Its tensors are on the CPU.

    Attributes:
        operator: Such as "aten.mm.default", or the name of an autograd Function.
        direction: "forward", "backward" or "update".
        outputs: Meta tensors, or None if the call raised an error.
        used: The indices of the outputs to judge. The others are only saved for backward.
        function: An autograd Function's `apply`, or the torch function that a device implements with one.
        differentiated: If not empty, it is the call's backward that is judged, with respect to these tensors.
        inner: The calls that this backward makes, which have no row of their own.
        result: If set, this is judged, and the call is not run again.
        failure: The row of its result in the step, if that was wrong or could not be checked.
    """

    operator: str
    module: str
    direction: str
    arguments: Arguments
    outputs: list[Tensor | None] | None = None
    used: set[int] = field(default_factory=lambda: {0})
    function: Callable[..., Any] | None = None
    is_torch_function: bool = False  # then it is its own reference
    differentiated: tuple[int, ...] = ()
    inner: dict[Signature, "OperatorCall"] = field(default_factory=dict)
    skip: Skip | None = None
    has_dropout: bool = False
    count: int = 1
    result: StepResult | None = None
    failure: Row | None = None

    @property
    def implementation(self) -> Callable[..., Any]:
        return self.function or pkgutil.resolve_name(f"torch:ops.{self.operator}")

    @property
    def aten_name(self) -> str:
        """Such as "mm" for "aten.mm.default", and empty for an operator that is not torch's own."""
        return self.operator.split(".")[1] if self.operator.startswith("aten.") else ""

    @property
    def judged_outputs(self) -> dict[int, Tensor]:
        """The tensors that the model uses, by their indices among the outputs."""
        return {n: each for n, each in enumerate(self.outputs or ()) if each is not None and n in self.used}

    @property
    def saves_outputs(self) -> bool:
        """Whether it has outputs that only its backward reads."""
        return any(each is not None and n not in self.used for n, each in enumerate(self.outputs or ()))

    @property
    def dtype(self) -> torch.dtype:
        """float64 if it has any, else its coarsest floating dtype, else the dtype of its first tensor."""
        tensors = [*self.arguments.tensors, *self.judged_outputs.values()]
        floats = [each.dtype.to_real() for each in tensors if is_inexact(each)]
        if torch.float64 in floats:
            return torch.float64
        return max(floats, key=unit_roundoff, default=tensors[0].dtype if tensors else torch.float32)

    @property
    def case(self) -> dict[str, Any]:
        """The call as the only case of a Kernel."""
        return {
            "operator": self.operator,
            "shapes": _shapes(self.arguments.values),
            "dtype": dtype_name(self.dtype) if dtype_name(self.dtype) in FLOAT_TYPES else "float32",
            "direction": "backward" if self.differentiated else "forward",
            "layout": "recorded",
            "grad_layout": "contiguous",
        }

    def args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.arguments.call(lambda *args, **kwargs: (args, kwargs))

    def by_name(self) -> dict[str, Any]:
        """Returns an operator's arguments by name, with defaults filled in."""
        return arguments_by_name(self.implementation, *self.args_and_kwargs())

    @property
    def overwritten(self) -> list[int | str]:
        """The positions and keywords of the arguments that it writes to."""
        if self.function:
            return []
        declared = written_arguments(self.implementation)
        return [
            key
            for number, name in enumerate(self.by_name())
            if number in declared or (name in _RUNNING_STATISTICS and "backward" not in self.operator)
            for key in (number, name)
            if isinstance(self.arguments.values.get(key), Tensor | list)
        ]

    def switch_dropout_off(self) -> None:
        """Disables a fused attention's dropout, since its mask cannot be read."""
        values, names = self.arguments.values, list(self.by_name())
        for key in values:
            name = names[key] if isinstance(key, int) else key
            if name in _DROPOUT_OFF and values[key] != _DROPOUT_OFF[name]:
                values[key], self.has_dropout = _DROPOUT_OFF[name], True


def signature_of(operator: str, values: dict[Any, Any], direction: str) -> Signature:
    """Returns the signature of a call, given its arguments by position and keyword."""

    def show(value: Tensor | torch.device) -> _Unquoted:
        if isinstance(value, torch.device):
            return _Unquoted("the device")
        strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
        offset = " at an offset" if value.storage_offset() else ""
        return _Unquoted(dtype_name(value.dtype) + strides + offset)

    shown = map_arguments(torch.device, show, map_arguments(Tensor, show, values))
    texts = (repr(value) if isinstance(key, int) else f"{key}={value!r}" for key, value in shown.items())
    return Signature(operator, _shapes(values), ", ".join(texts), direction)


def _shapes(values: Any) -> str:
    return ", ".join("×".join(map(str, each.shape)) or "scalar" for each in tensors_in(values))


class _Unquoted(str):
    def __repr__(self) -> str:
        return str(self)
