"""Checks that the chained blocks are equivalent to the model: the same loss, gradients and module calls."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbpkg.errors import Error, describe
from nbpkg.extraction.blocks import Blocks
from nbpkg.results.verdict import NO_BACKWARD, Finding
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import is_out_of_memory
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.meters import Meter, Stopwatch
from nbpkg.step.loss import OWN_LOSS
from nbpkg.step.step import Forward, Step

_LOSS = "the loss"
_MARGIN = 4  # times the model's own run-to-run difference, and times the dtype's epsilon
_MAX_NOISE = 0.05  # a larger relative run-to-run difference would let any chain pass

Values = dict[str, Tensor]  # the loss, and each gradient by name


class _StepResult(NamedTuple):
    values: Values
    calls: Counter[tuple[str, Any]]  # how often each leaf module with parameters ran, by the meter's label


def check_equivalence(blocks: Blocks, step: Step, meter: Meter) -> None:
    """Sets `blocks.proof`, or raises an Error that names the faulty block. `meter` measures the chain."""
    original = _run_original(blocks, step)
    try:
        chained = _run(step, blocks.chain, meter)
    except Exception as error:  # the blocks are the user's code
        if is_out_of_memory(error) or ranks.is_shared(error):
            raise
        at = meter.label[0] if isinstance(meter.label, tuple) else blocks.names[-1]
        cause = None if ranks.is_distributed() else blocks.first_divergence(step)
        failure = f"block {at!r} raises {describe(error)}"
        raise _mismatch(f"{cause} Then {failure}" if cause else failure) from error

    wrong = _unequal(original.values, chained.values)
    is_exact = not wrong
    # A second run of the original shows its noise. Ranks that share a model must run it together.
    if any(ranks.all_gather(bool(wrong))) or ranks.has_other_ranks():
        again = _run(step, step.call_model, Meter()).values
        # Tracing disables some of torch's fused paths, so the first run may be the outlier.
        is_exact = is_exact or not _unequal(again, chained.values)
        wrong = [] if is_exact else _beyond_noise(wrong, original.values, again, chained.values, step.device)
    if any(ranks.all_gather(bool(wrong))):
        # Locating the fault runs the model again, which a rank must not do alone.
        cause = None if ranks.has_other_ranks() else blocks.first_divergence(step)
        if wrong:
            raise _mismatch(cause or _locate_fault(wrong, original.values, chained.values, blocks))
    _check_calls(original, chained)
    blocks.proof = "bit for bit" if is_exact else "within rounding"
    blocks.findings = [*_loss_findings(step, original.values), *step.session.findings]
    blocks.release()


def _run_original(blocks: Blocks, step: Step) -> _StepResult:
    """Runs the first step, from which the blocks learn what they need, and sets `blocks.cold_ms`."""
    clock = Stopwatch(step.device)
    try:
        result = _run(step, blocks.observe, clock)
    except Exception as error:  # the model is the user's code
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        raise Error(f"The model itself fails on these inputs, with {describe(error)}") from error
    if not (loss := result.values[_LOSS]).isfinite().all():
        raise Error(f"The model's own loss is {loss.item()}, so the blocks cannot be checked against it.")
    blocks.cold_ms = defaultdict(float)
    for (mark, direction), ms in clock.ms.items():
        blocks.cold_ms[blocks.label_of(mark), direction] += ms
    return result


def _run(step: Step, forward: Forward, meter: Meter) -> _StepResult:
    step.restore()
    calls: Counter[tuple[str, Any]] = Counter()
    with ExitStack() as stack:
        for name, module in step.model.named_modules():
            if module._parameters and not module._modules and not isinstance(module, torch.jit.ScriptModule):
                hook = module.register_forward_pre_hook(lambda *_, n=name: calls.update([(n, meter.label)]))
                stack.enter_context(hook)
        loss = step.run(forward, meter)
    return _StepResult({_LOSS: loss.cpu(), **step.gradients()}, calls)


def _mismatch(cause: str) -> Error:
    return Error(f"The blocks do not reproduce the model: {cause}")


def _check_calls(original: _StepResult, chained: _StepResult) -> None:
    """Refuses a chain that repeats work. Its values may be right, but that work would be timed twice."""
    left = Counter(name for name, _ in original.calls.elements())
    for (name, (block, _)), times in chained.calls.items():
        left[name] -= times
        if left[name] < 0 and name:
            raise _mismatch(f"block {block!r} runs {name} again. Do cuts overlap, or is an input not listed?")


def _unequal(expected: Values, actual: Values) -> list[str]:
    def is_same(a: Tensor | None, b: Tensor | None) -> bool:
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())

    return [name for name in expected | actual if not is_same(expected.get(name), actual.get(name))]


def _beyond_noise(
    names: list[str], original: Values, again: Values, chained: Values, device: torch.device
) -> list[str]:
    """Returns those of `names` in which the chain differs by more than two runs of the original do."""
    if device.type == "cpu" and not _unequal(original, again):
        return names
    noise = {name: _distance(value, again.get(name)) for name, value in original.items()}
    gradients = [name for name in original if name != _LOSS]
    if sum(noise[name] for name in gradients) > _MAX_NOISE * sum(_norm(original[name]) for name in gradients):
        raise Error(
            "The model is not deterministic, with the same weights, inputs and RNG state, so the blocks cannot "
            "be checked against it. Does it have a generator of its own, or state outside its modules?"
        )
    limits = {name: _MARGIN * noise[name] + _tolerance(original[name]) for name in names if name in original}
    within = {name for name, limit in limits.items() if _distance(original[name], chained.get(name)) <= limit}
    return [name for name in names if name not in within]


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().cpu().double().nan_to_num(0, 0, 0).norm())


def _tolerance(tensor: Tensor) -> float:
    return _MARGIN * torch.finfo(tensor.dtype).eps * _norm(tensor) if tensor.is_floating_point() else 0


def _distance(a: Tensor, b: Tensor | None) -> float:
    if b is None or a.shape != b.shape:
        return math.inf
    a, b = a.detach().cpu().double(), b.detach().cpu().double()
    return _norm(a - b) if torch.equal(a.isfinite(), b.isfinite()) else math.inf


def differs(actual: Any, expected: Any) -> bool:
    """Returns whether the tensors in two values differ by more than rounding."""
    found, wanted = tensors_in(actual), tensors_in(expected)
    pairs = zip(wanted, found, strict=False)
    return len(found) != len(wanted) or any(_distance(a, b) > _tolerance(a) for a, b in pairs)


def _locate_fault(wrong: list[str], original: Values, chained: Values, blocks: Blocks) -> str:
    """Names the faulty block of a chain in which every block got the right inputs."""
    last = blocks.names[-1]
    if _LOSS in wrong:
        actual, expected = chained[_LOSS].item(), original[_LOSS].item()
        return f"block {last!r} leads to a loss of {actual:.9g}, where the model's is {expected:.9g}."
    # A fault corrupts the gradients of everything before it, so the last wrong one is nearest to it.
    for part in reversed(blocks.parts):
        if names := [name for name in part.parameters if name in wrong]:
            block = part.block if part.block in blocks else last
            return (
                f"the loss is right, but backward goes wrong in block {block!r} or just after it: "
                f"the gradient of {names[-1]} differs."
            )
    return f"the loss is right, but block {blocks.names[0]!r} gives a different gradient for {wrong[0]}."


def _loss_findings(step: Step, values: Values) -> Iterator[Finding]:
    if step.objective.name != OWN_LOSS:
        yield Finding("loss", "note", f"The loss is {step.objective.name}.")
    parameters = [name for name, tensor in step.trained.items() if isinstance(tensor, nn.Parameter)]
    if len(values) == 1:
        yield NO_BACKWARD
    elif missed := [name for name in parameters if name not in values]:
        count = f"{len(missed)} of {len(parameters)}"
        text = f"{count} trainable parameters got no gradient, such as {missed[0]}."
        yield Finding("no_gradient", "warning", text, "If they should train, check the loss and the batch.")
