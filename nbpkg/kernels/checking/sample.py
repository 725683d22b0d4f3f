"""Builds the inputs of one case, and works out which results it must produce."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case, identity
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.inputs import VALUES, random_period, random_tensor, repeated, with_layout
from nbpkg.kernels.kernel import GRADIENT, Function, Kernel, parse_dtype
from nbpkg.results.display import size
from nbpkg.runtime import devices
from nbpkg.runtime.devices import CPU, FLOAT_TYPES
from nbpkg.runtime.float64 import Float64Mode, float64_by_default, float64_dtype, is_inexact, with_precision
from nbpkg.runtime.private import is_zero_tensor, tree_leaves, tree_map_only
from nbpkg.runtime.rng import seed_everything

Key = int | str  # an argument's position or keyword
T = TypeVar("T")


class ReferenceFailure(Error):
    """The reference raised an exception, which says nothing about the kernel."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"The reference fails: {describe(cause)}")


@dataclass(frozen=True)
class Arguments:
    """The arguments of an operator call. Tensors may be nested in lists, tuples and dicts."""

    values: dict[Key, Any]

    def call(self, function: Function, *first: Any) -> Any:
        positional = [value for key, value in self.values.items() if isinstance(key, int)]
        keywords = {key: value for key, value in self.values.items() if isinstance(key, str)}
        return function(*first, *positional, **keywords)

    def _leaves(self) -> Iterator[tuple[Key, Tensor]]:
        for key, value in self.values.items():
            yield from ((key, leaf) for leaf in tree_leaves(value) if isinstance(leaf, Tensor))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._leaves()]

    @property
    def names(self) -> list[str]:
        """A name for each tensor, such as `0`, `bias`, or `1[2]` for one in a list."""
        keys = [key for key, _ in self._leaves()]
        return [
            f"{key}[{keys[:index].count(key)}]" if keys.count(key) > 1 else str(key)
            for index, key in enumerate(keys)
        ]

    def positions(self, keys: Collection[Key]) -> list[int]:
        """Returns the indices in `tensors` of the tensors in these arguments."""
        count = len(self.values)
        chosen = [key for n, key in enumerate(self.values) if key in keys or n in keys or n - count in keys]
        return [index for index, (key, _) in enumerate(self._leaves()) if key in chosen]

    def with_tensors(self, tensors: list[Tensor]) -> "Arguments":
        """Returns the same arguments with their tensors replaced, in order."""
        others = iter(tensors)
        return Arguments(tree_map_only(Tensor, lambda _: next(others), self.values))


class ResultSpec(NamedTuple):
    """One of the tensors that a case compares: an output, an overwritten argument or a gradient."""

    name: str
    dtype: torch.dtype
    output: int | None = None  # its index, if it is an output
    before: Tensor | None = None  # its value before the call, if it is an overwritten argument


@dataclass(frozen=True)
class Sample:
    """The inputs of one case, on the CPU. Indices refer to `arguments.tensors`."""

    arguments: Arguments
    outputs: list[Tensor | None]  # meta tensors with the required shapes and dtypes
    written: list[int]  # the tensors that the reference writes results into
    differentiated: list[int] | None  # the tensors that get a gradient, or None in a forward case
    periods: list[
        Tensor
    ]  # in a backward case, each float output's incoming gradient or the values it repeats

    @property
    def gradients(self) -> list[Tensor]:
        """New tensors with the incoming gradients. A sample does not keep them, since they can be large."""
        floats = (each for each in self.outputs if each is not None and is_inexact(each))
        return [repeated(period, each.shape) for period, each in zip(self.periods, floats, strict=False)]

    @property
    def results(self) -> list[ResultSpec]:
        names, tensors = self.arguments.names, self.arguments.tensors
        if self.differentiated is not None:
            only = len(self.differentiated) == 1
            return [
                ResultSpec("the gradient" if only else f"gradient {names[index]}", tensors[index].dtype)
                for index in self.differentiated
            ]
        outputs = [
            ResultSpec("the output" if len(self.outputs) == 1 else f"output {index}", output.dtype, index)
            for index, output in enumerate(self.outputs)
            if output is not None
        ]
        return outputs + [
            ResultSpec(f"argument {names[index]}", tensors[index].dtype, before=tensors[index])
            for index in self.written
        ]


def seed_for(seed: int, case: str) -> None:
    """Seeds the CPU's RNGs from a sweep's seed and the name of one case."""
    seed_everything(int(digest([seed, case])[:15], 16), CPU)


def make_sample(kernel: Kernel, case: Case, seed: int, device: torch.device) -> Sample:
    """Returns a case's inputs, which depend only on the seed and the case. Raises if they would cause an OOM."""
    traced = None
    meta_tensors: list[Tensor] = []
    # This fails where shapes depend on values. A real error comes up again below, and is reported there.
    with suppress(Exception), torch.device("meta"):
        arguments = make_arguments(kernel, case)
        meta_tensors = arguments.tensors
        traced = _trace_reference(kernel, arguments)
    _check_memory(kernel, case, device, meta_tensors, traced[0] if traced else [])

    seed_for(seed, identity(case))
    try:
        arguments = make_arguments(kernel, case)
    except Exception as error:
        raise Error(f"`inputs` fails: {describe(error)}") from error
    try:
        returned, written = traced or in_float64(
            lambda tensors: _trace_reference(kernel, arguments.with_tensors(tensors)), arguments.tensors
        )
    except Exception as error:
        raise ReferenceFailure(error) from error
    outputs = [_meta_output(kernel, case, index, output) for index, output in enumerate(returned)]
    if case["direction"] == "forward":
        return Sample(arguments, outputs, written, None, [])

    keys = range(len(arguments.values)) if kernel.differentiable is None else kernel.differentiable
    differentiated = [index for index in arguments.positions(keys) if is_inexact(arguments.tensors[index])]
    gradients = [_random_gradient(case, each) for each in outputs if each is not None and is_inexact(each)]
    return Sample(arguments, outputs, [], differentiated, gradients)


def make_arguments(kernel: Kernel, case: Case) -> Arguments:
    """Calls the kernel's `inputs` for a case, and casts each tensor to the dtype that the operator gets it in."""
    dtype, parameters = FLOAT_TYPES[case["dtype"]], inspect.signature(kernel.inputs).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    axes = case | {"dtype": dtype}
    values = kernel.inputs(**{axis: value for axis, value in axes.items() if takes_all or axis in parameters})
    if not isinstance(values, Mapping):
        values = list(values) if isinstance(values, tuple | list) else [values]
        if (positional := len(values) - len(kernel.keywords)) < 0:
            raise Error(
                f"`keywords` names {len(kernel.keywords)} arguments, and `inputs` gives {len(values)}."
            )
        values = zip([*range(positional), *kernel.keywords], values, strict=True)
    arguments = Arguments(dict(values))
    keys = list(arguments.values)
    valid = {*keys, *range(-len(keys), len(keys)), GRADIENT}
    for field in ("differentiable", "overwrites", "argument_dtypes"):
        if unknown := [key for key in getattr(kernel, field) or () if key not in valid]:
            raise Error(f"`{field}` names the argument {unknown[0]!r}, and there are only {keys}.")
    tensors = arguments.tensors
    dtypes = [with_precision(tensor.dtype, dtype) for tensor in tensors]
    for key, name in kernel.argument_dtypes.items():
        for index in arguments.positions([key]):
            dtypes[index] = parse_dtype(name)
    return arguments.with_tensors([x.detach().to(each) for x, each in zip(tensors, dtypes, strict=True)])


def outputs_of(returned: Any) -> list[Tensor | None]:
    """Flattens what an operator returned. NumPy arrays and Python numbers become tensors."""
    outputs: list[Tensor | None] = []
    for leaf in tree_leaves(returned):
        if leaf is None or isinstance(leaf, Tensor):
            outputs.append(leaf)
        elif isinstance(leaf, np.ndarray | np.generic | Number):
            outputs.append(torch.from_numpy(np.array(leaf)))
        else:
            raise Error(f"An operator must return tensors or None, not a {type(leaf).__name__}.")
    return outputs


def gradients_of(outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor]) -> list[Any]:
    """Returns the dense gradient of each leaf, or None for a leaf that gets none."""

    def dense(gradient: Tensor) -> Tensor:
        if gradient.layout != torch.strided:
            return gradient.to_dense()
        return torch.zeros_like(gradient) if is_zero_tensor(gradient) else gradient  # it has no storage

    pairs = zip(filter(is_inexact, outputs), incoming, strict=True)
    used = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    if not used:
        return [None] * len(leaves)
    roots, root_gradients = zip(*used, strict=True)
    gradients = torch.autograd.grad(roots, leaves, root_gradients, allow_unused=True)
    return [each if each is None else dense(each) for each in gradients]


def float64_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(float64_dtype(tensor.dtype), copy=True, memory_format=torch.contiguous_format)


def in_float64(function: Callable[[list[Tensor]], T], tensors: list[Tensor]) -> T:
    """Runs a function in float64, on copies of the tensors."""
    copies = list(map(float64_copy, tensors))
    with float64_by_default(), Float64Mode():
        return function(copies)


def _trace_reference(kernel: Kernel, arguments: Arguments) -> tuple[list[Tensor | None], list[int]]:
    """Returns the reference's outputs, and which of the tensors in `overwrites` it writes to."""
    tensors = arguments.tensors
    versions = {index: tensors[index]._version for index in arguments.positions(kernel.overwrites)}
    outputs = outputs_of(arguments.call(kernel.reference))
    return outputs, [index for index, version in versions.items() if tensors[index]._version != version]


def _meta_output(kernel: Kernel, case: Case, index: int, output: Tensor | None) -> Tensor | None:
    if output is None:
        return None
    name = kernel.output_dtypes.get(index)
    dtype = with_precision(output.dtype, FLOAT_TYPES[case["dtype"]]) if name is None else parse_dtype(name)
    return torch.empty(output.shape, dtype=dtype, device="meta")


def _random_gradient(case: Case, output: Tensor) -> Tensor:
    """Returns one of a sample's `periods`."""
    values = case["values"] if case.get("values") in VALUES else "normal"
    if output.is_complex():
        gradient = torch.view_as_complex(random_tensor((*output.shape, 2), output.dtype.to_real(), values))
    else:
        gradient = random_period(output.numel(), output.dtype, values)
    return with_layout(gradient, "expanded", CPU) if case["grad_layout"] == "expanded" else gradient


def _check_memory(
    kernel: Kernel, case: Case, device: torch.device, tensors: list[Tensor], outputs: list[Tensor | None]
) -> None:
    count = sum(each.numel() for each in [*tensors, *outputs] if each is not None)
    for_kernel = 4 * FLOAT_TYPES[case["dtype"]].itemsize * count  # two runs, a gradient and its layout
    if case["direction"] == "backward" and kernel.backward_sums:
        count = sum(each.numel() for each in tensors if is_inexact(each))
    for_reference = 32 * count  # a value, its bound and temporaries, in float64
    for where, needed in {device: for_kernel, CPU: for_kernel + for_reference}.items():
        if needed > 2**28 and needed > (free := devices.free_bytes(where)):
            raise Error(
                f"Refused: it needs about {size(needed)} of memory on {where}, and {size(free)} is free."
            )
