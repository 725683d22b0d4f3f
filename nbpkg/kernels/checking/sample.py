"""The inputs of one case, and the kinds of result that it should have."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case, identity
from nbpkg.kernels.checking.arguments import (
    Arguments,
    dtype_for,
    is_inexact,
    make_arguments,
    outputs_of,
)
from nbpkg.kernels.checking.drawing import VALUES, draw, laid_out
from nbpkg.kernels.checking.reference import exactly
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.kernel import Kernel, stated_dtype
from nbpkg.results.display import size
from nbpkg.runtime import devices
from nbpkg.runtime.devices import CPU, FLOAT_TYPES
from nbpkg.runtime.randomness import seed_everything


class ReferenceFault(Error):
    """The reference cannot answer a case, which says nothing of the kernel."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"The reference fails: {describe(cause)}")


@dataclass(frozen=True)
class Sample:
    """One case on the CPU."""

    arguments: Arguments
    outputs: list[Tensor | None]  # with no data: the shape and the dtype that each must have
    written: list[int]  # the tensors that the reference writes its results into
    wanted: list[int] | None  # in a backward case, the tensors that get a gradient
    gradients: list[Tensor]  # in a backward case, one for each inexact output


def seed_for(seed: int, case: str) -> None:
    """Seeds the CPU's generators from a sweep's seed and the name of one case."""
    seed_everything(int(digest([seed, case])[:15], 16), CPU)


def make_sample(kernel: Kernel, case: Case, seed: int, device: torch.device) -> Sample:
    """Returns a case's inputs, which depend on the seed and the case alone. Refuses a case that cannot fit."""
    shapes = None
    tensors: list[Tensor] = []
    with suppress(Exception), torch.device("meta"):  # shapes that depend on values stay unknown
        blank = make_arguments(kernel, case)
        tensors = blank.tensors
        shapes = _try_reference(kernel, blank)
    _check_room(kernel, case, device, tensors, shapes[0] if shapes else [])

    seed_for(seed, identity(case))
    try:
        arguments = make_arguments(kernel, case)
    except Exception as error:
        raise Error(f"`inputs` fails: {describe(error)}") from error
    try:
        found, written = shapes or exactly(
            lambda *wide: _try_reference(kernel, arguments.holding([*wide])), arguments.tensors
        )
    except Exception as error:
        raise ReferenceFault(error) from error
    outputs = [_blank_output(kernel, case, number, output) for number, output in enumerate(found)]
    if case["direction"] == "forward":
        return Sample(arguments, outputs, written, None, [])

    chosen = range(len(arguments.values)) if kernel.differentiable is None else kernel.differentiable
    wanted = [place for place in arguments.places(chosen) if is_inexact(arguments.tensors[place])]
    gradients = [_gradient(case, each) for each in outputs if each is not None and is_inexact(each)]
    return Sample(arguments, outputs, [], wanted, gradients)


def _try_reference(kernel: Kernel, arguments: Arguments) -> tuple[list[Tensor | None], list[int]]:
    """Returns the reference's outputs, and which of the arguments that may be overwritten it writes to."""
    tensors = arguments.tensors
    versions = {place: tensors[place]._version for place in arguments.places(kernel.overwrites)}
    outputs = outputs_of(arguments.give_to(kernel.reference))
    return outputs, [place for place, version in versions.items() if tensors[place]._version != version]


def _blank_output(kernel: Kernel, case: Case, number: int, output: Tensor | None) -> Tensor | None:
    if output is None:
        return None
    stated = kernel.output_dtypes.get(number)
    dtype = dtype_for(output, FLOAT_TYPES[case["dtype"]]) if stated is None else stated_dtype(stated)
    return torch.empty(output.shape, dtype=dtype, device="meta")


def _gradient(case: Case, output: Tensor) -> Tensor:
    values = case["values"] if case.get("values") in VALUES else "normal"
    if output.is_complex():
        gradient = torch.view_as_complex(draw((*output.shape, 2), output.dtype.to_real(), values))
    else:
        gradient = draw(output.shape, output.dtype, values)
    return laid_out(gradient, "expanded", CPU) if case["grad_layout"] == "expanded" else gradient


def _check_room(
    kernel: Kernel, case: Case, device: torch.device, tensors: list[Tensor], outputs: list[Tensor | None]
) -> None:
    count = sum(each.numel() for each in [*tensors, *outputs] if each is not None)
    plain = 4 * FLOAT_TYPES[case["dtype"]].itemsize * count  # two runs, a gradient and its layout
    if case["direction"] == "backward" and kernel.backward_sums:
        count = sum(each.numel() for each in tensors if is_inexact(each))
    reference = 32 * count  # a value, its bound and temporaries, in float64
    for place, needed in {device: plain, CPU: plain + reference}.items():
        if needed > 2**28 and needed > (free := devices.free_bytes(place)):
            raise Error(
                f"Refused: it needs about {size(needed)} of memory on {place}, and {size(free)} is free."
            )
