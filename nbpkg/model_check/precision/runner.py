"""Runs the same hooked training step any number of times: from one state and one seed, with dropout off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbpkg.model_check.dropout import WithoutDropout
from nbpkg.model_check.precision.hooks import LOSS, BoundaryHooks, Convert
from nbpkg.model_check.precision.replay import Replay
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.runtime.randomness import seed_everything
from nbpkg.step.autocast import autocasting
from nbpkg.step.batch import Batch
from nbpkg.step.loss import Objective
from nbpkg.step.session import Session


@dataclass
class Runner:
    """A model in its session, with a batch and a loss."""

    session: Session
    batch: Batch
    objective: Objective
    autocast: torch.dtype | None = None

    @property
    def model(self) -> nn.Module:
        return self.session.model

    def run(
        self,
        hooks: BoundaryHooks,
        replay: Replay,
        *contexts: AbstractContextManager[Any],
        convert: Convert = torch.clone,
        backward: bool = True,
    ) -> None:
        """Runs forward and backward inside `contexts`, on a batch that `convert` copies. Then restores the model."""
        batch, device = self.batch.converted(convert), self.session.device
        with ExitStack() as stack:
            for each in [self._fresh_start(), *contexts, replay.active(hooks), WithoutDropout(), hooks.installed()]:
                stack.enter_context(each)
            with autocasting(device, self.autocast):
                output = batch.give_to(self.model)
                if "" in hooks.modules:  # the loss is checked with the whole model, and not with a part
                    loss = hooks.call(LOSS, self.objective, (output, batch.targets), {})
                else:
                    loss = self.objective(output, batch.targets)
            del output
            hooks.in_backward = True
            if backward and loss.requires_grad:
                # Unlike `loss.backward()`, this leaves function modes on for what a checkpoint recomputes.
                edge = torch.autograd.graph.get_gradient_edge(loss)
                with autocasting(device, None):
                    torch.autograd.backward([edge], [torch.ones_like(loss)])  # type: ignore[list-item]

    @contextmanager
    def _fresh_start(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.session.rewind)
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph has no module boundaries
            stack.callback(megatron.save_tracker_state())
            if megatron.is_megatron(self.model):
                stack.enter_context(megatron.own_scratch_space(self.model))
            for module in self.model.modules():
                if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would depend on the dtype
                    module.eps = torch.finfo(torch.float32).eps
            seed_everything(0, self.session.device)
            yield
