"""Runs an implementation on a sample, and detects writes to memory that it must leave alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from nbpkg.kernels import pages
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.sample import Sample, gradients_of, outputs_of
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.inputs import with_layout
from nbpkg.kernels.kernel import GRADIENT, Function, Kernel
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact
from nbpkg.runtime.meters import Stopwatch
from nbpkg.runtime.tensor_store import raw_bytes

_MAX_FILL = 2**23  # elements; a larger tensor gets fresh pages from the system
_LARGE_GRADIENT = 2**26  # bytes
_FREE_BYTES = 2**22  # of free blocks to fill for each result
_ALLOCATORS = [
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (Tensor, "new_empty"),
    (pages, "empty_on_kept_pages"),
]


class OutputMismatch(Exception):
    """The outputs differ from the reference's in structure, so their values cannot be compared."""


@dataclass
class Execution:
    """What one call of an implementation produced, on the device."""

    outputs: list[Tensor | None]
    results: list[Tensor | None]  # one for each of `Sample.results`
    time_ms: float  # of the case's direction only

    def results_on_cpu(self, copy: bool) -> list[Tensor | None]:
        return [each if each is None else each.detach().to(CPU, copy=copy) for each in self.results]


class _DropValues(torch.autograd.Function):
    """Keeps a tensor's shape and its place in the graph, but not its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class DeviceInputs:
    """A sample on the device, in its case's layouts. Tensors that may be overwritten are copies.

    Attributes:
        tensors: The tensors among the arguments.
        writable: For each of `tensors` and then of `gradients`, whether the kernel may overwrite it.
    """

    def __init__(self, kernel: Kernel, case: Case, sample: Sample, device: torch.device) -> None:
        self._sample, self._device, self._grad_layout = sample, device, case["grad_layout"]
        self._outputs_ahead: list[list[Tensor | None]] = []
        self._gradient_padding = ""
        self._leaves: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self.writable: list[bool] = []
        overwritten = sample.arguments.positions(kernel.overwrites)
        for index, source in enumerate(sample.arguments.tensors):
            requires_grad = index in (sample.differentiated or ())
            if index in overwritten:  # autograd forbids writing to a leaf
                leaf = source.to(device).detach().requires_grad_(requires_grad)
                tensor = with_layout(leaf.clone(), case["layout"], device, like=source)
            else:
                tensor = with_layout(source, case["layout"], device)
                leaf = tensor.detach().requires_grad_(requires_grad)
            self._leaves.append(leaf)
            self.tensors.append(tensor)
            self.writable.append(index in overwritten)
        self.writable += [GRADIENT in kernel.overwrites] * len(sample.periods)

    @cached_property
    def gradients(self) -> list[Tensor]:
        """The incoming gradients, which are made when they are first needed."""
        gradients = [with_layout(each, self._grad_layout, self._device) for each in self._sample.gradients]
        self._gradient_padding = digest(list(map(_padding_around, gradients)))
        return gradients

    @property
    def has_large_gradient(self) -> bool:
        outputs, periods = self._sample.outputs, self._sample.periods
        size = sum(each.nbytes for each in outputs if each is not None)
        return bool(periods) and size > _LARGE_GRADIENT + sum(each.nbytes for each in periods)

    def run_forward_ahead(self, implementation: Function) -> None:
        """Runs a later backward's forward now, and frees its outputs, so that the gradient can take their memory."""
        outputs = self._forward(implementation, Stopwatch(self._device))
        self._outputs_ahead.append(
            [_DropValues.apply(each) if each is not None and each.requires_grad else each for each in outputs]
        )

    def run(self, implementation: Function) -> Execution:
        """Calls the implementation. A backward case runs its own forward first."""
        sample, clock = self._sample, Stopwatch(self._device)
        outputs = self._outputs_ahead.pop(0) if self._outputs_ahead else self._forward(implementation, clock)
        tensors = [each for each in outputs if each is not None]
        if sample.differentiated is None:
            written = [self.tensors[index] for index in sample.written]
            return Execution(outputs, [*tensors, *written], clock.ms["forward"])
        leaves, incoming = [self._leaves[index] for index in sample.differentiated], self.gradients
        clock.mark("backward")
        gradients = gradients_of(tensors, leaves, incoming)
        clock.mark(None)
        return Execution(outputs, gradients, clock.ms["backward"])

    def _forward(self, implementation: Function, clock: Stopwatch) -> list[Tensor | None]:
        inputs = [x if self.writable[index] else self._leaves[index] for index, x in enumerate(self.tensors)]
        arguments = self._sample.arguments.with_tensors(inputs)
        clock.mark("forward")
        returned = arguments.call(implementation)
        clock.mark(None)
        return _checked_outputs(outputs_of(returned), self._sample)

    def writes_to_gradients(self) -> Iterator[str]:
        """Yields a failure for each write in or around an incoming gradient that a call must not make."""
        for gradient, period in zip(self.gradients, self._sample.periods, strict=True):
            if not self.writable[-1] and not _repeats(gradient, period):
                yield "the incoming gradient was changed"
        if digest(list(map(_padding_around, self.gradients))) != self._gradient_padding:
            yield "memory outside the incoming gradient was written to"

    def checksums(self) -> dict[str, list[str]]:
        """Returns checksums of what a call must not modify in or around its arguments, keyed by the failure."""
        names = [f"argument {name}" for name in self._sample.arguments.names]
        checksums = defaultdict(list)
        for name, tensor, writable in zip(names, self.tensors, self.writable, strict=False):
            if not writable:
                checksums[f"{name} was changed"].append(digest(tensor.detach().cpu()))
            if (padding := _padding_around(tensor)) is not None:
                checksums[f"memory outside {name} was written to"].append(digest(padding))
        return dict(checksums)


def fill_free_blocks(result_bytes: list[int], device: torch.device) -> None:
    """Fills the allocator's next free blocks of these sizes with NaN, for code that allocates its own results."""
    sizes = [size for size in result_bytes if size for _ in range(min(256, _FREE_BYTES // size))]
    blocks = [torch.full([size], 0xFF, dtype=torch.uint8, device=device) for size in sizes]
    blocks.clear()


@contextmanager
def fill_uninitialized_memory() -> Iterator[None]:
    """Makes `torch.empty` and its variants return NaN. Freed memory may well hold the reference's results.

    The functions are patched, since a torch mode would change which code paths the implementation takes.
    Compiled code, and names imported before the patch, need `fill_free_blocks`.
    """

    def filling(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def allocate_and_fill(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            if torch.compiler.is_compiling() or tensor.layout != torch.strided or tensor.numel() > _MAX_FILL:
                return tensor
            with suppress(RuntimeError):  # its elements overlap, or its dtype has no such value
                tensor.data.fill_(torch.nan if is_inexact(tensor) else 101)
            return tensor

        return allocate_and_fill

    with ExitStack() as stack:
        for owner, name in _ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, filling(getattr(owner, name))))
        yield


def _repeats(tensor: Tensor, period: Tensor) -> bool:
    """Returns whether a tensor is still these values repeated, bit for bit."""
    data, expected = raw_bytes(tensor).data, raw_bytes(period).tobytes()
    starts = range(0, len(data), len(expected) or 1)
    return all(expected.startswith(data[start : start + len(expected)]) for start in starts)


def _padding_around(view: Tensor) -> Tensor | None:
    """Returns a copy of the larger buffer that a tensor is a view of, with the view's elements zeroed."""
    base = view._base
    if base is None or base.numel() <= view.numel() or base.dtype != view.dtype or not base.is_contiguous():
        return None
    copy = base.detach().to(CPU, copy=True)
    copy.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset()).zero_()
    return copy


def _checked_outputs(outputs: list[Tensor | None], sample: Sample) -> list[Tensor | None]:
    """Returns the outputs if they are tensors where the reference's are, and fit any incoming gradients."""
    if all(each is None for each in [*outputs, *sample.outputs]):  # the operator only writes to its arguments
        return []
    if len(outputs) != len(sample.outputs):
        raise OutputMismatch(f"it returns {len(outputs)} tensors, not {len(sample.outputs)}")
    for index, (got, expected) in enumerate(zip(outputs, sample.outputs, strict=True)):
        if (got is None) != (expected is None):
            kinds = "None, not a tensor" if got is None else "a tensor, not None"
            raise OutputMismatch(f"output {index} is {kinds}")
        if got is None or expected is None or sample.differentiated is None:
            continue
        if got.shape != expected.shape:
            raise OutputMismatch(f"output {index} has shape {tuple(got.shape)}, not {tuple(expected.shape)}")
        if is_inexact(got) != is_inexact(expected):
            raise OutputMismatch(
                f"output {index} is {dtype_name(got.dtype)}, not {dtype_name(expected.dtype)}"
            )
    return outputs
