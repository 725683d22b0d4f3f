"""Dropout is off in a checked step, since two runs would not drop alike. Each of its calls is checked on the side."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from nbpkg.model_check.precision.difference import MARGIN, rounding_error
from nbpkg.model_check.precision.hooks import BoundaryHooks, DropoutCall
from nbpkg.runtime import private
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.rng import save_rng_state

_ELEMENTWISE = ("dropout", "native_dropout")
_BY_CHANNEL = ("dropout1d", "dropout2d", "dropout3d", "feature_dropout")
# For each function, the position and the name of its dropout argument.
_ARGUMENTS = {
    **dict.fromkeys([*_ELEMENTWISE, *_BY_CHANNEL, "alpha_dropout", "feature_alpha_dropout"], (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    "npu_fusion_attention": (9, "keep_prob"),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # their only float argument is the dropout probability
_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class WithoutDropout(TorchFunctionMode):
    """Disables dropout in modules, functions and attention kernels, and tells the hooks of each call."""

    def __init__(self, hooks: BoundaryHooks) -> None:
        super().__init__()
        self.hooks = hooks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0].rstrip("_"), kwargs or {}
        if name in _RECURRENT:
            args = [0.0 if isinstance(each, float) else each for each in args]
        elif name in _ARGUMENTS:
            position, keyword = _ARGUMENTS[name]
            off = float(keyword == "keep_prob")
            given = args[position] if position < len(args) else kwargs.get(keyword, off)
            self._report(name, abs(off - float(given)), func, args, kwargs)
            if position < len(args):
                args = [*args[:position], off, *args[position + 1 :]]
            else:
                kwargs = kwargs | {keyword: off}
        return func(*args, **kwargs)

    @private.unobserved()
    def _report(self, name: str, p: float, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        is_plain = _ARGUMENTS[name][1] == "p"
        is_on = args[2] if is_plain and len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
        tensor = tensors_in((args, kwargs))[0]
        if not (is_on and p) or private.is_transformed():
            self.hooks.on_dropout(DropoutCall(0.0, 0, lambda: None))
            return

        def run(x: Tensor) -> Tensor:
            return tensors_in(func(x, *args[1:], **kwargs))[0]

        has_mask = name in _ELEMENTWISE + _BY_CHANNEL and bool(args)
        check = partial(_fault, run, tensor, p, name in _ELEMENTWISE) if has_mask else lambda: None
        self.hooks.on_dropout(DropoutCall(p, int(torch.randint(2**30, (), device=tensor.device)), check))


@private.unobserved()
def module_fault(module: Any, args: tuple[Any, ...]) -> str | None:
    """Returns what is wrong with a subclass of dropout, or with one whose `forward` or function is patched."""
    if (
        not isinstance(module, _MODULES)
        or not module.training
        or len(args) != 1
        or not torch.is_tensor(args[0])
    ):
        return None
    return _fault(module.forward, args[0], module.p, type(module) is nn.Dropout)


def _fault(dropout: Callable[[Tensor], Tensor], like: Tensor, p: float, is_elementwise: bool) -> str | None:
    """Runs dropout on values of its own. Given the mask, both its output and its gradient are known."""
    if (
        not (0 < p < 1 and like.is_floating_point() and like.numel())
        or like.layout != torch.strided
        or like.is_nested
    ):
        return None
    restore_rng = save_rng_state(like.device)
    with (
        torch.enable_grad(),
        saved_tensors_hooks(Tensor.detach, lambda each: each),
    ):  # hidden from a checkpoint
        x = (torch.rand_like(like) + 1).requires_grad_()
        output = dropout(x.clone())
        (gradient,) = torch.autograd.grad(output, x, x.to(output.dtype)) if output.requires_grad else [0 * x]
    restore_rng()
    kept = output != 0
    share, expected = float(kept.float().mean()), x.detach().float() * kept / (1 - p)
    if (
        is_elementwise
        and abs(share - (1 - p)) > 0.01 + 6 * math.sqrt(p * (1 - p) / x.numel()) + 2 / x.numel()
    ):
        return f"its dropout keeps {share:.0%} of the elements, with p = {p:g}"
    for dim in (dim for dim, size in enumerate(kept.shape) if is_elementwise and size > 1):
        if p * (1 - p) * kept.numel() > 50 and torch.equal(kept, kept.roll(1, dim)):
            return f"its dropout repeats one mask along dimension {dim}"
    allowed = MARGIN * max(rounding_error(x.dtype), rounding_error(output.dtype)) * expected.norm()
    for what, found in [("output", output.detach()), ("gradient", gradient)] if share < 1 else ():
        if not torch.dist(found.float(), expected) <= allowed:
            return f"given the mask, the {what} of its dropout is not scaled by 1 / (1 - p)"
    return None
