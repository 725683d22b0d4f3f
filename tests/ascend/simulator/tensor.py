"""The device's tensor, and the one way from an operator to its kernel."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.ascend import simulator
from tests.ascend.simulator import refusals
from tests.ascend.simulator.card import (
    COMPILE_MS,
    OPERATOR_MS,
    allocate,
    card,
    own_generator,
    queue,
    synchronize,
)
from tests.ascend.simulator.registry import COMPOSITES, KERNELS, aten, on_device, register

_CROSSING = (
    aten.copy_,
    aten.index,
    aten.index_put_,
    aten._has_compatible_shallow_copy_type,
)
# Kernels allocate by size alone (`apply_tensor_without_format`), so a result is contiguous whatever its inputs are.
# These keep strides: torch_npu's CloneKernelOpApi.cpp, ToKernelNpu.cpp and TensorFactories.cpp, and torch's own
# code for `gelu` and `_grouped_mm`.
_KEEP_STRIDES = ("clone", "_to_copy", "_like", "_strided", "_unsafe_view", "gelu", "_grouped_mm")


class OnHost:
    """Marks an output that a kernel leaves on the CPU."""

    def __init__(self, tensor):
        self.tensor = tensor


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:  # torch_npu/csrc/aten/common/ToKernelNpu.cpp
            host, card.demotions = host.float(), card.demotions + 1
        allocate(host.untyped_storage())
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = cls._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host = host
        return tensor

    def __init__(self, host):
        pass

    def __repr__(self):
        return f"npu({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if _is_custom(func):  # its own code must see the device's tensors
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs or {})
        if func in COMPOSITES:  # in inference mode
            return COMPOSITES[func](*args, **kwargs or {})
        return simulator.run(func, args, kwargs or {})


def _set_data(tensor, other):
    """On a card, `.data =` may change the device. So `model.to("npu")` keeps parameters, their attributes and ties."""
    if isinstance(tensor, NpuTensor) == isinstance(other, NpuTensor):
        torch.Tensor.data.__set__(tensor, other)
    else:
        moved = torch.nn.Parameter(other, tensor.requires_grad)
        tensor.__class__, moved.__class__ = moved.__class__, tensor.__class__
        torch._C._swap_tensor_impl(tensor, moved)
        vars(tensor).pop("host", None)
        tensor._is_param = True
    if isinstance(other, NpuTensor):
        tensor.host = other.host


def _can_set_data(tensor, other, ask=torch._has_compatible_shallow_copy_type):
    crosses = isinstance(tensor, NpuTensor) != isinstance(other, NpuTensor) and not (
        tensor.is_meta or other.is_meta
    )
    if crosses:
        return isinstance(tensor, torch.nn.Parameter) and tensor.grad is None
    return ask(tensor, other)


NpuTensor.data = torch.nn.Parameter.data = property(torch.Tensor.data.__get__, _set_data)
torch._has_compatible_shallow_copy_type = _can_set_data


def _is_custom(func):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if func.namespace in ("aten", "prim", "prims", "npu") or "c10d" in func.namespace:
        return False
    return any(has_kernel(func.name(), key) for key in ("CompositeExplicitAutograd", "PrivateUse1"))


def run(func, args, kwargs):
    """Runs one kernel. A test plants a fault by replacing `simulator.run`."""
    tensors = list(_tensors_in([args, list(kwargs.values())]))
    seeds = [kwargs.get("seed"), kwargs.get("offset")]  # attention keeps them on the CPU
    on_cpu = [
        x for x in tensors if not isinstance(x, NpuTensor) and x.ndim and not any(x is y for y in seeds)
    ]
    if on_cpu and func._overloadpacket not in _CROSSING:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found npu:0 and cpu")
    refusals.check(func, tensors, kwargs)
    leaves = torch.device(kwargs.get("device") or "npu").type != "npu"
    if not func.is_view:
        queue(OPERATOR_MS + COMPILE_MS * (func not in card.compiled))
        card.compiled.add(func)
        shapes = ";".join(",".join(map(str, x.shape)) for x in tensors)
        card.kernels.append((func._overloadpacket.__name__.title(), f'"{shapes}"'))
    if leaves or func is aten._local_scalar_dense.default or (on_cpu and args[0] is on_cpu[0]):
        synchronize()
    named = {name: _mapped(_host, each) for name, each in kwargs.items()}
    if "device" in kwargs and not leaves:
        named["device"] = "cpu"
    aliases = any(each.alias_info for each in func._schema.returns)
    with (
        torch._C._DisableTorchDispatch(),
        own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext(),
    ):
        result = KERNELS.get(func, func)(*_mapped(_host, args), **named)
        if leaves or (func is aten.copy_.default and not isinstance(args[0], NpuTensor)):
            return result
        if not (aliases or func._overloadpacket.__name__.endswith(_KEEP_STRIDES)):
            result = _mapped(lambda x: x.contiguous() if isinstance(x, torch.Tensor) else x, result)
    result = _mapped(_placed, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if aliases and tensors else result


def _tensors_in(values):
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors_in(each)


def _mapped(function, value):
    """torch's `tree_map` would take a third of a small model's time."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, each) for each in value])
    return function(value)


def _host(value):
    return value.host if isinstance(value, NpuTensor) else value


def _placed(output):
    if isinstance(output, OnHost):
        return output.tensor
    return NpuTensor(output) if isinstance(output, torch.Tensor) else output


# torch calls these with no tensor of the device's, or with Python's dispatch switched off.
for operator in (
    aten._local_scalar_dense.default,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    on_device(operator)
register(
    aten._copy_from.default,
    "PrivateUse1",
    lambda source, target, *_: simulator.run(aten.copy_.default, (target, source), {}),
)
