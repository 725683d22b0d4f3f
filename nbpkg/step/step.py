"""One training step, forward and backward, with a meter told which block is at work."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch

from nbpkg.runtime import private, ranks
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.randomness import save_random_state
from nbpkg.step.autocast import autocasting
from nbpkg.step.batch import Batch
from nbpkg.step.loss import Loss, Objective
from nbpkg.step.session import Session
from nbpkg.step.tensors import local, tensors_of
from nbpkg.step.update import update
from nbpkg.step.wrappers import gather_parameters

Mark = Callable[[str], None]  # says that the block of this name starts now
Forward = Callable[[Batch, Mark], Any]
WHOLE = "(whole model)"
UPDATE = ("optimizer", "update")


class Step:
    """A borrowed model with one batch. It can take the same step any number of times."""

    def __init__(
        self, session: Session, batch: Batch, loss: Loss | None, autocast: torch.dtype | None = None
    ) -> None:
        self.session, self.model, self.device = session, session.model, session.device
        self.batch, self.objective, self.autocast = batch, Objective(loss), autocast
        megatron.check_packing(batch.tensors().values())
        self.trained = {
            name: tensor for name, tensor in tensors_of(self.model).items() if tensor.requires_grad
        }
        self._rewind_generators = save_random_state(self.device)
        self._rewinds = [session.rewind, self._rewind_generators, megatron.save_tracker_state()]
        self._running = Batch()

    def uncut(self, batch: Batch, mark: Mark) -> Any:
        mark(WHOLE)
        return batch.give_to(self.model)

    def rewind(self) -> None:
        """Has the next run see the weights, buffers and random numbers that the first one saw."""
        for rewind in self._rewinds:
            rewind()

    def run(self, forward: Forward, meter: Meter, updating: bool = False) -> torch.Tensor:
        """Returns the loss. The meter's labels are (block, "forward"), (block, "backward") and `UPDATE`."""
        ranks.check_in()
        self.clear_gradients(updating)
        self._rewind_generators()  # so that every run drops the same layers
        self._running = batch = self.fresh_batch()
        starts: list[tuple[int, str]] = []
        in_checkpoint = False

        def mark(block: str) -> None:
            nonlocal in_checkpoint
            number = private.next_node_number()
            # A reentrant checkpoint makes its node before it calls the block, and that node is the block's.
            known = starts[-1][0] + int(in_checkpoint) if starts else number
            in_checkpoint = not private.is_forward_grad_enabled() and number > known
            starts.append((number - 1 if in_checkpoint else number, block))
            meter.mark((block, "forward"))

        with autocasting(self.device, None), meter.running():
            with autocasting(self.device, self.autocast):
                loss = self.objective(forward(batch, mark), batch.targets)
            meter.mark(None)
            if loss.requires_grad:
                hooks = _mark_backward(loss, starts, meter)
                meter.mark((starts[-1][1], "backward"))
                loss.backward()
                meter.mark(None)
                for hook in hooks:
                    hook.remove()
            if updating:
                self.update(meter)
        return local(loss.detach())

    def update(self, meter: Meter) -> None:
        """Takes the optimizer's step, on the gradients of the last run."""
        with autocasting(self.device, None):
            meter.mark(UPDATE)
            update(self.session.optimizer, self.model)
            meter.mark(None)
            gather_parameters(self.model)

    def fresh_batch(self) -> Batch:
        """Returns a copy of the batch, for a model that writes to it."""
        return self.batch.converted(torch.clone)

    def clear_gradients(self, by_optimizer: bool = False) -> None:
        """Clears them all, or as a training loop does only those that the optimizer holds."""
        for tensor in self.session.leaves or self.trained.values():
            if hasattr(tensor, "main_grad"):
                tensor.main_grad.zero_()
            if not by_optimizer:
                tensor.grad = None
        if self.session.optimizer is not None:
            self.session.optimizer.zero_grad()

    def gradients(self) -> dict[str, torch.Tensor]:
        """Returns those of the last run, on the host, by parameter or input."""
        inputs = {name: tensor for name, tensor in self._running.tensors().items() if tensor.is_leaf}
        found = {}
        for name, tensor in (self.trained | inputs).items():
            if hasattr(tensor, "main_grad") and tensor.main_grad.any():
                found[name] = tensor.main_grad.to("cpu", copy=True)
            elif tensor.grad is not None:
                found[name] = local(tensor.grad.detach()).to_dense().cpu()
        return found


def _mark_backward(loss: torch.Tensor, starts: list[tuple[int, str]], meter: Meter) -> list[Any]:
    """Has the meter marked as backward enters each block, without adding anything to the graph.

    Autograd numbers its nodes as they are made and runs them from the highest down. So each block is a run of
    numbers, and its backward begins at its highest.
    """
    if len(starts) == 1:
        return []
    numbers = [number for number, _ in starts]
    limit = private.next_node_number()  # gradient accumulators lie above, and run as soon as they can
    highest: dict[int, tuple[int, Any]] = {}
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        number = private.node_number(node)
        span = bisect_right(numbers, number) - 1
        if span >= 0 and highest.get(span, (-1,))[0] < number < limit:
            highest[span] = number, node
    return [
        node.register_prehook(lambda _, block=starts[span][1]: meter.mark((block, "backward")))
        for span, (_, node) in highest.items()
    ]
