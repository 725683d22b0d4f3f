"""A simulated `npu`, as a pytest plugin. It shows placement and the order of calls, not an NPU's numbers or speed.

Values are computed at once, on the CPU. Their time is queued on a clock that moves only when the host waits.
"""

import csv
import itertools
import sys
import time
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import nbpkg  # noqa: F401  # isort: split

aten = torch.ops.aten
OPERATOR_MS, COMPILE_MS = 0.001, 600
card = SimpleNamespace(
    now=0.0, queued=0.0, held=0, peak=0, capacity=2**32, demotions=0, kernels=[], compiled=set()
)
generator, storages = torch.Generator().manual_seed(7), weakref.WeakSet()


def queue(ms):
    card.queued += ms


def synchronize(device=None):
    card.now, card.queued = card.now + card.queued / 1e3, 0.0


def release(size):
    card.held -= size


def allocate(storage):
    if storage not in storages:
        if card.held + storage.nbytes() > card.capacity:
            raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {storage.nbytes()} bytes")
        storages.add(storage)
        card.held += storage.nbytes()
        card.peak = max(card.peak, card.held)
        weakref.finalize(storage, release, storage.nbytes())


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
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
        if func.namespace == "nbpkg":  # a custom operator's own code must see the device's tensors
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs or {})
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    strangers = [x for x in tensors if not isinstance(x, NpuTensor) and x.ndim]
    crossing = func._overloadpacket in (
        aten.copy_,
        aten.index,
        aten.index_put_,
        aten._has_compatible_shallow_copy_type,
    )
    if strangers and not crossing:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found npu:0 and cpu")
    leaves = torch.device(kwargs.get("device") or "npu").type != "npu"
    if not func.is_view:
        queue(OPERATOR_MS + COMPILE_MS * (func not in card.compiled))
        card.compiled.add(func)
        shapes = ";".join(",".join(map(str, x.shape)) for x in tensors)
        card.kernels.append((func._overloadpacket.__name__.title(), f'"{shapes}"'))
    if leaves or func is aten._local_scalar_dense.default or (strangers and args[0] is strangers[0]):
        synchronize()
    on_host = kwargs | ({"device": "cpu"} if "device" in kwargs and not leaves else {})
    given, named = tree_map(lambda x: x.host if isinstance(x, NpuTensor) else x, (args, on_host))
    with (
        _disable_current_modes(),
        own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext(),
    ):
        result = func(*given, **named)
    if leaves or (func is aten.copy_.default and not isinstance(args[0], NpuTensor)):
        return result
    result = tree_map(lambda x: NpuTensor(x) if isinstance(x, torch.Tensor) else x, result)
    return (
        return_and_correct_aliasing(func, args, kwargs, result) if tensors and result is not None else result
    )


@contextmanager
def own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


@contextmanager
def profile(*, activities, record_shapes, on_trace_ready, experimental_config):
    card.kernels.clear()
    yield
    path = Path(on_trace_ready, "host_1_ascend_pt", "ASCEND_PROFILER_OUTPUT", "kernel_details.csv")
    path.parent.mkdir(parents=True)
    with path.open("w") as file:
        header = ["Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)", "Input Shapes"]
        rows = [
            [f"aclnn{name}", name, "AI_CORE", f"{1.7e15 + n:.3f}\t", 1.0, shapes]
            for n, (name, shapes) in enumerate(card.kernels)
        ]
        csv.writer(file).writerows([header, *rows])


def group_points(features, indices, B, C, N, npoints, nsample):
    assert indices.dtype == torch.int32 and features.shape == (B, C, N)
    rows = features.cpu().transpose(1, 2)[torch.arange(B)[:, None, None], indices.cpu().long()]
    return rows.to("npu").permute(0, 3, 1, 2)  # a view, as the vendor's is


def group_points_backward(gradient, indices, B, C, N, npoints, nsample):
    points = indices.long().view(B, 1, npoints * nsample).expand(B, C, -1)
    return gradient.new_zeros(B, C, N).scatter_add_(2, points, gradient.flatten(2))


def module(name, /, **members):
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return made


npu = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    is_bf16_supported=lambda: True,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda device: nullcontext(),
    get_device_name=lambda device_name=None: "simulated Ascend",
    synchronize=synchronize,
    empty_cache=lambda: None,
    memory_allocated=lambda device=None: card.held,
    memory_reserved=lambda device=None: card.held,
    max_memory_allocated=lambda device=None: card.peak,
    reset_peak_memory_stats=lambda device=None: setattr(card, "peak", card.held),
    mem_get_info=lambda device=None: (card.capacity - card.held, card.capacity),
    get_rng_state=lambda device="npu": generator.get_state(),
    set_rng_state=lambda new_state, device="npu": generator.set_state(new_state),
    manual_seed=lambda seed: generator.manual_seed(seed),
    manual_seed_all=lambda seed: generator.manual_seed(seed),
)

import torch._dynamo  # noqa: E402  # it asks a real CUDA's questions, so it loads before CUDA is claimed

_setup_privateuseone_for_python_backend("npu", npu)
torch.autograd.set_multithreading_enabled(False)
library = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    library.impl(factory, lambda *args, func=factory, **kwargs: run(func, args, kwargs), "PrivateUse1")
library.impl(
    "_copy_from", lambda source, target, *_: run(aten.copy_.default, (target, source), {}), "PrivateUse1"
)


def in_low_precision(func, *args):
    dtype = torch.get_autocast_dtype("npu")
    with torch.autocast("npu", enabled=False):
        return func(*(x.to(dtype) if isinstance(x, torch.Tensor) else x for x in args))


others = torch.library.Library("_", "IMPL")
others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for product in (aten.linear.default, aten.matmul.default):
    library.impl(product, partial(in_low_precision, product), "AutocastPrivateUse1")
ticks = itertools.count()
time.perf_counter = lambda: card.now + next(ticks) * 1e-9
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["npu"])
torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith(("nbpkg", "tests"))
module("torch_npu", __version__="simulated", npu=npu, npu_fusion_attention=None)
module(
    "torch_npu.profiler",
    profile=profile,
    tensorboard_trace_handler=str,
    _ExperimentalConfig=dict,
    ProfilerActivity=SimpleNamespace(CPU=0, NPU=1),
    ProfilerLevel=SimpleNamespace(Level1=1),
)
module(
    "mx_driving", _C=SimpleNamespace(group_points=group_points, group_points_backward=group_points_backward)
)
