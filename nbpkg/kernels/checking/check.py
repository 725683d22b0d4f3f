"""Checking one case."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from nbpkg.errors import Error, Unsupported, describe
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking import other_rules, stated
from nbpkg.kernels.checking.arguments import outputs_of
from nbpkg.kernels.checking.reference import Expected, Question, exactly, expected_of
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.rule import A_FEW_PERCENT, Judgement, judge
from nbpkg.kernels.checking.running import Misshapen, Placed, Run, blanks_spoiled
from nbpkg.kernels.checking.sample import ReferenceFault, Sample, make_sample
from nbpkg.kernels.columns import Code
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.results.sharing import redact
from nbpkg.runtime import devices, tf32
from nbpkg.runtime.devices import CPU, FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name


@dataclass(frozen=True)
class Slot:
    """One of the tensors that a case compares."""

    name: str
    dtype: torch.dtype
    output: int | None = None  # its number, if it is an output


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
    caches: bool = False  # only a built-in's reference is known to depend on nothing but its arguments
    importable_name: str | None = None  # of an implementation that does not know its own
    used_outputs: list[int] | None = None  # if only these of the named implementation's outputs are judged

    def check(self, case: Case) -> Row:
        """Returns the case's row. No exception gets out."""
        try:
            if reason := devices.why_unsupported(FLOAT_TYPES[case["dtype"]], self.device):
                raise Unsupported(reason)
            with devices.selected(self.device), torch.inference_mode(False), torch.enable_grad():
                return self._check(case)
        except Misshapen as error:
            return Row("fail", str(error))
        except (Exception, SystemExit) as error:
            message = redact(describe(error))[:500]
            if isinstance(error, ReferenceFault):
                return Row("inconclusive", message, codes=[Code.REFERENCE_FAILED])
            return Row("unsupported" if isinstance(error, NotImplementedError) else "error", message)

    def sample(self, case: Case) -> Sample:
        return make_sample(self.kernel, case, self.seed, self.device)

    def on_device(self, case: Case, sample: Sample) -> Placed:
        return Placed(self.kernel, case, sample, self.device)

    def expected(self, case: Case, sample: Sample) -> list[Expected]:
        """Returns what the reference gives for each tensor that the case compares."""
        dtype, arguments, sums = FLOAT_TYPES[case["dtype"]], sample.arguments, self.kernel.backward_sums
        question = Question(
            function=self._flat_reference(sample),
            tensors=arguments.tensors,
            wanted=sample.wanted,
            incoming=sample.gradients,
            dtype=dtype,
            accumulator=dtype if self.accumulate == "input" else torch.promote_types(dtype, torch.float32),
            formats=tf32.allowed_formats(self.device),
            result_dtypes=[slot.dtype for slot in slots_of(sample)],
            sums=(lambda: arguments.give_to(sums, *sample.gradients)) if sums else None,
        )
        key = digest([self.kernel.name, arguments.values, sample.gradients]) if self.caches else None
        try:
            return expected_of(question, key)
        except Exception as error:
            raise ReferenceFault(error) from error

    def _flat_reference(self, sample: Sample) -> Function:
        scratch = sample.arguments.places(self.kernel.overwrites)

        def reference(*tensors: Tensor) -> list[Tensor]:
            given = [each.clone() if place in scratch else each for place, each in enumerate(tensors)]
            outputs = outputs_of(sample.arguments.holding(given).give_to(self.kernel.reference))
            results = [each for each in outputs if each is not None]
            takes_gradients = any(each.requires_grad for each in tensors)
            if takes_gradients and not any(each.requires_grad for each in results):
                raise Error(
                    "it is not differentiable. If the operator has no backward, state its `directions`."
                )
            return results + [given[place] for place in sample.written]

        return reference

    def _check(self, case: Case) -> Row:
        sample = self.sample(case)
        if sample.wanted is not None and not (sample.wanted and sample.gradients):
            return Row(
                "inconclusive", "nothing to compare: no floating output depends on a floating argument"
            )
        if not slots_of(sample):
            return Row(
                "inconclusive", "nothing to compare: the reference neither returns nor writes a tensor"
            )
        expected = self.expected(case, sample)

        runs: list[list[Tensor | None]] = []
        problems: list[str] = []
        # Arguments that a call overwrites are placed anew for the second.
        for calls in [1, 1] if self.kernel.overwrites else [2]:
            placed = self.on_device(case, sample)
            before = placed.fingerprints()
            for _ in range(calls):
                with nullcontext() if runs else blanks_spoiled():  # the second run is the one that is timed
                    run = placed.run(self.implementation)
                # The first run's results are copied, since a kernel may reuse its output buffer.
                runs.append(
                    [each if each is None else each.detach().to(CPU, copy=not runs) for each in run.results]
                )
                if len(runs) == 1:  # a backward case's outputs are not compared, and may be large
                    run.outputs.clear()
            problems += [what for what, after in placed.fingerprints().items() if after != before[what]]
        elsewhere = [each.device for each in run.results if each is not None and each.device != self.device]
        problems = [f"the result lies on {device}" for device in elsewhere] + problems

        row = self._row(sample, runs, expected, list(dict.fromkeys(problems)))
        if row.status == "fail" and not problems and self._broke_a_tie_otherwise(sample, run):
            row.status, row.message = (
                "inconclusive",
                "it broke a tie otherwise than the reference, so gradients differ",
            )
        row.time_ms = run.time_ms
        return row

    def _broke_a_tie_otherwise(self, sample: Sample, run: Run) -> bool:
        """Returns whether a backward case's forward chose other, equally right, indices."""
        if sample.wanted is None or not self.kernel.ties:
            return False
        arguments, differs = sample.arguments, False
        exact = exactly(
            lambda *wide: outputs_of(arguments.holding([*wide]).give_to(self.kernel.reference)),
            arguments.tensors,
        )
        for number, chosen in self.kernel.ties.items():
            got, right = run.outputs[number], exact[number]
            if (
                got is None
                or right is None
                or stated.as_a_tie("", got.cpu(), right, chosen, arguments).problem
            ):
                return False
            differs = differs or not torch.equal(got.cpu().long(), right.long())
        return differs

    def judge_one(self, sample: Sample, slot: Slot, got: Tensor | None, expected: Expected) -> Judgement:
        name, exact = slot.name, expected.value
        if got is None:
            if exact.any():
                return Judgement(f"{name} is missing: is the function differentiable?", max_abs_err=None)
            got = torch.zeros(exact.shape, dtype=slot.dtype)
        if got.shape != exact.shape:
            return Judgement(
                f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}", max_abs_err=None
            )
        if got.dtype != slot.dtype:
            problem = f"{name} is {dtype_name(got.dtype)}, not {dtype_name(slot.dtype)}"
            hint = (
                "" if slot.output is None else ". If that is meant, state it in the Kernel's `output_dtypes`"
            )
            return Judgement(problem + hint, max_abs_err=None)
        if slot.output is not None and (chosen := self.kernel.ties.get(slot.output)):
            return stated.as_a_tie(name, got, exact, chosen, sample.arguments)
        if self.kernel.compare:
            return stated.by_comparison(name, got, exact, self.kernel.compare)
        if tolerance := stated.tolerance_for(self.kernel, slot.dtype):
            return stated.within_tolerance(name, got, exact, *tolerance)
        return judge(name, got, expected)

    def _row(
        self, sample: Sample, runs: list[list[Tensor | None]], expected: list[Expected], problems: list[str]
    ) -> Row:
        slots, repeatable = slots_of(sample), digest(runs[0]) == digest(runs[1])
        judged = [
            self.judge_one(sample, slot, got, wanted)
            for run in (runs[:1] if repeatable else runs)
            for slot, got, wanted in zip(slots, run, expected, strict=True)
        ]
        problems = [each.problem for each in judged if each.problem][: len(slots)] + problems
        doubts = list(dict.fromkeys(each.doubt for each in judged if each.doubt))
        is_empty = not any(each.value.numel() for each in expected)
        if is_empty:  # then it is right by its shape and its dtype
            doubts = []
        pairs = [(got, each.value) for got, each in zip(runs[0], expected, strict=True)]
        row = Row("pass", "", deterministic=repeatable)
        if problems or (self.deterministic and not repeatable):
            row.status = "fail"
        elif doubts:
            row.status, problems = "inconclusive", doubts
            unsure = (pair for pair, each in zip(pairs, judged, strict=False) if each.doubt)
            row.codes += [Code.LARGE_ERROR] * any(_is_far(got, exact) for got, exact in unsure)
        elif is_empty:
            problems, row.codes = ["the result has no elements"], [Code.EMPTY]
        if any(each.is_reduced for each in expected):
            row.codes.append(Code.REDUCED)
        if any(each.has_perturbed_inputs for each in expected):
            row.codes.append(Code.PERTURBED_INPUTS)
        row.message = "; ".join(problems if repeatable else [*problems, "not deterministic: two runs differ"])
        row.max_abs_err = max(
            (each.max_abs_err for each in judged if each.max_abs_err is not None), default=None
        )
        if measured := [each for each in judged if each.ratio is not None]:
            worst = max(measured, key=lambda each: each.ratio or 0)
            row.error, row.allowed, row.ratio = worst.error, worst.allowed, worst.ratio
        row.worst = [element for each in judged for element in each.worst]
        row.verdicts = {rule: other_rules.verdict(rule, pairs) for rule in self.rules}
        return row


def _is_far(got: Tensor | None, exact: Tensor) -> bool:
    error = exact if got is None else got.to(exact.dtype) - exact
    return bool(error.abs().nan_to_num(0, 0).sum() > 1.5 * A_FEW_PERCENT * exact.abs().nan_to_num(0, 0).sum())


def slots_of(sample: Sample) -> list[Slot]:
    names, tensors = sample.arguments.names, sample.arguments.tensors
    if sample.wanted is not None:
        if len(sample.wanted) == 1:
            return [Slot("the gradient", tensors[sample.wanted[0]].dtype)]
        return [Slot(f"gradient {names[place]}", tensors[place].dtype) for place in sample.wanted]
    slots = [
        Slot("the output" if len(sample.outputs) == 1 else f"output {number}", output.dtype, number)
        for number, output in enumerate(sample.outputs)
        if output is not None
    ]
    return slots + [Slot(f"argument {names[place]}", tensors[place].dtype) for place in sample.written]
