"""A step in which every tensor and gradient that crosses a module's edge can be seen, and replaced."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbpkg.errors import Error
from nbpkg.runtime.private import tree_map_only
from nbpkg.stepping.batch import Batch
from nbpkg.stepping.calls import intercepted
from nbpkg.stepping.loss import Loss

LOSS = "(loss)"


class Place(NamedTuple):
    module: str  # the one whose own code computed the value
    direction: str
    tensor: str
    serial: tuple[Any, ...]  # tells calls and tensors apart, in the same way in every run


Visit = Callable[[Place, Tensor], Tensor]


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, visit: Visit, ahead: Place, back: Place) -> Tensor:
        ctx.visit, ctx.place = visit, back
        return visit(ahead, tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return ctx.visit(ctx.place, gradient), None, None, None


def tapped_step(model: nn.Module, inputs: Batch, loss: Loss, visit: Visit) -> None:
    """Whatever `visit` returns goes on in place of what it was given."""
    running, calls = [LOSS], Counter[str]()

    def tapped(value: Any, ahead: tuple[str, str], back: tuple[str, str], serial: tuple[Any, ...]) -> Any:
        done: dict[int, Tensor] = {}

        def tap(tensor: Tensor) -> Tensor:
            if id(tensor) not in done and tensor.layout == torch.strided:
                which = (*serial, tensor.shape, tensor.is_floating_point())
                calls[repr(which)] += 1
                which += (calls[repr(which)],)
                places = (
                    Place(ahead[0], "forward", ahead[1], which),
                    Place(back[0], "backward", back[1], which),
                )
                done[id(tensor)] = _Tap.apply(tensor, visit, *places)
            return done.get(id(tensor), tensor)

        return tree_map_only(Tensor, tap, value)

    def around(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller = running[-1]
        args, kwargs = tapped((args, kwargs), (caller, f"input of {path}"), (path, "input"), (path, "in"))
        running.append(path)
        try:
            return tapped(
                run(*args, **kwargs), (path, "output"), (caller, f"output of {path}"), (path, "out")
            )
        finally:
            running.pop()

    with ExitStack() as stack:
        for name, parameter in model.named_parameters():
            parameter.grad = None
            if parameter.requires_grad:
                place = Place(
                    name.rpartition(".")[0], "backward", name.rpartition(".")[2], (name, parameter.shape)
                )
                stack.enter_context(
                    parameter.register_hook(lambda g, at=place: (visit(at, g.to_dense()), None)[1])
                )
        with intercepted(dict(model.named_modules()), around):
            total = loss(inputs.give_to(model), inputs.targets)
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise Error("The loss must be a tensor with one element.")
        if total.requires_grad:
            total.backward()
