"""The pass rule on a suite that we did not write: PyTorch's OpInfo.

An operator is an entry of `op_db` that has a gradient and takes float32. In each of its dtypes, three samples are
checked, forward and backward: the largest of its first 40, and two at random. It passes if no case fails or raises,
and each direction has a pass. Each case with 16 or more elements, not all zero, is checked again times 1.02.

`python -m tests.benchmarks.opinfo [NAME ...]` checks every differentiable operator, or those named.
`--keep FILE` appends each operator's cases to a file as it goes, and takes those not named from there.
"""

import argparse
import json
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import nbpkg  # isort: skip
import torch
from torch.testing._internal.common_methods_invocations import op_db

from nbpkg.kernels.cases import cases_of
from nbpkg.kernels.checking.checker import Checker
from nbpkg.kernels.checking.sample import outputs_of
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact
from nbpkg.runtime.rng import seed_everything

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPERATORS = {
    op.full_name: op for op in op_db if op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")
}
OFF = 1.02


class Outcome(NamedTuple):
    """One sample of one operator, in one dtype and direction."""

    operator: str
    dtype: str
    direction: str
    sample: int
    status: str  # against itself
    message: str
    off: str | None  # the status when 2% off; None with under 16 elements, or if that changes none
    widened: str | None  # where a half-precision kernel fails, the status of float32's, rounded once


class Remembering(Checker):
    """Checks two implementations of one case against one computation of the reference."""

    remembered = None

    def expected(self, case, sample):
        self.remembered = self.remembered or super().expected(case, sample)
        return self.remembered


def replaced(value: Any, change) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: replaced(each, change) for key, each in value.items()}
    return type(value)(replaced(each, change) for each in value) if type(value) in (list, tuple) else value


def kernel_of(op, sample, direction: str) -> nbpkg.Kernel | None:
    """Returns a sample as a Kernel, or None if it has nothing to check in this direction."""
    given, tensors = (sample.input, sample.args, sample.kwargs), []
    replaced(given, tensors.append)
    wanted = [place for place, each in enumerate(tensors) if each.requires_grad]

    def call(*flat):
        # Some write to arguments that take no gradient, as batch_norm does to its running statistics.
        others = (each if place in wanted else each.clone() for place, each in enumerate(flat))
        first, args, kwargs = replaced(given, lambda _: next(others))
        result = op(first, *args, **kwargs)
        # OpInfo's own function takes out what has no gradient, such as the signs of singular vectors.
        return sample.output_process_fn_grad(result) if direction == "backward" else result

    outputs = outputs_of(call(*tensors))
    if direction == "backward" and not any(each is not None and each.requires_grad for each in outputs):
        return None
    return nbpkg.Kernel(
        op.full_name,
        inputs=lambda: tuple(tensors),
        reference=call,
        axes={},
        differentiable=wanted,
        argument_dtypes={place: each.dtype for place, each in enumerate(tensors)},
        output_dtypes={place: each.dtype for place, each in enumerate(outputs) if each is not None},
    )


def made_wrong(function):
    def scaled(output):
        if output is None or not is_inexact(output):
            return output
        return (output.to(torch.promote_types(output.dtype, torch.float32)) * OFF).to(output.dtype)

    return lambda *tensors: [scaled(each) for each in outputs_of(function(*tensors))]


def made_in_float32(kernel: nbpkg.Kernel, dtype: torch.dtype):
    def call(*tensors):
        outputs = outputs_of(
            kernel.reference(*(each.float() if each.dtype == dtype else each for each in tensors))
        )
        return [
            each if each is None else each.to(kernel.output_dtypes[place])
            for place, each in enumerate(outputs)
        ]

    return call


def samples_of(op, dtype: torch.dtype, seed: int) -> dict[int, Any]:
    """Returns the largest of an operator's first 40 samples, and two of the others drawn at random."""
    seed_everything(seed, CPU)
    differentiable = dtype in op.supported_backward_dtypes("cpu")
    samples = []
    while len(samples) < 3:  # an operator with fewer draws them again, with other values
        samples += islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False), 40)

    def size(number: int) -> int:
        sizes = []
        replaced(samples[number].input, lambda tensor: sizes.append(tensor.numel()))
        return sum(sizes)

    *others, largest = sorted(range(len(samples)), key=size)
    drawn = random.Random(f"{seed} {op.full_name}").sample(others, 2)
    return {number: samples[number] for number in [largest, *drawn]}


def outcomes_of(name: str, seed: int = 0) -> Iterator[Outcome]:
    op = OPERATORS[name]
    for dtype in [each for each in DTYPES if each in op.supported_dtypes("cpu")]:
        for number, sample in samples_of(op, dtype, seed).items():
            for direction in ("forward", "backward"):
                if kernel := kernel_of(op, sample, direction):
                    found = _checked(kernel, dtype, direction, seed)
                    yield Outcome(name, dtype_name(dtype), direction, number, *found)


def _checked(kernel: nbpkg.Kernel, dtype: torch.dtype, direction: str, seed: int) -> tuple[Any, ...]:
    (case,) = cases_of(kernel, {"dtype": dtype_name(dtype), "direction": direction})
    checker = Remembering(kernel, kernel.reference, CPU, seed, "float32", rules=(), deterministic=False)

    def status_of(implementation) -> str:
        checker.implementation = implementation
        return checker.check(case).status

    row, off, widened = checker.check(case), None, None
    values = [each.value for each in checker.remembered or [] if is_inexact(each.value)]
    if sum(each.numel() for each in values) >= 16 and any(each.nan_to_num(0, 0, 0).any() for each in values):
        off = status_of(made_wrong(kernel.reference))
    if row.status == "fail" and dtype != torch.float32:
        widened = status_of(made_in_float32(kernel, dtype))
    return row.status, row.message, off, widened


def objection(outcomes: list[Outcome]) -> Outcome | None:
    """Returns a case that keeps an operator from passing: each dtype and direction needs a real pass."""
    passed = {(each.dtype, each.direction) for each in outcomes if each.status == "pass"}
    bad = [each for each in outcomes if each.status in ("fail", "error")]
    return next(iter(bad + [each for each in outcomes if (each.dtype, each.direction) not in passed]), None)


def report(found: dict[str, list[Outcome]]) -> None:
    print(f"torch {torch.__version__}")
    for dtype in map(dtype_name, DTYPES):
        by_operator = [[each for each in outcomes if each.dtype == dtype] for outcomes in found.values()]
        cases = [each for outcomes in by_operator for each in outcomes]
        print(f"\n{dtype}: {_share(by_operator)}")
        for title, statuses in {
            "cases against themselves": [each.status for each in cases],
            "cases 2% off": [each.off for each in cases if each.off],
            "failing cases, done in float32 instead": [each.widened for each in cases if each.widened],
        }.items():
            print(f"  {title}: {dict(Counter(statuses))}")
        for each in filter(None, map(objection, by_operator)):
            print(f"    {each.operator}, {each.direction} #{each.sample}: {each.status}: {each.message:.90}")
    print(f"\nIn every dtype at once: {_share(list(found.values()))}")


def _share(by_operator: list[list[Outcome]]) -> str:
    passes = [objection(outcomes) is None for outcomes in by_operator if outcomes]
    return f"{sum(passes)} of {len(passes)} operators pass ({sum(passes) / max(len(passes), 1):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found: dict[str, list[Outcome]] = {}
    if options.keep and options.keep.exists():
        for name, outcomes in map(json.loads, options.keep.read_text().splitlines()):
            found[name] = [Outcome(*each) for each in outcomes]
    for name in options.names or [each for each in OPERATORS if each not in found]:
        found[name] = list(outcomes_of(name, options.seed))
        if options.keep:
            with options.keep.open("a") as file:
                print(json.dumps([name, found[name]]), file=file)
    report(found)
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
