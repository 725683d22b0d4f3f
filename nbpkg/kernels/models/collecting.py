"""Seeing each distinct operator call of one training step, and the module that makes it."""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from nbpkg.kernels.checking.arguments import Arguments, is_inexact
from nbpkg.kernels.checking.drawing import laid_out_like
from nbpkg.kernels.checking.operations import FRESH, is_view, mapped, name_of, tensors_in, written_by
from nbpkg.kernels.models.call import Call, Identity, described, shapes_of
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.meters import Meter
from nbpkg.stepping.calls import intercepted
from nbpkg.stepping.operators import OperatorMode, is_higher_order

ATTENTION = "aten.scaled_dot_product_attention.default"
UNSEEN = "code outside torch's operators"
_OUTSIDE, _ROOT = "(loss)", "(model)"
_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_BOOKKEEPING = ("profiler", "prim", "inductor")  # namespaces
_COLLECTIVES = ("c10d", "_c10d_functional")
_FRAMEWORKS = (
    "torch.",
    "megatron.",
    "deepspeed.",
    "nbpkg.stepping",
)  # whose Functions move data, or recompute


class Collector(Meter, OperatorMode):
    """Keeps the first of each distinct call, so a layer that repeats another adds only to the counts.

    `has_reference` says of an operator whether something other than its own code can judge it.
    """

    def __init__(self, model: nn.Module, device: torch.device, has_reference: Callable[[str], bool]) -> None:
        OperatorMode.__init__(self)
        self.calls: dict[Identity, Call] = {}
        self.error: Exception | None = None  # the last that a call raised
        self.raised_in: Call | None = None
        self._model, self._device, self._has_reference = model, device, has_reference
        self._running: list[str] = []  # the modules whose forward is
        self._first_nodes: list[int] = []  # the number of autograd's next node, each time that changed
        self._owners: list[str] = []
        self._covered: set[int] = set()  # nodes whose backward is judged as a whole
        self._written = weakref.WeakSet[torch.UntypedStorage]()
        self._blank = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def running(self) -> Iterator[None]:
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            return self._function(function, super(private.FunctionBase, function).apply, args, kwargs)  # type: ignore[misc]

        self._note_owner()
        with (
            intercepted(dict(self._model.named_modules()), self._module),
            mock.patch.object(private.FunctionBase, "apply", classmethod(apply)),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # no card has its kernels
            self,
        ):
            yield

    def _module(self, path: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._running.append(path or _ROOT)
        self._note_owner()
        try:
            return run(*args, **kwargs)
        finally:
            self._running.pop()
            self._note_owner()

    def _note_owner(self) -> None:
        if private.current_node() is None:
            self._first_nodes.append(private.next_node_number())
            self._owners.append(self._running[-1] if self._running else _OUTSIDE)

    def _whereabouts(self) -> tuple[str, str]:
        """Returns the module that is at work, and the direction. A checkpoint runs a forward during backward."""
        node = private.current_node()
        if self._running or node is None:
            return self._running[-1] if self._running else _OUTSIDE, "forward"
        if type(node).__name__ == "AccumulateGrad":
            return _ROOT, "backward"
        return self._owners[
            max(bisect_right(self._first_nodes, private.node_number(node)) - 1, 0)
        ], "backward"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_higher_order(func):
            self._keep(func.name(), (), {}, "it is made of other code, which is not followed")
            return func(*args, **kwargs)
        if is_view(func) or func.namespace in _BOOKKEEPING or not _gives_tensors(func):
            return func(*args, **kwargs)
        name, written = name_of(func, args, kwargs), written_by(func, args, kwargs)
        if name not in FRESH:
            self._look_for_unseen_work(
                [each for each in tensors_in((args, kwargs)) if not any(each is x for x in written)]
            )
        calls = [] if "empty" in name else self._calls_of(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.raised_in, self.error = next(iter(calls), None), error
            raise
        for storage in _storages([result, written]):
            (self._blank if "empty" in name else self._written).add(storage)
        _note_outputs(calls, result[0] if calls and calls[0].operator == ATTENTION else result)
        return result

    def _calls_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Call]:
        operator, node = str(func), private.current_node()
        if not self._is_the_devices(args, kwargs):
            return []
        if "_scaled_dot_product_" in operator:  # each device has kernels of its own for it
            if "backward" in operator:
                return []
            operator, (args, kwargs) = ATTENTION, _as_attention(func, args, kwargs)
            is_random = kwargs["dropout_p"] > 0
        elif (
            func.namespace != "aten"
            and node is not None
            and private.node_number(node) in self._covered
            and not self._running
        ):
            return []
        else:
            is_random = torch.Tag.nondeterministic_seeded in func.tags and not self._has_reference(operator)
        why_not = (
            "it is random" if is_random else "it is a collective" if func.namespace in _COLLECTIVES else ""
        )
        calls = [self._keep(operator, args, kwargs, why_not)]
        if operator == ATTENTION or (func.namespace != "aten" and self._has_reference(operator)):
            calls += self._with_backward(calls[0], args, kwargs, node=private.next_node_number() - 1)
        return calls

    def _is_the_devices(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether a call works on the device, as against on the host or between the two."""
        tensors = tensors_in((args, kwargs))
        places = [each.device.type for each in tensors if each.ndim and is_inexact(each)] or [
            each.device.type for each in tensors[:1]
        ]
        if kwargs.get("device") is not None:
            places.append(torch.device(kwargs["device"]).type)
        return all(place == self._device.type for place in places)

    def _keep(self, operator: str, args: Any, kwargs: dict[str, Any], why_not: str = "") -> Call:
        """Counts a call, and copies its arguments if it is the first of its kind."""
        module, direction = self._whereabouts()
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if not _is_plain(values):
            values = dict(enumerate(tensors_in(values)))
            why_not = why_not or "its arguments are not all plain tensors and numbers"
        identity = (operator, shapes_of(values), described(Arguments(values)), direction)
        if identity in self.calls:
            self.calls[identity].count += 1
        else:
            with private.without_modes(), torch.no_grad():
                kept = mapped(Tensor, _blank_like if why_not else _on_the_host, values)
            self.calls[identity] = Call(operator, module, direction, Arguments(kept), not_judged=why_not)
        return self.calls[identity]

    def _with_backward(self, forward: Call, args: Any, kwargs: dict[str, Any], node: int) -> list[Call]:
        """Returns the call that stands for the backward of one that is judged as a whole, if it has one."""
        tensors = tensors_in((args, kwargs))
        wanted = tuple(place for place, each in enumerate(tensors) if each.requires_grad)
        if not wanted:
            return []
        self._covered.add(node)
        key = next(key for key, call in self.calls.items() if call is forward)
        identity = (*key[:2], f"{key[2]}; gradients of tensors {list(wanted)}", "backward")
        if identity in self.calls:
            self.calls[identity].count += 1
        else:
            self.calls[identity] = replace(forward, direction="backward", differentiated=wanted, count=1)
        return [self.calls[identity]]

    def _function(self, function: Any, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an autograd Function, which is one operator to its author, whatever it calls."""
        if function.__module__.startswith(_FRAMEWORKS):
            return apply(*args, **kwargs)
        name = function.__name__
        forward = self._keep(name, args, kwargs)
        forward.function = function.apply
        calls = [forward]
        if torch.is_grad_enabled():
            calls += self._with_backward(forward, args, kwargs, node=private.next_node_number())
        if not self._has_reference(name):
            self._covered.discard(private.next_node_number())
        before = {identity: call.count for identity, call in self.calls.items() if call.not_judged}
        try:
            result = apply(*args, **kwargs)
        except Exception as error:
            if error is not self.error:
                self.raised_in, self.error = forward, error
            raise
        inner = (
            call.not_judged
            for key, call in self.calls.items()
            if call.count > before.get(key, 0) and call.not_judged
        )
        why_not = next(inner, "")
        made = set(_storages(result)) - set(_storages((args, kwargs)))
        if any(storage not in self._written for storage in made):
            why_not = "it computes outside torch's operators, and has no reference"
        for storage in made:
            self._written.add(storage)
        for call in calls if not self._has_reference(name) else ():
            call.not_judged = call.not_judged or why_not
        _note_outputs(calls, result)
        return result

    def _look_for_unseen_work(self, operands: list[Tensor]) -> None:
        """Notes values that no operator wrote, as when an extension is called with no autograd Function round it."""
        for storage in _storages([each for each in operands if each.numel() and is_inexact(each)]):
            if storage in self._blank and storage not in self._written:
                self._written.add(storage)
                self._keep(UNSEEN, (), {}, "an operator reads values that no operator wrote")


def _gives_tensors(func: Any) -> bool:
    return func._schema.is_mutable or any("Tensor" in str(each.type) for each in func._schema.returns)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors_in(values) if private.has_storage(each)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if type(value) in (list, tuple, torch.Size):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and not hasattr(value, "device_mesh")
    return isinstance(value, _PLAIN)


def _on_the_host(tensor: Tensor) -> Tensor:
    return laid_out_like(tensor.detach().to(CPU), tensor, CPU)


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(() if tensor.is_nested else tensor.shape, dtype=tensor.dtype, device="meta")


def _note_outputs(calls: list[Call], result: Any) -> None:
    for call in calls:
        if call.outputs is None:
            with private.without_modes():
                leaves = private.tree_leaves(result)
                call.outputs = [_blank_like(each) if isinstance(each, Tensor) else None for each in leaves]


def _as_attention(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """Returns the arguments of `scaled_dot_product_attention` that led to one of its kernels."""
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    query, key, value = args[:3]
    return (query, key, value), {
        "attn_mask": given.get("attn_mask", given.get("attn_bias")),
        "dropout_p": given.get("dropout_p", 0.0),
        "is_causal": given.get("is_causal", False),
        "scale": given.get("scale"),
        "enable_gqa": key.shape[-3] != query.shape[-3],
    }
