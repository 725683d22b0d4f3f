"""Seeing each distinct operator call of one training step, and the module that makes it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from nbpkg.kernels.checking.arguments import Arguments, is_inexact
from nbpkg.kernels.checking.drawing import laid_out_like
from nbpkg.kernels.checking.operations import FRESH, is_view, mapped, name_of, tensors_in, written_by
from nbpkg.kernels.columns import Code
from nbpkg.model_check.sweep.backwards import Backwards, Forward
from nbpkg.model_check.sweep.call import Call, Identity, Skip, described, shapes_of
from nbpkg.model_check.sweep.modules import ModuleTracker
from nbpkg.model_check.sweep.outputs import OutputTracker, storages_in
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.meters import Meter
from nbpkg.step.calls import intercepted
from nbpkg.step.operators import RANDOM_LAYERS, OperatorMode, is_higher_order, public_outputs

ATTENTION = "aten.scaled_dot_product_attention.default"
# These are judged given the mask that they draw. Each takes its input, and then the rate.
DROPOUTS = ("aten.native_dropout.default", "npu._npu_dropout.default", "npu._dropout_with_byte_mask.default")
UNSEEN = "code outside torch's operators"
_UNSEEN_WORK = Skip("an operator reads values that no operator wrote")
_COPIES = ("copy", "_to_copy", "clone")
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
    "transformers.",
    "nbpkg.step",
)  # whose Functions move data, or recompute


class Collector(Meter, OperatorMode):
    """Keeps the first of each distinct call, so a layer that repeats another adds only to the counts.

    An operator of backward is a call like any other if torch defines all that it reads, and the CPU can run it.
    Otherwise its forward is kept a second time, to be run and differentiated on the device.

    `has_reference` says of an operator whether something other than its own code can judge it.
    """

    def __init__(self, model: nn.Module, device: torch.device, has_reference: Callable[[str], bool]) -> None:
        OperatorMode.__init__(self)
        self.calls: dict[Identity, Call] = {}
        self.error: Exception | None = None  # the last that a call raised
        self.raised_in: Call | None = None
        self._model, self._device, self._has_reference = model, device, has_reference
        self._modules, self._outputs, self._backwards = (
            ModuleTracker(),
            OutputTracker(),
            Backwards(self.calls),
        )
        self._forward_operators: set[Any] = set()  # a checkpoint runs these in backward too
        self._derivatives: set[Any] = set()  # Functions that a device registered for torch's operators
        self._in_function = False
        self._written = weakref.WeakSet[torch.UntypedStorage]()
        self._blank = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def running(self) -> Iterator[None]:
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            return self._function(function, super(private.FunctionBase, function).apply, args, kwargs)  # type: ignore[misc]

        with (
            intercepted(dict(self._model.named_modules()), self._module),
            mock.patch.object(private.FunctionBase, "apply", classmethod(apply)),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # no card has its kernels
            self._outputs,
            self,
        ):
            yield
        if self._outputs.changed_outside():
            self._keep(UNSEEN, (), {}, _UNSEEN_WORK)

    def _module(self, path: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._modules.inside(path):
            result = run(*args, **kwargs)
        self._outputs.note_read(result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._backwards.link_operators()
        if is_higher_order(func):
            self._keep(func.name(), (), {}, Skip("it is made of other code, which is not followed"))
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default and self._outputs.exported and not self._in_function:
            # These values may have been computed outside torch, from those that left it.
            self._blank.update(storages_in(args[0]) if args[0].numel() > 1 else ())
        if is_view(func) or func.namespace in _BOOKKEEPING:
            return func(*args, **kwargs)
        name, written = name_of(func, args, kwargs), written_by(func, args, kwargs)
        read = [each for each in tensors_in((args, kwargs)) if not any(each is x for x in written)]
        if name not in FRESH and name not in _COPIES:
            self._outputs.note_read((args, kwargs))
        if not _gives_tensors(func):
            return func(*args, **kwargs)
        if name not in FRESH:
            # With beta=0, as Megatron calls baddbmm, the first operand is not read.
            self._look_for_unseen_work(read[1:] if kwargs.get("beta") == 0 else read)
        is_judged = "empty" not in name and self._is_the_devices(args, kwargs)
        whole = self._covering(func, args, kwargs) if is_judged else None
        forward = self._keep_operator(func, args, kwargs) if is_judged and not whole else None
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.raised_in, self.error = forward.call if forward else whole, error
            raise
        for storage in storages_in([result, written]):
            (self._blank if "empty" in name else self._written).add(storage)
        if name in _COPIES and read:
            self._outputs.note_copied(read[0], result)
        if forward:
            outputs = result[0] if forward.call.operator == ATTENTION else result
            self._note_outputs(forward.call, outputs, (args, kwargs))
            self._backwards.note_operator(forward, outputs, written)
        return result

    def _keep_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Forward:
        operator, used = str(func), public_outputs(func)
        if private.current_node() is None:
            self._forward_operators.add(func)
        elif func not in self._forward_operators:
            # All its outputs are gradients, unless it is told otherwise.
            mask = private.by_name(func, args, kwargs).get("output_mask", [True] * len(func._schema.returns))
            used = {number for number, is_wanted in enumerate(mask) if is_wanted}
        if "_scaled_dot_product_" in operator and "backward" not in operator:  # each device has its own
            operator, (args, kwargs) = ATTENTION, _as_attention(func, args, kwargs)
        skip = None
        is_random = torch.Tag.nondeterministic_seeded in func.tags and operator != ATTENTION
        if func.namespace in _COLLECTIVES:
            skip = Skip("it is a collective", Code.COLLECTIVE)
        elif is_random and not self._has_reference(operator) and operator not in DROPOUTS:
            only_draws = func.namespace == "aten" and not any(word in operator for word in RANDOM_LAYERS)
            skip = Skip("it is random", Code.RANDOM if only_draws else Code.NOT_JUDGED)
        forward = self._keep(operator, args, kwargs, skip)
        if forward.call.count == 1:
            forward.call.used, forward.call.is_random = used, operator in DROPOUTS
            if "attention" in operator and not forward.call.not_judged:
                forward.call.switch_dropout_off()
        key = "Autograd" + {"cpu": "CPU", "cuda": "CUDA"}.get(self._device.type, "PrivateUse1")
        forward.has_own_backward = (
            operator == ATTENTION
            or (func.namespace != "aten" and self._has_reference(operator))
            or private.has_kernel(func.name(), key)
        )
        return forward

    def _covering(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """Returns the backward that judges this call along with its forward, if one does."""
        if (
            func in self._forward_operators
            or func.namespace in _COLLECTIVES
            or self._has_reference(str(func))
        ):
            return None
        whole = self._backwards.covering(func)
        if whole and "_scaled_dot_product_" not in str(func):
            self._keep(str(func), args, kwargs, among=whole.inner)
        return whole

    def _is_the_devices(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether a call works on the device, as against on the host or between the two."""
        tensors = tensors_in((args, kwargs))
        places = [each.device.type for each in tensors if each.ndim and is_inexact(each)] or [
            each.device.type for each in tensors[:1]
        ]
        if kwargs.get("device") is not None:
            places.append(torch.device(kwargs["device"]).type)
        return all(place == self._device.type for place in places)

    def _keep(
        self,
        operator: str,
        args: Any,
        kwargs: dict[str, Any],
        skip: Skip | None = None,
        among: dict[Identity, Call] | None = None,
    ) -> Forward:
        """Counts a call, and copies its arguments if it is the first of its kind."""
        calls, (module, direction) = self.calls if among is None else among, self._modules.current()
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if not _is_plain(values):
            values = dict(enumerate(tensors_in(values)))
            skip = skip or Skip("its arguments are not all plain tensors and numbers")
        identity = (operator, shapes_of(values), described(Arguments(values)), direction)
        if identity in calls:
            calls[identity].count += 1
        else:
            with private.without_modes(), torch.no_grad():
                kept = mapped(Tensor, _blank_like if skip else _on_the_host, values)
            calls[identity] = Call(operator, module, direction, Arguments(kept), not_judged=skip)
        wanted = tuple(place for place, each in enumerate(tensors_in(values)) if each.requires_grad)
        return Forward(calls[identity], identity, wanted)

    def _note_outputs(self, call: Call, result: Any, arguments: Any) -> None:
        self._outputs.note_made(call, result, arguments)
        if call.outputs is None:
            with private.without_modes():
                leaves = private.tree_leaves(result)
                call.outputs = [_blank_like(each) if isinstance(each, Tensor) else None for each in leaves]

    def _function(self, function: Any, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an autograd Function, which is one operator to its author, whatever it calls."""
        self._backwards.link_operators()
        outer = self._outputs.running if private.current_node() is None else None
        if function.__module__.startswith(_FRAMEWORKS) or (function in self._derivatives and not outer):
            return apply(*args, **kwargs)
        if outer and not isinstance(outer[0], private.Operator):  # torch's function is what is promised
            self._derivatives.add(function)
            forward = self._keep(outer[0].__name__, *outer[1:])
            forward.call.function, forward.call.is_torch_function = outer[0], True
        else:
            forward = self._keep(function.__name__, args, kwargs)
            forward.call.function = function.apply
        call = forward.call
        before = {identity: each.count for identity, each in self.calls.items() if _cannot_be_repeated(each)}
        exported, outside = self._outputs.exported, self._in_function
        self._outputs.exported, self._in_function = [], True  # its own row covers what leaves torch inside it
        try:
            result = apply(*args, **kwargs)
        except Exception as error:
            if error is not self.error:
                self.raised_in, self.error = call, error
            raise
        finally:
            self._outputs.exported, self._in_function = exported, outside
        inner = (each for key, each in self.calls.items() if each.count > before.get(key, 0))
        why_not = next(filter(None, map(_cannot_be_repeated, inner)), "")
        made = set(storages_in(result)) - set(storages_in((args, kwargs)))
        if any(storage not in self._written for storage in made):
            why_not = "it computes outside torch's operators, and has no reference"
        self._written.update(made)
        if why_not and not self._has_reference(call.operator):
            call.not_judged = call.not_judged or Skip(why_not)
        self._note_outputs(call, result, (args, kwargs))
        self._backwards.note_function(forward, result)
        return result

    def _look_for_unseen_work(self, operands: list[Tensor]) -> None:
        """Notes values that no operator wrote, as when an extension is called with no autograd Function round it."""
        for storage in storages_in([each for each in operands if each.numel() and is_inexact(each)]):
            if storage in self._blank and storage not in self._written:
                self._written.add(storage)
                self._keep(UNSEEN, (), {}, _UNSEEN_WORK)


def _cannot_be_repeated(call: Call) -> str:
    """Returns why a Function that makes this call cannot be compared with its own code on the CPU."""
    return call.not_judged.why if call.not_judged else "it is random" if call.is_random else ""


def _gives_tensors(func: Any) -> bool:
    return func._schema.is_mutable or any("Tensor" in str(each.type) for each in func._schema.returns)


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


def _as_attention(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """Returns the arguments of `scaled_dot_product_attention` that led to one of its kernels."""
    given = private.by_name(func, args, kwargs)
    query, key, value = args[:3]
    return (query, key, value), {
        "attn_mask": given.get("attn_mask", given.get("attn_bias")),
        "dropout_p": given.get("dropout_p", 0.0),
        "is_causal": given.get("is_causal", False),
        "scale": given.get("scale"),
        "enable_gqa": key.shape[-3] != query.shape[-3],
    }
