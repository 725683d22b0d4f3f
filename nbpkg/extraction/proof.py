"""The check that the chained blocks are the model: the same loss, the same gradients, the same work."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.extraction.blocks import Blocks
from nbpkg.results.verdict import NO_BACKWARD, Finding
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import is_out_of_memory
from nbpkg.runtime.meters import Meter, Stopwatch
from nbpkg.step.loss import OWN_LOSS
from nbpkg.step.step import Forward, Step
from nbpkg.step.tensors import tensors_in

EXACT, ROUNDED = "bit for bit", "within rounding"
_LOSS = "the loss"
_MARGIN = 4  # times the model's own run-to-run difference, and times the dtype's epsilon
_MAX_DRIFT = 0.05  # a model that differs from itself by more, relatively, would let any chain pass


@dataclass
class _Outcome:
    values: dict[str, torch.Tensor]  # the loss, and each gradient by name
    calls: Counter[tuple[str, Any]]  # how often each module with parameters ran, and in which span


def prove(blocks: Blocks, step: Step, meter: Meter) -> None:
    """Sets `blocks.proof`, or raises an error that names the block at fault. `meter` measures the chain."""
    clock = Stopwatch(step.device)
    try:
        real = _outcome(step, blocks.observe, clock)
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        raise Error(f"The model itself fails on these inputs, with {describe(error)}") from error
    if not real.values[_LOSS].isfinite().all():
        raise Error(
            f"The model's own loss is {real.values[_LOSS].item()}, so nothing can be proven against it."
        )
    blocks.cold_ms = defaultdict(float)
    for (mark, direction), ms in clock.ms.items():
        blocks.cold_ms[blocks.label_of(mark), direction] += ms

    try:
        chained = _outcome(step, blocks.chain, meter)
    except Exception as error:
        if is_out_of_memory(error) or ranks.is_known_to_all(error):
            raise
        at = meter.label[0] if isinstance(meter.label, tuple) else blocks.names[-1]
        cause = blocks.first_fault(step) if ranks.is_alone() else None
        raise _refusal(f"{cause + ' Then ' if cause else ''}block {at!r} raises {describe(error)}") from error

    wrong = _unequal(real, chained)
    exact = not wrong
    # That takes one more step, which ranks that share a model must take together.
    if any(ranks.gather(bool(wrong))) or ranks.has_other_ranks():
        again = _outcome(step, step.uncut, Meter())
        # Watching a call closely keeps torch from some fused paths, so the first run may be the odd one.
        exact = exact or not _unequal(again, chained)
        wrong = [] if exact else _beyond_rounding(wrong, real, again, chained, step.device)
    blocks.proof = EXACT if exact else ROUNDED
    if any(ranks.gather(bool(wrong))):
        # Looking for the fault runs the model again, which a rank must not do alone.
        cause = None if ranks.has_other_ranks() else blocks.first_fault(step)
        if wrong:
            raise _refusal(cause or _blame(wrong, real, chained, blocks))
    _check_calls(real, chained)
    blocks.findings = [*_about_the_loss(step, real), *step.session.findings]
    blocks.forget()


def _about_the_loss(step: Step, real: _Outcome) -> Iterator[Finding]:
    if step.objective.name != OWN_LOSS:
        yield Finding("loss", "note", f"The loss is {step.objective.name}.")
    parameters = [name for name, tensor in step.trained.items() if isinstance(tensor, nn.Parameter)]
    missed = [name for name in parameters if name not in real.values]
    if len(real.values) == 1:
        yield NO_BACKWARD
    elif missed:
        text = (
            f"{len(missed)} of {len(parameters)} trainable parameters got no gradient, such as {missed[0]}."
        )
        yield Finding("no_gradient", "warning", text, "If they should train, check the loss and the batch.")


def _refusal(cause: str) -> Error:
    return Error(f"The blocks do not reproduce the model: {cause}")


def _outcome(step: Step, forward: Forward, meter: Meter) -> _Outcome:
    step.rewind()
    with _counting_calls(step.model, meter) as calls:
        loss = step.run(forward, meter)
    return _Outcome({_LOSS: loss.cpu(), **step.gradients()}, calls)


@contextmanager
def _counting_calls(model: nn.Module, meter: Meter) -> Iterator[Counter[tuple[str, Any]]]:
    calls: Counter[tuple[str, Any]] = Counter()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if module._parameters and not module._modules and not isinstance(module, torch.jit.ScriptModule):
                hook = module.register_forward_pre_hook(lambda *_, n=name: calls.update([(n, meter.label)]))
                stack.enter_context(hook)
        yield calls


def _check_calls(real: _Outcome, chained: _Outcome) -> None:
    """Refuses a chain that does work twice, which would be timed twice though its numbers are right."""
    left = Counter(name for name, _ in real.calls.elements())
    for (name, (block, _)), times in chained.calls.items():
        left[name] -= times
        if left[name] < 0 and name:
            raise _refusal(f"block {block!r} runs {name} again. Do cuts overlap, or is an input not listed?")


def _unequal(real: _Outcome, other: _Outcome) -> list[str]:
    def same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())

    return [
        name for name in real.values | other.values if not same(real.values.get(name), other.values.get(name))
    ]


def _beyond_rounding(
    names: list[str], real: _Outcome, again: _Outcome, chained: _Outcome, device: torch.device
) -> list[str]:
    """Returns those of `names` that differ by more than the model differs from itself."""
    if device.type == "cpu" and not _unequal(real, again):
        return names
    drift = {name: _distance(value, again.values.get(name)) for name, value in real.values.items()}
    gradients = [name for name in drift if name != _LOSS]
    if sum(drift[name] for name in gradients) > _MAX_DRIFT * sum(_size(real.values[n]) for n in gradients):
        raise Error(
            "The model does not repeat itself, with the same weights, inputs and random state, so nothing "
            "can be proven against it. Does it have a generator of its own, or state outside its modules?"
        )
    return [
        name
        for name in names
        if name not in real.values
        or not _distance(real.values[name], chained.values.get(name))
        <= _MARGIN * drift[name] + _rounding(real.values[name])
    ]


def _size(tensor: torch.Tensor) -> float:
    return float(tensor.detach().cpu().double().nan_to_num(0, 0, 0).norm())


def _rounding(tensor: torch.Tensor) -> float:
    return _MARGIN * torch.finfo(tensor.dtype).eps * _size(tensor) if tensor.is_floating_point() else 0


def _distance(a: torch.Tensor, b: torch.Tensor | None) -> float:
    if b is None or a.shape != b.shape:
        return float("inf")
    a, b = a.detach().cpu().double(), b.detach().cpu().double()
    return _size(a - b) if torch.equal(a.isfinite(), b.isfinite()) else float("inf")


def differs(value: Any, real: Any) -> bool:
    """Returns whether two values hold other tensors, beyond rounding."""
    found, expected = tensors_in(value), tensors_in(real)
    pairs = zip(expected, found, strict=False)
    return len(found) != len(expected) or any(_distance(a, b) > _rounding(a) for a, b in pairs)


def _blame(wrong: list[str], real: _Outcome, chained: _Outcome, blocks: Blocks) -> str:
    """Returns the block at fault, for a chain in which every block took the right values."""
    if _LOSS in wrong:
        got, expected = chained.values[_LOSS].item(), real.values[_LOSS].item()
        return (
            f"block {blocks.names[-1]!r} leads to a loss of {got:.9g}, where the model's is {expected:.9g}."
        )
    # A fault spoils the gradients of all that comes before it, so the latest wrong one is nearest to it.
    for part in reversed(blocks.parts):
        if names := [name for name in part.parameters if name in wrong]:
            block = part.block if part.block in blocks else blocks.names[-1]
            return (
                f"the loss is right, but backward goes wrong in block {block!r} or just after it: "
                f"the gradient of {names[-1]} differs."
            )
    return f"the loss is right, but block {blocks.names[0]!r} gives another gradient for {wrong[0]}."
