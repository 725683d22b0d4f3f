"""A step in which every tensor and gradient that crosses a module's edge can be seen, and replaced."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.plain import plain_values
from nbpkg.model_check.precision.sketch import real, sketch
from nbpkg.model_check.precision.twins import Convert, call_with_twins
from nbpkg.runtime.private import is_transformed, without_function_modes, without_modes
from nbpkg.step.autocast import autocasting
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.loss import Objective
from nbpkg.step.tensors import tensors_in

LOSS = "(loss)"
OUTSIDE = "(outside)"  # stands for all code that is not being checked


class Place(NamedTuple):
    """Where in a step a value arises. It is the same in every run."""

    module: str  # the one whose own code computed the value
    direction: str
    tensor: str
    taker: str  # the module that goes on with it
    edge: Hashable  # tells calls and tensors apart; a value and its gradient share it


class Watcher(Protocol):
    def cross(self, place: Place, value: Tensor) -> Tensor:
        """Returns what goes on in place of a value that crosses an edge."""

    def accumulate(self, place: Place, gradient: Tensor) -> None:
        """Takes the sketch of what backward has just added to a parameter's gradient."""


@dataclass
class _Call:
    path: str
    number: int = 0
    counts: Counter[Hashable] = field(default_factory=Counter)


@dataclass
class _Past:
    """What it takes to know a call again, when a checkpoint repeats it in backward."""

    caller: str
    fingerprint: float
    settings: str  # its mode, and its arguments that are not tensors
    repeats: int = 0


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps our own arithmetic from the modes that watch and steer the model's."""
    with without_function_modes(), without_modes():
        yield


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, taps: "Taps", ahead: Place, back: Place) -> Tensor:
        ctx.taps, ctx.place = taps, back
        with unobserved():
            return taps.watcher.cross(ahead, tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        if ctx.taps.in_backward:  # a gradient that forward itself takes is its caller's own work
            with unobserved():
                gradient = ctx.taps.watcher.cross(ctx.place, gradient)
        return gradient, None, None, None


class Taps:
    """One step of a model, tapped at the edges of the modules in `paths`."""

    def __init__(self, model: nn.Module, paths: list[str], watcher: Watcher, backward: bool = True) -> None:
        self.model, self.watcher, self.backward = model, watcher, backward
        self.modules = {path: module for path, module in model.named_modules() if path in paths}
        self.past: dict[str, list[_Past]] = defaultdict(list)
        self._calls, self.in_backward = [_Call(OUTSIDE)], False

    @property
    def running(self) -> str:
        """Returns the path of the module whose own code is at work."""
        return self._calls[-1].path

    def serial(self, *event: Hashable) -> Hashable:
        """Returns a name for something that the running module does, which is the same in every run."""
        call = self._calls[-1]
        call.counts[event] += 1
        return call.path, call.number, *event, call.counts[event]

    def step(
        self, batch: Batch, objective: Objective, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        """Runs forward and backward. Each parameter's gradient is dropped as soon as it has been seen."""
        with ExitStack() as stack:
            for name, parameter in self.model.named_parameters():
                parameter.grad = None
                if parameter.requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))
                    stack.enter_context(hook)
            stack.enter_context(intercepted(self.modules, self._around))
            with autocasting(device, autocast):
                output = batch.give_to(self.model)
                if "" in self.modules:
                    total = self._around(LOSS, objective, (output, batch.targets), {})
                else:
                    total = objective(output, batch.targets)
            del output
            self.in_backward = True
            if total.requires_grad and self.backward:
                # Unlike `total.backward()`, this leaves function modes on for what a checkpoint recomputes.
                edge = torch.autograd.graph.get_gradient_edge(total)
                with autocasting(device, None):
                    torch.autograd.backward([edge], [torch.ones_like(total)])  # type: ignore[list-item]

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        path, _, tensor = name.rpartition(".")
        with unobserved():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and path in self.modules:
                place = Place(path, "backward", tensor, OUTSIDE, (name, tuple(parameter.shape)))
                self.watcher.accumulate(place, sketch(gradient))

    def _around(
        self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (
            is_transformed()
        ):  # under vmap a module's tensors cannot be read, so it counts as its caller's code
            return run(*args, **kwargs)
        number = self._number(path, args, kwargs)
        caller = self.past[path][number].caller
        self._calls.append(_Call(path, number))
        try:
            inward = self._taps("in", (caller, f"input of {path}"), (path, "input"))
            outward = self._taps("out", (path, "output"), (caller, f"output of {path}"))
            return call_with_twins(run, args, kwargs, inward, outward)
        finally:
            self._calls.pop()

    def _number(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Returns which of a module's calls this is. A recomputation is the call that had the same inputs."""
        past, fingerprint = self.past[path], _fingerprint((args, kwargs))
        if not (self.in_backward and past):
            plain = sorted(plain_values(args, kwargs).items())
            settings = repr((self.modules[path].training, plain)) if path in self.modules else ""
            past.append(_Past(self.running, fingerprint, settings))
            return len(past) - 1
        latest_first = reversed(range(len(past)))
        number = min(latest_first, key=lambda n: (abs(past[n].fingerprint - fingerprint), past[n].repeats))
        past[number].repeats += 1
        return number

    def _taps(self, side: str, giver: tuple[str, str], taker: tuple[str, str]) -> Convert:
        """Returns what puts a tap on a tensor. Each end is a module, and its name for the tensor."""

        def tap(tensor: Tensor) -> Tensor:
            edge = self.serial(side, tuple(tensor.shape), tensor.is_floating_point())
            ahead = Place(giver[0], "forward", giver[1], taker[0], edge)
            back = Place(taker[0], "backward", taker[1], giver[0], edge)
            return _Tap.apply(tensor, self, ahead, back)

        return tap


def _fingerprint(value: Any) -> float:
    with unobserved():
        dense = [real(each) for each in tensors_in(value) if not each.is_nested]
        return sum(float(each.float().nan_to_num(0, 0, 0).tanh().sum()) for each in dense)
