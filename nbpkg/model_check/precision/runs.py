"""Runs a step under hooks, in such a way that every run of it does the same."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from nbpkg.model_check.precision.difference import dense_real, sketch
from nbpkg.model_check.precision.dropout import WithoutDropout
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, BoundaryHooks, Convert, Site
from nbpkg.model_check.precision.new_weights import NewWeights
from nbpkg.model_check.precision.replay import Replay
from nbpkg.model_check.precision.storage import offloading
from nbpkg.results.progress import progress_bar
from nbpkg.runtime.float64 import to_float64
from nbpkg.runtime.private import unobserved
from nbpkg.step.session import Session
from nbpkg.step.step import Step


class CheckedStep(Step):
    """A step, with the options that all its runs share."""

    new_weights: NewWeights | None = None
    is_large = False  # then what autograd saves on the CPU goes to disk
    tensors_to_show = 0  # the length of each run's progress bar, if there is one

    def on(self, session: Session) -> "CheckedStep":
        """Returns the same step of another model."""
        other = CheckedStep(session, self.batch)
        other.new_weights, other.is_large = self.new_weights, self.is_large
        other.tensors_to_show = self.tensors_to_show
        return other

    def with_weights(self, new_weights: NewWeights) -> "CheckedStep":
        other = copy(self)
        other.new_weights = new_weights
        return other

    @contextmanager
    def isolated(self, seed: int) -> Iterator[None]:
        with super().isolated(seed):
            if self.new_weights:
                self.new_weights.apply(self.model)
            yield


def run_hooked(
    step: CheckedStep,
    title: str,
    hooks: BoundaryHooks,
    replay: Replay,
    *contexts: AbstractContextManager[Any],
    convert: Convert = torch.clone,
    backward: bool = True,
) -> None:
    """Runs a step inside `contexts`, from a fixed seed and with dropout off, and then restores the model.

    `title` is for the progress bar, and `convert` copies each tensor of the batch.
    """

    def hooked_loss(*args: Any) -> Tensor:
        return hooks.call(LOSS, step.objective, args, {})

    batch = step.batch.map(convert)
    with step.isolated(seed=0), ExitStack() as stack:
        for module in step.model.modules():
            if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would depend on the dtype
                module.eps = torch.finfo(torch.float32).eps
        # Without early stopping, a recomputed module's output is seen too.
        for each in [
            set_checkpoint_early_stop(False),
            *contexts,
            replay.active(hooks),
            WithoutDropout(hooks),
        ]:
            stack.enter_context(each)
        stack.enter_context(hooks.installed())
        if step.is_large:
            stack.enter_context(offloading(step.model, hooks.needs_backward))
        if step.tensors_to_show:
            hooks.on_progress = stack.enter_context(
                progress_bar(step.tensors_to_show, title, "tensor", True)
            ).update
        before = _buffers(hooks)
        loss = step.forward(batch, hooked_loss if "" in hooks.modules else None)  # only with the root module
        _pass_changes(before, hooks)
        hooks.in_backward = True
        if backward:
            step.backward(loss)


@unobserved()
def _buffers(hooks: BoundaryHooks) -> dict[tuple[str, str], Tensor]:
    return {
        (path, name): buffer.detach().clone()
        for path, module in hooks.modules.items()
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    }


@unobserved()
def _pass_changes(before: dict[tuple[str, str], Tensor], hooks: BoundaryHooks) -> None:
    """Gives the hooks a sketch of how forward has changed each buffer. A cache that has grown is left out."""
    for (path, name), old in before.items():
        new = hooks.modules[path]._buffers.get(name)
        if new is not None and new.shape == old.shape:
            old, new = (dense_real(to_float64(each)).double() for each in (old, new.detach().clone()))
            site = Site(path, "forward", name, OUTSIDE, (f"{path}.{name}".lstrip("."), "change"))
            hooks.on_tensor(site, sketch((new - old).masked_fill_((new == old) | old.isnan(), 0)))
