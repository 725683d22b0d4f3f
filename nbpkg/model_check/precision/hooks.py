"""Hooks that see, and can replace, every tensor and gradient that crosses a module boundary."""

import copy
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.difference import dense_real, sketch, sketch_by_value
from nbpkg.model_check.precision.parts import nearest_in
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.garbage import HeapTrimmer
from nbpkg.runtime.private import is_transformed, tree_map, unobserved
from nbpkg.step.calls import intercepted

LOSS = "(loss)"
OUTSIDE = "(outside)"  # all code that is not being checked

Key = tuple[Any, ...]  # identifies an event of a step. It is the same in every run, and on every machine
Convert = Callable[[Tensor], Tensor]


class Site(NamedTuple):
    """Where in a step a tensor arises. Saved recordings hold these."""

    module: str  # whose own code computed it
    direction: str
    tensor: str  # that module's name for it
    consumer: str  # the module that receives it
    key: Key  # a tensor and its gradient share it. For a parameter's gradient, its full name and its shape

    @property
    def is_boundary(self) -> bool:
        """Whether it is a call's input or output or the gradient of one, and not of a parameter or a buffer."""
        return self.key[2:3] in (("in",), ("out",))

    @property
    def is_buffer(self) -> bool:
        """Whether it is the sketch of how forward changes a buffer."""
        return self.key[1:] == ("change",)

    @property
    def is_output(self) -> bool:
        """Whether it is a call's output or that output's gradient, and not an input or a parameter."""
        return self.key[2:3] == ("out",)

    @property
    def seed(self) -> int:
        """The seed of its perturbation. The text is fixed, so that tolerances are reproducible."""
        text = "Place(module={!r}, direction={!r}, tensor={!r}, taker={!r}, edge={!r})"
        return zlib.crc32(text.format(*self).encode())


class DropoutCall(NamedTuple):
    """A call of dropout, or of attention with dropout, which did not run."""

    p: float
    random_value: int  # it stands for the mask: both come from the RNG's state at that call
    fault: Callable[[], str | None]  # runs the kernel on the side, and returns what is wrong with it


@dataclass
class _Frame:
    """A module call in progress."""

    path: str
    number: int = 0  # among the calls of that module
    events: Counter[Hashable] = field(default_factory=Counter)


@dataclass
class _PastCall:
    """Enough of a module call to recognize it when a checkpoint recomputes it."""

    caller: str
    checksum: float  # of its input tensors
    recomputed: int = 0


class BoundaryHooks:
    """Hooks on the modules in `paths`, for one step. A subclass decides what happens to each tensor."""

    def __init__(self, model: nn.Module, paths: list[str]) -> None:
        self.model, self.in_backward = model, False
        hooked = set(paths)
        self.modules = {path: module for path, module in model.named_modules() if path in hooked}
        self.calls: dict[str, list[_PastCall]] = defaultdict(list)
        self.on_progress: Callable[[], Any] = lambda: None
        # The `sketch_by_value` of each gradient, except for the parameters that the other side has too.
        self.by_value: MutableMapping[str, Tensor] = {}
        self.shared: Container[str] = dict(model.named_parameters())
        self._stack, self._heap = [_Frame(OUTSIDE)], HeapTrimmer()

    def on_tensor(self, site: Site, value: Tensor) -> Tensor:
        """Takes a tensor or a gradient at a boundary, and returns the one that the step continues with."""
        raise NotImplementedError

    def on_parameter_gradient(self, site: Site, gradient: Tensor) -> None:
        """Takes the sketch of what backward has just added to a parameter's gradient."""

    def on_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes the arguments of each call that is not a recomputation."""

    def on_dropout(self, call: DropoutCall) -> None:
        """Takes each dropout that the step would have applied."""

    def needs_backward(self) -> bool:
        """Returns whether the backward of the code that is running has to be right."""
        return True

    def count_tensor(self) -> None:
        self.on_progress()
        self._heap.check()

    @property
    def current_module(self) -> str:
        """The path of the module whose own code is running."""
        return self._stack[-1].path

    def next_key(self, *event: Hashable) -> Key:
        """Returns the key of something that the current module does, by counting such events in its call."""
        frame = self._stack[-1]
        frame.events[event] += 1
        return frame.path, frame.number, *event, frame.events[event]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, parameter in self.model.named_parameters():
                parameter.grad = None
                if parameter.requires_grad:
                    hook = partial(self._take_gradient, name)
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            stack.enter_context(intercepted(self.modules, self.call))
            yield

    def call(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a module, or the loss, on hooked clones of its inputs, and hooks its outputs."""
        if is_transformed():  # under vmap its tensors cannot be read, so it counts as its caller's code
            return run(*args, **kwargs)
        number = self._call_number(path, args, kwargs)
        caller = self.calls[path][number].caller
        self._stack.append(_Frame(path, number))
        try:
            inputs = _Clones(partial(self._hook, "in", (caller, f"input of {path}"), (path, "input")))
            outputs = _Clones(partial(self._hook, "out", (path, "output"), (caller, f"output of {path}")))
            return _call_on_clones(run, args, kwargs, inputs, outputs)
        finally:
            self._stack.pop()

    def _hook(self, side: str, source: tuple[str, str], target: tuple[str, str], tensor: Tensor) -> Tensor:
        """Returns a hooked clone. `source` and `target` are each a module and its name for the tensor."""
        key = self.next_key(side, tuple(tensor.shape), tensor.is_floating_point())
        forward = Site(source[0], "forward", source[1], target[0], key)
        backward = Site(target[0], "backward", target[1], source[0], key)
        return _Hook.apply(tensor, self, forward, backward)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        """Frees each gradient as soon as it has been sketched."""
        path, _, tensor = name.rpartition(".")
        with unobserved():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None and nearest_in(path, self.modules) is not None:
                if name not in self.shared:
                    self.by_value[name] = self.by_value.get(name, 0) + sketch_by_value(gradient, parameter)
                site = Site(path, "backward", tensor, OUTSIDE, (name, tuple(parameter.shape)))
                self.on_parameter_gradient(site, sketch(gradient))

    def _call_number(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Returns which of a module's calls this is. A recomputation is the call that had the same inputs."""
        with unobserved():
            dense = [dense_real(each) for each in tensors_in((args, kwargs)) if not each.is_nested]
            checksum = sum(float(each.float().nan_to_num(0, 0, 0).tanh().sum()) for each in dense)
        past = self.calls[path]
        if not (self.in_backward and past):
            self.on_call(path, args, kwargs)
            past.append(_PastCall(self.current_module, checksum))
            return len(past) - 1
        latest_first = reversed(range(len(past)))
        number = min(latest_first, key=lambda n: (abs(past[n].checksum - checksum), past[n].recomputed))
        past[number].recomputed += 1
        return number


class _Hook(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, hooks: BoundaryHooks, forward: Site, backward: Site) -> Tensor:
        ctx.hooks, ctx.site = hooks, backward
        hooks.count_tensor()
        with unobserved():
            return hooks.on_tensor(forward, tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        if ctx.hooks.in_backward:  # a gradient that forward itself takes counts as its caller's code
            ctx.hooks.count_tensor()
            with unobserved():
                gradient = ctx.hooks.on_tensor(ctx.site, gradient)
        return gradient, None, None, None


class _Clones:
    """Makes one clone of each tensor, however often that occurs."""

    def __init__(self, make: Convert) -> None:
        self._make = make
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the original
        self.versions: dict[int, int] = {}  # by the id of the clone, when it was made

    def clone(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested or id(tensor) in self.versions:
            return tensor
        if id(tensor) not in self.pairs:
            clone = self._make(tensor)
            self.pairs[id(tensor)], self.versions[id(clone)] = (tensor, clone), clone._version
        return self.pairs[id(tensor)][1]

    def original(self, tensor: Tensor) -> Tensor:
        return next((original for original, clone in self.pairs.values() if clone is tensor), tensor)


def _call_on_clones(
    run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], inputs: _Clones, outputs: _Clones
) -> Any:
    """Calls a function on clones of its tensors, in a way that neither it nor its caller can notice.

    What it writes to an argument, or adds to a list or a dict among them, still reaches the caller. An argument
    that it writes to counts as an output.
    """
    args, kwargs = _map_tensors(inputs.clone, (args, dict(kwargs)), in_place=True)
    try:
        result = _map_tensors(outputs.clone, run(*args, **kwargs), in_place=False)
    finally:
        _map_tensors(inputs.original, (args, kwargs), in_place=True)
    for original, clone in inputs.pairs.values():
        if clone._version > inputs.versions[id(clone)] and not (original.is_leaf and original.requires_grad):
            original.copy_(outputs.clone(clone))
    return result


def _map_tensors(convert: Convert, value: Any, in_place: bool) -> Any:
    """Converts each tensor in `value`, also in dataclasses and mappings that torch's pytree does not know."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        is_data = is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type | nn.Module)
        if not (is_data or isinstance(leaf, list | MutableMapping)) or not tensors_in(leaf):
            return leaf
        holder = leaf if in_place else copy.copy(leaf)
        items: Any = holder if isinstance(holder, list | MutableMapping) else vars(holder)
        for key in range(len(items)) if isinstance(items, list) else list(items):
            items[key] = _map_tensors(convert, items[key], in_place)
        return holder

    return tree_map(map_leaf, value, is_leaf=lambda each: type(each) in (list, dict))
