"""The device's tensor, and the one way from an operator to its kernel."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.ascend import simulator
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
# wrapper of `gelu.out`.
_KEEP_STRIDES = ("clone", "_to_copy", "_like", "_strided", "_unsafe_view", "gelu")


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

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.namespace == "nbpkg":  # a custom operator's own code must see the device's tensors
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs or {})
        if func in COMPOSITES:  # in inference mode
            return COMPOSITES[func](*args, **kwargs or {})
        return simulator.run(func, args, kwargs or {})


def run(func, args, kwargs):
    """Runs one kernel. A test plants a fault by replacing `simulator.run`."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_host = [kwargs.get("seed"), kwargs.get("offset")]  # attention's
    strangers = [
        x for x in tensors if not isinstance(x, NpuTensor) and x.ndim and not any(x is y for y in on_host)
    ]
    if strangers and func._overloadpacket not in _CROSSING:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found npu:0 and cpu")
    leaves = torch.device(kwargs.get("device") or "npu").type != "npu"
    if not func.is_view:
        queue(OPERATOR_MS + COMPILE_MS * (func not in card.compiled))
        card.compiled.add(func)
        shapes = ";".join(",".join(map(str, x.shape)) for x in tensors)
        card.kernels.append((func._overloadpacket.__name__.title(), f'"{shapes}"'))
    if leaves or func is aten._local_scalar_dense.default or (strangers and args[0] is strangers[0]):
        synchronize()
    placed = kwargs | ({"device": "cpu"} if "device" in kwargs and not leaves else {})
    given, named = tree_map_only(NpuTensor, lambda x: x.host, (args, placed))
    with (
        _disable_current_modes(),
        own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext(),
    ):
        result = KERNELS.get(func, func)(*given, **named)
        if leaves or (func is aten.copy_.default and not isinstance(args[0], NpuTensor)):
            return result
        aliases = any(each.alias_info for each in func._schema.returns)
        if not (aliases or func._overloadpacket.__name__.endswith(_KEEP_STRIDES)):
            result = tree_map_only(torch.Tensor, torch.Tensor.contiguous, result)
        result = tree_map(_placed, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if aliases and tensors else result


def _placed(output):
    if isinstance(output, OnHost):
        return output.tensor
    return NpuTensor(output) if isinstance(output, torch.Tensor) else output


for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    on_device(factory)
register(
    aten._copy_from.default,
    "PrivateUse1",
    lambda source, target, *_: simulator.run(aten.copy_.default, (target, source), {}),
)
