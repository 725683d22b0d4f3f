"""Run one training step, and tell a meter which block is running."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nbpkg.runtime import private, ranks
from nbpkg.runtime.devices import autocasting
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.rng import save_rng_state, seed_everything
from nbpkg.step.batch import Batch
from nbpkg.step.loss import Objective
from nbpkg.step.optimizer import step_optimizer
from nbpkg.step.session import Session
from nbpkg.step.tensors import local, tensors_of
from nbpkg.step.wrappers import gather_parameters

Mark = Callable[[str], None]  # says that the block of this name starts now
Forward = Callable[[Batch, Mark], Any]
WHOLE = "(whole model)"
UPDATE = ("optimizer", "update")


class Step:
    """A session's model with one batch. Every run starts from the RNG state in which this was created.

    `inputs` is what the user passed, or a `Batch`. It is moved and cast like the model.
    """

    def __init__(self, session: Session, inputs: Any) -> None:
        self.session, self.model, self.device = session, session.model, session.device
        self.objective, self.autocast = Objective(session.loss), session.autocast
        self.batch = session.read_batch(inputs)
        if session.move:
            self.batch = self.batch.to(session.device, session.dtype)
        megatron.check_packing(self.batch.tensors().values())
        self.trained = {name: each for name, each in tensors_of(self.model).items() if each.requires_grad}
        self._restore_rng = save_rng_state(self.device)
        self._running = Batch()

    def call_model(self, batch: Batch, mark: Mark) -> Any:
        """The `Forward` that runs the model as one block."""
        mark(WHOLE)
        return batch.call(self.model)

    def restore(self) -> None:
        """Restores the weights, buffers and RNG state that the first run started from."""
        self.session.restore()
        self._restore_rng()

    @contextmanager
    def isolated(self, seed: int) -> Iterator[None]:
        """Provides a seeded, eager run, and afterwards undoes every change to the model."""
        with ExitStack() as stack:
            stack.callback(self.restore)
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph has no module boundaries
            if megatron.is_megatron(self.model):
                stack.enter_context(megatron.isolated_globals(self.model))
            seed_everything(seed, self.device)
            yield

    def forward(self, batch: Batch, objective: Callable[..., torch.Tensor] | None = None) -> torch.Tensor:
        """Returns the loss, computed under autocast. `objective(output, targets)` replaces `self.objective`."""
        with autocasting(self.device, self.autocast):
            return (objective or self.objective)(batch.call(self.model), batch.targets)

    def backward(self, loss: torch.Tensor) -> None:
        """Runs backward outside autocast. Unlike `loss.backward()`, it keeps function modes on for recompute."""
        if loss.requires_grad:
            edge = torch.autograd.graph.get_gradient_edge(loss)
            with autocasting(self.device, None):
                torch.autograd.backward([edge], [torch.ones_like(loss)])  # type: ignore[list-item]

    def run(self, forward: Forward, meter: Meter, updating: bool = False) -> torch.Tensor:
        """Runs a measured step, and returns the loss.

        The meter's labels are (block, "forward"), (block, "backward") and `UPDATE`.
        """
        ranks.barrier()
        self.clear_gradients(updating)
        self._restore_rng()  # so that every run drops the same layers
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
            step_optimizer(self.session.optimizer, self.model)
            meter.mark(None)
            gather_parameters(self.model)

    def fresh_batch(self) -> Batch:
        """Returns a copy of the batch, for a model that writes to it."""
        return self.batch.map(torch.clone)

    def clear_gradients(self, by_optimizer: bool = False) -> None:
        """Clears all gradients, or like a training loop only those of the optimizer's parameters."""
        for tensor in self.session.leaves or self.trained.values():
            if hasattr(tensor, "main_grad"):
                tensor.main_grad.zero_()
            if not by_optimizer:
                tensor.grad = None
        if self.session.optimizer is not None:
            self.session.optimizer.zero_grad()

    def gradients(self) -> dict[str, torch.Tensor]:
        """Returns the last run's gradients on the host, by the name of the parameter or input."""
        inputs = {name: tensor for name, tensor in self._running.tensors().items() if tensor.is_leaf}
        found = {}
        for name, tensor in (self.trained | inputs).items():
            if hasattr(tensor, "main_grad") and tensor.main_grad.any():
                found[name] = tensor.main_grad.to("cpu", copy=True)
            elif tensor.grad is not None:
                found[name] = local(tensor.grad.detach()).to_dense().cpu()
        return found


def _mark_backward(loss: torch.Tensor, starts: list[tuple[int, str]], meter: Meter) -> list[Any]:
    """Registers hooks that mark the meter as backward enters each block. Nothing is added to the graph.

    Autograd numbers its nodes as it creates them, and runs them from the highest down. So each block is a range of
    numbers, and its backward begins at its highest.
    """
    if len(starts) == 1:
        return []
    numbers = [number for number, _ in starts]
    limit = private.next_node_number()  # gradient accumulators are above this, and run as soon as they can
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
