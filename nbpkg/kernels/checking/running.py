"""Running an implementation once on a case, and seeing what it touched."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.arguments import is_inexact, outputs_of
from nbpkg.kernels.checking.drawing import laid_out
from nbpkg.kernels.checking.reference import gradients_of
from nbpkg.kernels.checking.sample import Sample
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.kernel import GRADIENT, Function, Kernel
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.meters import Stopwatch

_LARGEST_SPOILED = 2**23  # elements; a larger tensor gets fresh pages from the system


class Misshapen(Exception):
    """The outputs are so unlike the reference's that no value can be compared."""


@dataclass
class Run:
    """What one call gave, on the device."""

    outputs: list[Tensor | None]
    results: list[Tensor | None]  # the outputs that are tensors and the written arguments, or the gradients
    time_ms: float  # of the case's direction alone


class Placed:
    """A sample on the device, in its case's layouts. Arguments that may be overwritten are copies."""

    def __init__(self, kernel: Kernel, case: Case, sample: Sample, device: torch.device) -> None:
        self._sample, self._device = sample, device
        self._scratch = sample.arguments.places(kernel.overwrites)
        self._spoils_gradients = GRADIENT in kernel.overwrites
        self._leaves: list[Tensor] = []
        self.tensors: list[Tensor] = []
        for place, tensor in enumerate(sample.arguments.tensors):
            takes_gradient = place in (sample.wanted or ())
            if place in self._scratch:  # nothing may write to a leaf
                leaf = tensor.to(device).detach().requires_grad_(takes_gradient)
                given = laid_out(leaf.clone(), case["layout"], device, like=tensor)
            else:
                given = laid_out(tensor, case["layout"], device)
                leaf = given.detach().requires_grad_(takes_gradient)
            self._leaves.append(leaf)
            self.tensors.append(given)
        gradients = [each.clone() if self._spoils_gradients else each for each in sample.gradients]
        self.gradients = [laid_out(each, case["grad_layout"], device) for each in gradients]

    def run(self, implementation: Function) -> Run:
        """Calls the implementation. In a backward case, that is a forward of its own and then its backward."""
        sample, clock = self._sample, Stopwatch(self._device)
        given = [
            each if place in self._scratch else self._leaves[place] for place, each in enumerate(self.tensors)
        ]
        arguments = sample.arguments.holding(given)
        clock.mark("forward")
        returned = arguments.give_to(implementation)
        clock.mark(None)
        outputs = _like(outputs_of(returned), sample.outputs)
        tensors = [each for each in outputs if each is not None]
        if sample.wanted is None:
            return Run(outputs, [*tensors, *(given[place] for place in sample.written)], clock.ms["forward"])
        _check_differentiable(outputs, sample.outputs)
        leaves = [self._leaves[place] for place in sample.wanted]
        clock.mark("backward")
        gradients = gradients_of(tensors, leaves, self.gradients)
        clock.mark(None)
        return Run(outputs, gradients, clock.ms["backward"])

    def fingerprints(self) -> dict[str, str]:
        """Returns a digest of all that a call must leave alone, under what to say if it has changed."""
        names = [f"argument {name}" for name in self._sample.arguments.names]
        names += ["the incoming gradient"] * len(self.gradients)
        writable = [place in self._scratch for place in range(len(self.tensors))]
        writable += [self._spoils_gradients] * len(self.gradients)
        found: dict[str, str] = {}
        for name, tensor, may_change in zip(names, self.tensors + self.gradients, writable, strict=True):
            if not may_change:
                changed = f"{name} was changed"
                found[changed] = found.get(changed, "") + digest(tensor.detach().cpu())
            if (padding := _around(tensor)) is not None:
                overrun = f"memory outside {name} was written to"
                found[overrun] = found.get(overrun, "") + digest(padding)
        return found


@contextmanager
def blanks_spoiled() -> Iterator[None]:
    """Fills what `torch.empty` and its like return. Freed memory may well hold the reference's right answer."""

    def spoiling(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def spoiled(*args: Any, **kwargs: Any) -> Tensor:
            blank = allocate(*args, **kwargs)
            if (
                not torch.compiler.is_compiling()
                and blank.layout == torch.strided
                and blank.numel() <= _LARGEST_SPOILED
            ):
                with suppress(RuntimeError):  # its elements overlap, or its dtype has no such value
                    blank.data.fill_(torch.nan if is_inexact(blank) else 101)
            return blank

        return spoiled

    with ExitStack() as stack:
        for owner, name in [
            (torch, "empty"),
            (torch, "empty_like"),
            (torch, "empty_strided"),
            (Tensor, "new_empty"),
        ]:
            stack.enter_context(mock.patch.object(owner, name, spoiling(getattr(owner, name))))
        yield


def _around(view: Tensor) -> Tensor | None:
    """Returns the buffer that a tensor is a part of, with that part blanked out."""
    buffer = view._base
    if (
        buffer is None
        or buffer.numel() <= view.numel()
        or buffer.dtype != view.dtype
        or not buffer.is_contiguous()
    ):
        return None
    copy = buffer.detach().to(CPU, copy=True)
    copy.as_strided(view.shape, view.stride(), view.storage_offset() - buffer.storage_offset()).zero_()
    return copy


def _like(outputs: list[Tensor | None], expected: list[Tensor | None]) -> list[Tensor | None]:
    """Returns the outputs, provided that they are tensors where the reference's are."""
    if all(each is None for each in [*outputs, *expected]):  # an operator that only writes to its arguments
        return []
    if len(outputs) != len(expected):
        raise Misshapen(f"it returns {len(outputs)} tensors, not {len(expected)}")
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if (output is None) != (wanted is None):
            raise Misshapen(
                f"output {number} is {'None, not a tensor' if output is None else 'a tensor, not None'}"
            )
    return outputs


def _check_differentiable(outputs: list[Tensor | None], expected: list[Tensor | None]) -> None:
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if output is None or wanted is None:
            continue
        if output.shape != wanted.shape:
            raise Misshapen(f"output {number} has shape {tuple(output.shape)}, not {tuple(wanted.shape)}")
        if is_inexact(output) != is_inexact(wanted):
            raise Misshapen(f"output {number} is {dtype_name(output.dtype)}, not {dtype_name(wanted.dtype)}")
