"""Checking one case."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from nbpkg.errors import Error, Unsupported, describe
from nbpkg.kernels.cases import Case, identity
from nbpkg.kernels.checking import other_rules
from nbpkg.kernels.checking.bounds import Arithmetic
from nbpkg.kernels.checking.reference import Expected, expected_of, gradients_of, is_float, outputs_of
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.rule import judge
from nbpkg.kernels.checking.samples import VALUES, draw, laid_out
from nbpkg.kernels.golden.keys import Known, digest
from nbpkg.kernels.record import Function, Kernel
from nbpkg.results.display import size
from nbpkg.results.sharing import without_paths
from nbpkg.runtime import devices
from nbpkg.runtime.devices import CPU, FLOAT_TYPES
from nbpkg.runtime.meters import Stopwatch
from nbpkg.runtime.randomness import seed_everything


class Sample(NamedTuple):
    """The inputs of one case."""

    arguments: list[Any]
    gradients: list[torch.Tensor]  # those that flow in, in a backward case


@dataclass
class Checker:
    """Everything about a sweep but its cases. It can be sent to another process."""

    kernel: Kernel
    implementation: Function
    device: torch.device
    seed: int
    accumulate: str
    rules: Sequence[str]
    deterministic: bool

    def check(self, case: Case) -> Row:
        """Returns the case's row. No exception gets out."""
        try:
            if reason := devices.why_unsupported(FLOAT_TYPES[case["dtype"]], self.device):
                raise Unsupported(reason)
            with devices.selected(self.device), torch.enable_grad():
                return self._check(case)
        except (Exception, SystemExit) as error:
            message = without_paths(describe(error))[:500]
            return Row("unsupported" if isinstance(error, NotImplementedError) else "error", message)

    def sample(self, case: Case) -> Sample:
        """Returns the case's inputs on the CPU, which depend on the seed and the case alone."""
        outputs = self._sized_up(case)
        seed_everything(int(digest([self.seed, identity(case)])[:15], 16), CPU)
        arguments = self._arguments(case)
        if case["direction"] == "forward":
            return Sample(arguments, [])
        outputs = outputs or outputs_of(self.kernel.reference(*arguments))
        dtype = FLOAT_TYPES[case["dtype"]]
        values = case["values"] if case.get("values") in VALUES else "normal"
        gradients = [draw(output.shape, dtype, values) for output in outputs if is_float(output)]
        if case["grad_layout"] == "expanded":
            gradients = [laid_out(each, "expanded", CPU) for each in gradients]
        return Sample(arguments, gradients)

    def on_device(self, case: Case, sample: Sample) -> Sample:
        """Returns the sample on the device, in the case's layouts."""
        arguments = [
            laid_out(each, case["layout"], self.device) if isinstance(each, torch.Tensor) else each
            for each in sample.arguments
        ]
        gradients = [laid_out(each, case["grad_layout"], self.device) for each in sample.gradients]
        return Sample(arguments, gradients)

    def _arguments(self, case: Case) -> list[Any]:
        dtype, names = FLOAT_TYPES[case["dtype"]], inspect.signature(self.kernel.inputs).parameters
        takes_all = any(name.kind is name.VAR_KEYWORD for name in names.values())
        axes = {
            axis: value for axis, value in (case | {"dtype": dtype}).items() if takes_all or axis in names
        }
        made = self.kernel.inputs(**axes)
        made = made if isinstance(made, tuple | list) else [made]
        return [value.detach().to(dtype) if is_float(value) else value for value in made]

    def _sized_up(self, case: Case) -> list[torch.Tensor]:
        """Returns the case's outputs as tensors with no data, and refuses a case that cannot fit."""
        tensors, outputs = [], []
        with suppress(Exception), torch.device("meta"):  # shapes that depend on values stay unknown
            tensors += self._arguments(case)
            outputs += outputs_of(self.kernel.reference(*tensors))
        count = sum(each.numel() for each in tensors + outputs if isinstance(each, torch.Tensor))
        plain = 4 * FLOAT_TYPES[case["dtype"]].itemsize  # two runs, a gradient and its layout
        results = sum(each.numel() for each in tensors if is_float(each))
        shortcut = case["direction"] == "backward" and self.kernel.backward_sums
        reference = 32 * (results if shortcut else count)  # a value, its bound and temporaries, in float64
        for device, needed in {self.device: plain * count, CPU: plain * count + reference}.items():
            if needed > 2**28 and needed > (free := devices.free_bytes(device)):
                raise Error(
                    f"Refused: it needs about {size(needed)} of memory on {device}, and {size(free)} is free."
                )
        return outputs

    def _check(self, case: Case) -> Row:
        dtype = FLOAT_TYPES[case["dtype"]]
        sample = self.sample(case)
        wanted = None
        if case["direction"] == "backward":
            floats = [position for position, value in enumerate(sample.arguments) if is_float(value)]
            wanted = list(floats if self.kernel.differentiable is None else self.kernel.differentiable)
        before = [digest(value) for part in sample for value in part]
        accumulator = dtype if self.accumulate == "input" else torch.promote_types(dtype, torch.float32)
        try:
            data, arithmetic = Known(before, sample), Arithmetic(dtype, accumulator)
            expected = expected_of(self.kernel.reference, self.kernel.backward_sums, data, wanted, arithmetic)
        except Exception as error:
            raise Error(f"The reference fails: {describe(error)}") from error

        arguments, gradients = self.on_device(case, sample)
        call = self._call(arguments, gradients, wanted)
        # The first run's results are copied, since a kernel may reuse its output buffer.
        first = [each if each is None else each.detach().to(CPU, copy=True) for each in call()]
        clock = Stopwatch(self.device)
        clock.mark("run")
        second = call()
        clock.mark(None)
        problems = [
            f"the result lies on {t.device}" for t in second if t is not None and t.device != self.device
        ]
        names = [f"argument {n}" for n in range(len(arguments))] + ["the incoming gradient"] * len(gradients)
        after = (
            digest(v.detach().cpu() if isinstance(v, torch.Tensor) else v) for v in arguments + gradients
        )
        for name, old, new in zip(names, before, after, strict=True):
            if old != new:
                problems.append(f"{name} was changed")
        runs = [first, [each if each is None else each.detach().cpu() for each in second]]
        row = self._row(runs, expected, dtype, wanted, problems)
        row.time_ms = clock.ms["run"]
        return row

    def _call(
        self, arguments: list[Any], gradients: list[torch.Tensor], wanted: list[int] | None
    ) -> Callable[[], Any]:
        if wanted is None:
            return lambda: outputs_of(self.implementation(*arguments))
        given = [x.detach().requires_grad_() if n in wanted else x for n, x in enumerate(arguments)]
        return partial(
            gradients_of, outputs_of(self.implementation(*given)), [given[n] for n in wanted], gradients
        )

    def _row(
        self,
        runs: list[list[Any]],
        expected: list[Expected],
        dtype: torch.dtype,
        wanted: list[int] | None,
        problems: list[str],
    ) -> Row:
        if len(runs[0]) != len(expected):
            return Row("fail", f"it returns {len(runs[0])} tensors, not {len(expected)}")
        if not expected:
            raise Error("No argument gets a gradient, so backward has nothing to check.")
        kind = "output" if wanted is None else "gradient"
        numbers = range(len(expected)) if wanted is None else wanted
        names = [f"the {kind}"] if len(numbers) == 1 else [f"{kind} {number}" for number in numbers]
        repeatable = digest(runs[0]) == digest(runs[1])
        distinct_runs = runs[:1] if repeatable else runs
        judged = [
            judge(name, got, wanted_value, dtype)
            for run in distinct_runs
            for name, got, wanted_value in zip(names, run, expected, strict=True)
        ]
        problems = [each.problem for each in judged if each.problem][: len(names)] + problems
        failed = problems or (self.deterministic and not repeatable)
        remarks = [] if repeatable else ["not deterministic: two runs differ"]
        errors = [each.max_abs_err for each in judged if each.max_abs_err is not None]
        pairs = [(got, value) for got, (value, _) in zip(runs[0], expected, strict=True)]
        return Row(
            status="fail" if failed else "pass",
            message="; ".join(problems + remarks),
            max_abs_err=max(errors, default=None),
            deterministic=repeatable,
            worst=[element for each in judged for element in each.worst],
            verdicts={rule: other_rules.verdict(rule, pairs) for rule in self.rules},
        )
