"""An operator's arguments and results, however they are nested, as flat lists of tensors."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.cases import Case
from nbpkg.kernels.kernel import GRADIENT, Function, Kernel, stated_dtype
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.private import tree_leaves, tree_map_only

Key = int | str  # an argument's position, or its keyword


@dataclass(frozen=True)
class Arguments:
    """What an operator is called with. Its tensors may lie in lists, tuples and dicts."""

    values: dict[Key, Any]

    def give_to(self, function: Function, *first: Any) -> Any:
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

    def places(self, keys: Collection[Key]) -> list[int]:
        """Returns where the tensors of these arguments are among `tensors`."""
        count = len(self.values)
        chosen = [
            key for at, key in enumerate(self.values) if key in keys or at in keys or at - count in keys
        ]
        return [index for index, (key, _) in enumerate(self._leaves()) if key in chosen]

    def holding(self, tensors: list[Tensor]) -> "Arguments":
        """Returns the same arguments with other tensors in the place of `tensors`."""
        others = iter(tensors)
        return replace(self, values=tree_map_only(Tensor, lambda _: next(others), self.values))


def make_arguments(kernel: Kernel, case: Case) -> Arguments:
    """Returns what the kernel's `inputs` makes of a case, with each tensor in the dtype that it is given in."""
    dtype, names = FLOAT_TYPES[case["dtype"]], inspect.signature(kernel.inputs).parameters
    takes_all = any(name.kind is name.VAR_KEYWORD for name in names.values())
    axes = {axis: value for axis, value in (case | {"dtype": dtype}).items() if takes_all or axis in names}
    made = kernel.inputs(**axes)
    if isinstance(made, Mapping):
        arguments = Arguments(dict(made))
    else:
        values = list(made) if isinstance(made, tuple | list) else [made]
        if len(values) < len(kernel.keywords):
            raise Error(
                f"`keywords` names {len(kernel.keywords)} arguments, and `inputs` gives {len(values)}."
            )
        keys: list[Key] = [*range(len(values) - len(kernel.keywords)), *kernel.keywords]
        arguments = Arguments(dict(zip(keys, values, strict=True)))
    known = {*arguments.values, *range(-len(arguments.values), len(arguments.values)), GRADIENT}
    for part in ("differentiable", "overwrites", "argument_dtypes"):
        if unknown := [key for key in getattr(kernel, part) or () if key not in known]:
            raise Error(
                f"`{part}` names the argument {unknown[0]!r}, and there are only {list(arguments.values)}."
            )
    tensors = arguments.tensors
    dtypes = [dtype_for(tensor, dtype) for tensor in tensors]
    for key, stated in kernel.argument_dtypes.items():
        for place in arguments.places([key]):
            dtypes[place] = stated_dtype(stated)
    return arguments.holding([tensor.detach().to(each) for tensor, each in zip(tensors, dtypes, strict=True)])


def dtype_for(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that a tensor of this kind has in a case of `dtype`."""
    if tensor.is_complex():
        return torch.promote_types(dtype, torch.complex64)
    return dtype if tensor.is_floating_point() else tensor.dtype


def is_inexact(tensor: Tensor) -> bool:
    """Returns whether a tensor holds real or complex numbers, and so can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def outputs_of(result: Any) -> list[Tensor | None]:
    """Returns what an operator gave as a flat list. NumPy's arrays and plain numbers become tensors."""
    outputs: list[Tensor | None] = []
    for leaf in tree_leaves(result):
        if leaf is None or isinstance(leaf, Tensor):
            outputs.append(leaf)
        elif isinstance(leaf, np.ndarray | np.generic | Number):
            outputs.append(torch.from_numpy(np.array(leaf)))
        else:
            raise Error(
                f"An operator must return tensors, or None in the place of one, not a {type(leaf).__name__}."
            )
    return outputs
