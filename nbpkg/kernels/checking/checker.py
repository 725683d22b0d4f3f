"""Checks one case: runs the reference and the implementation, and compares them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nbpkg.errors import Error, Unsupported, check_count, describe, suggest
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking import other_rules
from nbpkg.kernels.checking.error_model import Expected
from nbpkg.kernels.checking.execution import (
    DeviceInputs,
    Execution,
    OutputMismatch,
    fill_free_blocks,
    fill_uninitialized_memory,
)
from nbpkg.kernels.checking.reference import Reference
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.checking.rule import SENSITIVITY, Judgement, judge
from nbpkg.kernels.checking.sample import (
    ReferenceFailure,
    ResultSpec,
    Sample,
    in_float64,
    make_sample,
    outputs_of,
)
from nbpkg.kernels.columns import Code
from nbpkg.kernels.golden.keys import digest
from nbpkg.kernels.inputs import NoRoomForStride
from nbpkg.kernels.kernel import (
    Function,
    Kernel,
    compares_with_arguments,
    default_backend,
    find_kernel,
    tolerance_for,
)
from nbpkg.results.sharing import redact
from nbpkg.runtime import devices, tf32
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name


@dataclass
class Checker:
    """All the settings of a sweep except its cases. It can be pickled for another process."""

    kernel: Kernel
    implementation: Function
    device: torch.device
    seed: int
    accumulate: str
    rules: Sequence[str]
    deterministic: bool
    cache_reference: bool = False  # only a built-in's reference is known to depend on its arguments alone
    importable_name: str | None = None  # for an implementation that cannot be named by introspection
    used_outputs: list[int] | None = None  # set if only these outputs of that named function are judged
    backend: str | None = None  # None if the implementation was given as a function
    timeout: float | None = None  # None unless cases run in another process

    def check(self, case: Case) -> Row:
        """Returns the case's row. An exception becomes a row too."""
        try:
            if reason := devices.why_unsupported(FLOAT_TYPES[case["dtype"]], self.device):
                raise Unsupported(reason)
            with self.context():
                return self._check(case)
        except NoRoomForStride as error:
            return Row("unsupported", str(error), codes=[Code.NO_HUGE_STRIDE])
        except OutputMismatch as error:
            return Row("fail", str(error))
        except (Exception, SystemExit) as error:
            message = error_message(error)
            if isinstance(error, ReferenceFailure):
                return Row("inconclusive", message, codes=[Code.REFERENCE_FAILED])
            return Row("unsupported" if isinstance(error, NotImplementedError) else "error", message)

    @contextmanager
    def context(self) -> Iterator[None]:
        """Selects the device, and enables autograd whatever the caller's settings are."""
        with devices.selected(self.device), torch.inference_mode(False), torch.enable_grad():
            yield

    def sample(self, case: Case) -> Sample:
        return make_sample(self.kernel, case, self.seed, self.device)

    def on_device(self, case: Case, sample: Sample) -> DeviceInputs:
        return DeviceInputs(self.kernel, case, sample, self.device)

    def expected(self, case: Case, sample: Sample) -> list[Expected]:
        """Returns what the reference gives for each of the sample's results."""
        dtype = FLOAT_TYPES[case["dtype"]]
        accumulator = dtype if self.accumulate == "input" else torch.promote_types(dtype, torch.float32)
        reference = Reference(self.kernel, sample, dtype, accumulator, tf32.allowed_formats(self.device))
        try:
            return reference.expected(self.cache_reference)
        except Exception as error:
            raise ReferenceFailure(error) from error

    def _check(self, case: Case) -> Row:
        sample = self.sample(case)
        if sample.differentiated is not None and not (sample.differentiated and sample.periods):
            return Row("inconclusive", "nothing to compare: no float output depends on a float argument")
        if not sample.results:
            return Row(
                "inconclusive", "nothing to compare: the reference neither returns nor writes a tensor"
            )
        expected = self.expected(case, sample)

        sizes = [
            each.value.numel() * spec.dtype.itemsize
            for each, spec in zip(expected, sample.results, strict=True)
        ]
        runs: list[list[Tensor | None]] = []
        writes: list[str] = []
        # Two calls, the second of which is timed. If a call may overwrite its inputs, each gets its own.
        for calls in [1, 1] if self.kernel.overwrites else [2]:
            inputs = self.on_device(case, sample)
            before = inputs.checksums()
            for _ in range(calls if inputs.has_large_gradient else 0):
                with fill_uninitialized_memory():
                    inputs.run_forward_ahead(self.implementation)
            for _ in range(calls):
                is_first = not runs
                with fill_uninitialized_memory() if is_first else nullcontext():
                    fill_free_blocks(sizes, self.device)  # each time, as one fill can miss
                    execution = inputs.run(self.implementation)
                runs.append(execution.results_on_cpu(copy=is_first))  # a kernel may reuse its output buffer
                if is_first:  # a backward case's outputs are not compared, and may be large
                    execution.outputs.clear()
            writes += [what for what, checksum in inputs.checksums().items() if checksum != before[what]]
            writes += inputs.writes_to_gradients()
        found_on = [each.device for each in execution.results if each is not None]
        failures = [f"the result is on {device}" for device in found_on if device != self.device] + writes

        row = self._row(sample, runs, expected, list(dict.fromkeys(failures)))
        if row.status == "fail" and not failures and self._broke_ties_differently(sample, execution):
            row.status = "inconclusive"
            row.message = "it broke a tie differently from the reference, so the gradients differ"
        row.time_ms = execution.time_ms
        return row

    def _broke_ties_differently(self, sample: Sample, execution: Execution) -> bool:
        """Returns whether a backward case's forward selected different but equally correct indices."""
        if sample.differentiated is None or not self.kernel.ties:
            return False
        arguments, differs = sample.arguments, False
        exact_outputs = in_float64(
            lambda tensors: outputs_of(arguments.with_tensors(tensors).call(self.kernel.reference)),
            arguments.tensors,
        )
        for index, select in self.kernel.ties.items():
            got, exact = execution.outputs[index], exact_outputs[index]
            if got is None or exact is None:
                return False
            if other_rules.judge_indices("", got.cpu(), exact, select, arguments).failure:
                return False
            differs = differs or not torch.equal(got.cpu().long(), exact.long())
        return differs

    def judge(self, sample: Sample, spec: ResultSpec, got: Tensor | None, expected: Expected) -> Judgement:
        """Judges one result. If it overwrites an argument, leaving that unchanged must not pass as well."""
        judgement, before = self._by_rule(sample, spec, got, expected), spec.before
        if before is None or judgement.failure or not _is_changed(before, expected.value):
            return judgement
        if not self._by_rule(sample, spec, before, expected).failure:
            judgement.inconclusive = f"leaving {spec.name} unchanged would also have been accepted"
        return judgement

    def _by_rule(self, sample: Sample, spec: ResultSpec, got: Tensor | None, expected: Expected) -> Judgement:
        """Judges one result, by the rule that the Kernel asks for."""
        name, exact = spec.name, expected.value
        if got is None:
            if exact.any():
                return Judgement(f"{name} is missing: is the function differentiable?")
            got = torch.zeros(exact.shape, dtype=spec.dtype)
        compare = self.kernel.compare
        if compare and compares_with_arguments(self.kernel):
            compare = partial(sample.arguments.call, compare)
        elif got.shape != exact.shape:
            return Judgement(f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
        if got.dtype != spec.dtype:
            hint = "" if spec.output is None else ". If that is intended, set the Kernel's `output_dtypes`"
            return Judgement(f"{name} is {dtype_name(got.dtype)}, not {dtype_name(spec.dtype)}{hint}")
        if spec.output is not None and (select := self.kernel.ties.get(spec.output)):
            return other_rules.judge_indices(name, got, exact, select, sample.arguments)
        if compare:
            return other_rules.judge_by_comparison(name, got, exact, compare)
        if tolerance := tolerance_for(self.kernel, spec.dtype):
            return other_rules.judge_by_tolerance(name, got, exact, *tolerance)
        return judge(name, got, expected)

    def _row(
        self, sample: Sample, runs: list[list[Tensor | None]], expected: list[Expected], failures: list[str]
    ) -> Row:
        specs, deterministic = sample.results, digest(runs[0]) == digest(runs[1])
        judgements = [
            self.judge(sample, spec, got, each)
            for run in (runs[:1] if deterministic else runs)
            for spec, got, each in zip(specs, run, expected, strict=True)
        ]
        pairs = [(got, each.value) for got, each in zip(runs[0], expected, strict=True)]
        messages = [each.failure for each in judgements if each.failure][: len(specs)] + failures
        row = Row("pass", "", deterministic=deterministic)
        if messages or (self.deterministic and not deterministic):
            row.status = "fail"
        elif not any(each.value.numel() for each in expected):  # then shape and dtype are all there is
            messages, row.codes = ["the result has no elements"], [Code.EMPTY]
        elif messages := list(dict.fromkeys(each.inconclusive for each in judgements if each.inconclusive)):
            row.status = "inconclusive"
            unjudged = (pair for pair, each in zip(pairs, judgements, strict=False) if each.inconclusive)
            if any(_has_large_error(got, exact) for got, exact in unjudged):
                row.codes.append(Code.LARGE_ERROR)
        if not deterministic:
            messages.append("not deterministic: two runs differ")
        if row.status != "pass" and (fallback := max(each.fallback for each in expected)):
            reason = redact(fallback.splitlines()[0])[:200]
            messages.append(
                f"the allowed error is a rough estimate, as the reference fails when rounded ({reason})"
            )
        row.message = "; ".join(messages)
        row.codes += dict.fromkeys(code for each in expected for code in each.codes)
        row.max_abs_err = max((e.max_abs_err for e in judgements if e.max_abs_err is not None), default=None)
        if measured := [each for each in judgements if each.error is not None]:
            worst = max(measured, key=lambda each: each.ratio)
            row.error, row.allowed, row.ratio = worst.error, worst.allowed, worst.ratio
        row.worst = [element for each in judgements for element in each.worst]
        row.verdicts = {rule: other_rules.verdict(rule, pairs) for rule in self.rules}
        return row


def _is_changed(before: Tensor, exact: Tensor) -> bool:
    return before.shape != exact.shape or not before.to(exact.dtype).allclose(exact, 0, 0, equal_nan=True)


def _has_large_error(got: Tensor | None, exact: Tensor) -> bool:
    error = exact if got is None or got.shape != exact.shape else got.to(exact.dtype) - exact
    return bool(error.abs().nan_to_num(0, 0).sum() > 1.5 * SENSITIVITY * exact.abs().nan_to_num(0, 0).sum())


def error_message(error: BaseException) -> str:
    """Returns an exception as a row's message."""
    return redact(describe(error))[:500]


def check_settings(seed: int, accumulate: str, timeout: float) -> None:
    check_count("seed", seed, least=0)
    if accumulate not in ("float32", "input"):
        raise Error(f"`accumulate` cannot be {accumulate!r}. {suggest(accumulate, ['float32', 'input'])}")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise Error(f"`timeout` must be a positive number of seconds. Got {timeout!r}.")


def make_checker(
    kernel: str | Kernel,
    implementation: str | Function | None,
    device: str | torch.device | None,
    seed: int = 0,
    accumulate: str = "float32",
    rules: Sequence[str] = (),
    deterministic: bool = False,
    isolate: bool = False,
    timeout: float = 300,
) -> Checker:
    """Validates the arguments of `nbpkg.sweep`, and resolves the names of the kernel and the backend."""
    is_built_in = isinstance(kernel, str)
    kernel, device = find_kernel(kernel), devices.choose_device(device)
    check_settings(seed, accumulate, timeout)
    rules = [rules] if isinstance(rules, str) else list(rules)
    if unknown := [rule for rule in rules if rule not in other_rules.RULES]:
        raise Error(f"There is no rule {unknown[0]!r}. {suggest(unknown[0], other_rules.RULES)}")
    backend = None
    if not callable(implementation):
        if not kernel.backends:
            raise Error(f"Kernel {kernel.name!r} has no backends. Pass a function as `implementation`.")
        backend = default_backend(kernel.backends, device) if implementation is None else str(implementation)
        if backend not in kernel.backends:
            raise Error(f"{kernel.name} has no backend {backend!r}. {suggest(backend, kernel.backends)}")
        implementation = kernel.backends[backend]
    return Checker(
        kernel,
        implementation,
        device,
        int(seed),
        accumulate,
        rules,
        bool(deterministic),
        cache_reference=is_built_in,
        backend=backend,
        timeout=timeout if isolate else None,
    )
