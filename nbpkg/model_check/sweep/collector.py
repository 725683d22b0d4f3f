"""Collects each distinct operator call of one training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.kernels.checking.operators import FACTORIES, canonical_name
from nbpkg.kernels.checking.sample import Arguments
from nbpkg.kernels.columns import Code
from nbpkg.model_check.sweep.call import (
    ATTENTION,
    DROPOUTS,
    OperatorCall,
    Signature,
    Skip,
    StepResult,
    signature_of,
)
from nbpkg.model_check.sweep.checker import ModelChecker
from nbpkg.model_check.sweep.references import reference_for
from nbpkg.model_check.sweep.step_results import StepChecker
from nbpkg.model_check.sweep.tracking import (
    BackwardTracker,
    ForwardCall,
    ModuleTracker,
    OutputTracker,
    cpu_copies,
    storages_in,
)
from nbpkg.runtime import dispatch, private
from nbpkg.runtime.dispatch import RANDOM_LAYERS, OperatorMode, arguments_by_name, tensors_in
from nbpkg.runtime.float64 import is_inexact
from nbpkg.runtime.meters import Meter
from nbpkg.step.calls import intercepted
from nbpkg.step.opaque import WriteTracker, allocates_only, intercept_functions

_OPAQUE_KERNEL = "code outside torch's operators"  # its name in the `operator` column
_UNWRITTEN = Skip("an operator reads values that no operator wrote")
_MULTI_TENSOR = ("aten._foreach_", "aten._fused_")  # in an update, each has a list with a tensor per weight
_COPIES = ("copy", "_to_copy", "clone")
_PYTHON_VALUES = (bool, int, float, complex, str, type(None))
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_BOOKKEEPING = ("profiler", "prim", "inductor")  # operator namespaces
_COLLECTIVES = ("c10d", "_c10d_functional")
# The autograd Functions of these packages only move data, or recompute.
_FRAMEWORKS = ("torch.", "megatron.", "deepspeed.", "transformers.", "nbpkg.step")


class Collector(Meter, OperatorMode):
    """Keeps one call of each signature: the first, unless `checker` finds the result of a later one wrong.

    An operator in backward is a call like any other if torch defines all that it reads, and the CPU can run it.
    Otherwise its forward is kept a second time, to be run and differentiated on the device.
    """

    def __init__(self, model: nn.Module, checker: ModelChecker) -> None:
        OperatorMode.__init__(self)
        self.calls: dict[Signature, OperatorCall] = {}
        self.error: Exception | None = None  # the last that a call raised
        self.raised_in: OperatorCall | None = None
        self._model, self._device, self._references = model, checker.device, checker.references
        self._results = StepChecker(checker)
        self._modules, self._outputs, self._writes = ModuleTracker(), OutputTracker(), WriteTracker()
        self._backwards = BackwardTracker(self.calls, self._results.check)
        self._forward_operators: set[Any] = set()  # a checkpoint runs these in backward too
        self._device_functions: set[Any] = set()  # Functions with which a device implements torch's operators
        self._in_function = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            self._results.open(),
            intercepted(dict(self._model.named_modules()), self._run_module),
            intercept_functions(self._run_function),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # no accelerator has its kernels
            self._outputs,
            self,
        ):
            yield
        if self._outputs.changed_outside():
            self._add(_OPAQUE_KERNEL, (), {}, _UNWRITTEN)

    @contextmanager
    def updating(self, weights: list[Tensor]) -> Iterator[None]:
        """Counts calls as the optimizer's. If no operator writes to one of `weights`, something else did or nothing."""
        self._modules.is_updating = True
        self._writes.written.difference_update(storages_in(weights))
        yield
        if not all(storage in self._writes.written for storage in storages_in(weights)):
            self._add(_OPAQUE_KERNEL, (), {}, Skip("no operator updates some weights that have a gradient"))

    def _has_reference(self, operator: str) -> bool:
        """Returns whether something other than an operator's own code can judge it."""
        return reference_for(operator, self._references) is not None

    def _run_module(self, path: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._modules.inside(path):
            result = run(*args, **kwargs)
        self._outputs.note_read(result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._results.is_running:
            return func(*args, **kwargs)
        self._backwards.link_operators()
        if dispatch.is_higher_order(func):
            self._add(func.name(), (), {}, Skip("it is a higher-order operator, whose code is not followed"))
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default and self._outputs.exported and not self._in_function:
            # These values may have been computed outside torch, from those that were exported.
            self._writes.note_allocated(storages_in(args[0]) if args[0].numel() > 1 else ())
        if dispatch.is_view(func) or func.namespace in _BOOKKEEPING:
            return func(*args, **kwargs)
        name, written = canonical_name(func, args, kwargs), dispatch.written_tensors(func, args, kwargs)
        read = [each for each in tensors_in((args, kwargs)) if not any(each is x for x in written)]
        if name not in FACTORIES and name not in _COPIES:
            self._outputs.note_read((args, kwargs))
        if not (func._schema.is_mutable or any("Tensor" in str(each.type) for each in func._schema.returns)):
            return func(*args, **kwargs)
        if name not in FACTORIES:  # with beta=0, as Megatron calls baddbmm, the first operand is not read
            self._look_for_opaque_kernel(read[1:] if kwargs.get("beta") == 0 else read)

        is_judged = not allocates_only(name) and self._is_on_device(args, kwargs)
        backward = self._covering_backward(func, args, kwargs) if is_judged else None
        is_split = self._modules.is_updating and str(func).startswith(_MULTI_TENSOR)
        parts = _split((args, kwargs)) if is_split else [(args, kwargs)]
        forwards = [self._add_operator(func, *part) for part in parts if is_judged and not backward]
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.raised_in, self.error = forwards[0].call if forwards else backward, error
            raise
        note = self._writes.note_allocated if allocates_only(name) else self._writes.written.update
        note(storages_in([result, written]))
        if name in _COPIES and read:
            self._outputs.note_copy(read[0], result)
        for index, forward in enumerate(forwards):
            outputs = result[0] if forward.call.operator == ATTENTION else result
            self._note_outputs(forward, outputs[index] if is_split and outputs else outputs, parts[index])
            self._backwards.note_operator(forward, outputs, written)
        return result

    def _run_function(
        self, function: Any, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs an autograd Function, which counts as one operator whatever it calls."""
        if self._results.is_running:
            return apply(*args, **kwargs)
        self._backwards.link_operators()
        outer = self._outputs.running if private.current_node() is None else None
        if function.__module__.startswith(_FRAMEWORKS) or (function in self._device_functions and not outer):
            return apply(*args, **kwargs)
        if outer and not isinstance(outer[0], private.Operator):  # it implements the torch function `outer`
            self._device_functions.add(function)
            forward = self._add(outer[0].__name__, *outer[1:])
            forward.call.function, forward.call.is_torch_function = outer[0], True
        else:
            forward = self._add(function.__name__, args, kwargs)
            forward.call.function = function.apply
        call = forward.call
        counts = {signature: each.count for signature, each in self.calls.items() if _unrepeatable(each)}
        outside = self._outputs.exported, self._in_function
        self._outputs.exported, self._in_function = [], True  # its own row covers what it exports
        try:
            result = apply(*args, **kwargs)
        except Exception as error:
            if error is not self.error:
                self.raised_in, self.error = call, error
            raise
        finally:
            self._outputs.exported, self._in_function = outside

        inner = (each for signature, each in self.calls.items() if each.count > counts.get(signature, 0))
        skip = next(filter(None, map(_unrepeatable, inner)), None)
        new_storages = set(storages_in(result)) - set(storages_in((args, kwargs)))
        if any(storage not in self._writes.written for storage in new_storages):
            skip = Skip("it computes outside torch's operators, and has no reference")
        self._writes.written.update(new_storages)
        if not self._has_reference(call.operator):
            call.skip = call.skip or skip
        self._note_outputs(forward, result, (args, kwargs))
        self._backwards.note_function(forward, result)
        return result

    def _add(
        self,
        operator: str,
        args: Any,
        kwargs: dict[str, Any],
        skip: Skip | None = None,
        inside: OperatorCall | None = None,
    ) -> ForwardCall:
        """Counts a call, and copies its arguments. Those of the first call with its signature are kept."""
        calls, (module, direction) = inside.inner if inside else self.calls, self._modules.current()
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if not _is_plain(values):
            values = dict(enumerate(tensors_in(values)))
            skip = skip or Skip("its arguments are not all plain tensors and numbers")
        signature = signature_of(operator, values, direction)
        with private.without_modes():
            copies = dispatch.map_arguments(Tensor, _meta_like, values) if skip else cpu_copies(values)
        own = OperatorCall(operator, module, direction, Arguments(copies), skip=skip, count=0)
        calls.setdefault(signature, own).count += 1
        requiring_grad = tuple(index for index, each in enumerate(tensors_in(values)) if each.requires_grad)
        return ForwardCall(calls[signature], own, signature, requiring_grad)

    def _add_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> ForwardCall:
        operator, used = str(func), dispatch.public_outputs(func)
        if private.current_node() is None:
            self._forward_operators.add(func)
        elif func not in self._forward_operators:  # its outputs are gradients, and a mask may select some
            everything = [True] * len(func._schema.returns)
            mask = arguments_by_name(func, args, kwargs).get("output_mask", everything)
            used = {number for number, is_wanted in enumerate(mask) if is_wanted}
        if "_scaled_dot_product_" in operator and "backward" not in operator:
            operator, (args, kwargs) = ATTENTION, _attention_arguments(func, args, kwargs)
        skip = None
        is_random = torch.Tag.nondeterministic_seeded in func.tags and operator not in (ATTENTION, *DROPOUTS)
        if func.namespace in _COLLECTIVES:
            skip = Skip("it is a collective", Code.COLLECTIVE)
        elif is_random and not self._has_reference(operator):
            is_only_rng = func.namespace == "aten" and not any(word in operator for word in RANDOM_LAYERS)
            skip = Skip("it is random", Code.RANDOM if is_only_rng else Code.NOT_JUDGED)
        forward = self._add(operator, args, kwargs, skip)
        if forward.call.count == 1:
            forward.call.used, forward.call.has_dropout = used, operator in DROPOUTS
            if "attention" in operator and not forward.call.skip:
                forward.call.switch_dropout_off()
        key = "Autograd" + {"cpu": "CPU", "cuda": "CUDA"}.get(self._device.type, "PrivateUse1")
        forward.has_own_backward = (
            operator == ATTENTION
            or (func.namespace != "aten" and self._has_reference(operator))
            or private.has_kernel(func.name(), key)
        )
        return forward

    def _covering_backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall | None:
        """Returns the backward that this call is judged in, if it is not judged alone."""
        has_own_row = func.namespace in _COLLECTIVES or self._has_reference(str(func))
        if has_own_row or func in self._forward_operators:
            return None
        backward = self._backwards.covering(func)
        if backward and "_scaled_dot_product_" not in str(func):
            self._add(str(func), args, kwargs, inside=backward)
        return backward

    def _is_on_device(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns False for a call that runs on the host, or copies between the host and the device."""
        tensors = tensors_in((args, kwargs))
        deciding = [each for each in tensors if each.ndim and is_inexact(each)] or tensors[:1]
        kinds = [each.device.type for each in deciding]
        if kwargs.get("device") is not None:
            kinds.append(torch.device(kwargs["device"]).type)
        return all(kind == self._device.type for kind in kinds)

    def _note_outputs(self, forward: ForwardCall, result: Any, arguments: tuple[Any, dict[str, Any]]) -> None:
        """Notes a call's outputs, and checks them and the arguments that it overwrote."""
        assert forward.own
        call, outputs, (args, kwargs) = forward.call, private.tree_leaves(result), arguments
        self._outputs.note_outputs(call, outputs, arguments)
        with private.without_modes():
            shapes = [_meta_like(each) if isinstance(each, Tensor) else None for each in outputs]
        call.outputs = call.outputs or shapes
        own = replace(call, module=forward.own.module, arguments=forward.own.arguments, outputs=shapes)
        if call.has_dropout and call.operator not in DROPOUTS:
            own.switch_dropout_off()

        def read() -> StepResult:
            overwritten = [args[key] if isinstance(key, int) else kwargs[key] for key in own.overwritten]
            used = [each if number in own.used else None for number, each in enumerate(outputs)]
            return StepResult(cpu_copies(used), cpu_copies(tensors_in(overwritten)), [])

        self._results.check(call, own, read)
        forward.own = own if forward.is_judged_with_backward else None

    def _look_for_opaque_kernel(self, operands: list[Tensor]) -> None:
        """Finds values that no operator wrote, as when an extension is called outside an autograd Function."""
        floats = [each for each in operands if each.numel() and is_inexact(each)]
        for storage in set(self._writes.uninitialized(storages_in(floats))):
            self._writes.written.add(storage)
            self._add(_OPAQUE_KERNEL, (), {}, _UNWRITTEN)


def _unrepeatable(call: OperatorCall) -> Skip | None:
    """Returns why a Function that makes this call cannot be compared with its own code on the CPU."""
    if call.skip:
        return Skip(call.skip.reason)
    return Skip("it is random") if call.has_dropout else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if type(value) in (list, tuple, torch.Size):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and not hasattr(value, "device_mesh")
    return isinstance(value, _PYTHON_VALUES + _TORCH_VALUES)


def _split(arguments: tuple[Any, dict[str, Any]]) -> list[Any]:
    """Returns the arguments of a multi-tensor call as those of one call for each weight."""
    args, kwargs = arguments

    def part(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    return [
        ([part(each, index) for each in args], {key: part(each, index) for key, each in kwargs.items()})
        for index in range(len(args[0]))
    ]


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(() if tensor.is_nested else tensor.shape, dtype=tensor.dtype, device="meta")


def _attention_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments of `scaled_dot_product_attention` that led to one of its kernels."""
    given = arguments_by_name(func, args, kwargs)
    query, key, value = args[:3]
    return (query, key, value), {
        "attn_mask": given.get("attn_mask", given.get("attn_bias")),
        "dropout_p": given.get("dropout_p", 0.0),
        "is_causal": given.get("is_causal", False),
        "scale": given.get("scale"),
        "enable_gqa": key.shape[-3] != query.shape[-3],
    }
