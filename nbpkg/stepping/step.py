"""One training step, forward and backward, with a meter told which block is at work."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from nbpkg.errors import Error
from nbpkg.runtime import megatron
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.randomness import save_random_state
from nbpkg.stepping.loan import tensors_of

Inputs = dict[str, Any]
Loss = Callable[[Any], torch.Tensor]
Mark = Callable[[str], None]  # says that the block of this name starts now
Forward = Callable[[Inputs, Mark], Any]
WHOLE = "(whole model)"


def tensors_in(value: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            found += tensors_in([getattr(leaf, each.name, None) for each in fields(leaf)])
    return found


def frozen(value: Any) -> Any:
    """`value` with its tensors copied out of the graph."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def default_loss(output: Any) -> torch.Tensor:
    """The output's own loss, else the mean of its first floating tensor."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for tensor in tensors_in([own, output]):
        if tensor.is_floating_point():
            return tensor.mean() if tensor.ndim else tensor
    raise Error(f"The output, a {type(output).__name__}, has no floating tensor. Pass `loss=`.")


def check_inputs(inputs: Any) -> Inputs:
    if not isinstance(inputs, Mapping) or not all(isinstance(key, str) for key in inputs):
        raise Error(
            f"`inputs` must be a dict of the model's keyword arguments, not a {type(inputs).__name__}."
        )
    return dict(inputs)


def placed(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`value` with its tensors on `device`, and the floating ones in `dtype`."""
    return _with_tensors(
        value, lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None)
    )


def _with_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A deep copy in which each tensor is converted, and starts a graph of its own."""
    memo = {id(t): convert(t.detach()).requires_grad_(t.requires_grad) for t in tensors_in(value)}

    def copied(leaf: Any) -> Any:
        try:
            return leaf if callable(leaf) else copy.deepcopy(leaf, memo)
        except Exception:  # a process group, say
            return leaf

    return tree_map(copied, value)


class Step:
    """A borrowed model with one batch. It can take the same step any number of times."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        loss: Loss | None,
        device: torch.device,
        rewind: Callable[[], None],
    ) -> None:
        self.model, self.inputs, self.loss, self.device = model, inputs, loss or default_loss, device
        self._rewind_generators = save_random_state(device)
        self._rewinds = [rewind, self._rewind_generators, megatron.save_tracker_state()]
        self._trained = {name: tensor for name, tensor in tensors_of(model).items() if tensor.requires_grad}
        self._batch: Inputs = {}

    def uncut(self, inputs: Inputs, mark: Mark) -> Any:
        mark(WHOLE)
        return self.model(**inputs)

    def rewind(self) -> None:
        """The next run will see the weights, buffers and random numbers that the first one saw."""
        for rewind in self._rewinds:
            rewind()

    def run(self, forward: Forward, meter: Meter) -> torch.Tensor:
        """Returns the loss. The meter's labels are (block, "forward") and (block, "backward")."""
        self.clear_gradients()
        self._rewind_generators()  # so that every run drops the same layers
        self._batch = batch = self.fresh_batch()
        starts: list[tuple[int, str]] = []
        wrapped = False

        def mark(block: str) -> None:
            nonlocal wrapped
            number = torch.autograd._get_sequence_nr()
            # Inside a reentrant checkpoint, the block's node has been made already.
            early = not torch._C._is_fwd_grad_enabled() and starts and number > starts[-1][0] + wrapped
            wrapped = bool(early)
            starts.append((number - wrapped, block))
            meter.mark((block, "forward"))

        with meter.running():
            loss = self.loss(forward(batch, mark))
            meter.mark(None)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise Error(f"The loss must be a tensor with one element, and is of {got}.")
            if loss.requires_grad:
                hooks = _mark_backward(loss, starts, meter)
                meter.mark((starts[-1][1], "backward"))
                loss.backward()
                meter.mark(None)
                for hook in hooks:
                    hook.remove()
        return loss.detach()

    def fresh_batch(self) -> Inputs:
        """A copy of the inputs, for a model that writes to them."""
        return _with_tensors(self.inputs, torch.clone)

    def clear_gradients(self) -> None:
        for tensor in self._trained.values():
            tensor.grad = None
            if hasattr(tensor, "main_grad"):
                tensor.main_grad.zero_()

    def gradients(self) -> dict[str, torch.Tensor]:
        """Those of the last run, on the host, by parameter or input."""
        tensors = dict(self._trained)
        for key, value in self._batch.items():
            tensors |= {f"inputs[{key!r}]" + "'" * n: t for n, t in enumerate(tensors_in(value)) if t.is_leaf}
        found = {}
        for name, tensor in tensors.items():
            # Where Megatron accumulates into `main_grad` itself, `grad` is a placeholder.
            fused = getattr(tensor, "grad_added_to_main_grad", False)
            gradient = tensor.main_grad.clone() if fused or _only_main(tensor) else tensor.grad  # type: ignore[attr-defined]
            if gradient is not None:
                found[name] = gradient.detach().to_dense().cpu()
        return found


def _only_main(tensor: torch.Tensor) -> bool:
    return tensor.grad is None and hasattr(tensor, "main_grad")


def _mark_backward(loss: torch.Tensor, starts: list[tuple[int, str]], meter: Meter) -> list[Any]:
    """Has the meter marked as backward enters each block, without adding anything to the graph.

    Autograd numbers its nodes as they are made and runs them from the highest down. So each block is a run of
    numbers, and its backward begins at its highest.
    """
    if len(starts) == 1:
        return []
    numbers = [number for number, _ in starts]
    limit = torch.autograd._get_sequence_nr()  # gradient accumulators lie above, and run as soon as they can
    highest: dict[int, tuple[int, Any]] = {}
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        number = node._sequence_nr()
        span = bisect_right(numbers, number) - 1
        if span >= 0 and highest.get(span, (-1,))[0] < number < limit:
            highest[span] = number, node
    return [
        node.register_prehook(lambda _, block=starts[span][1]: meter.mark((block, "backward")))
        for span, (_, node) in highest.items()
    ]
