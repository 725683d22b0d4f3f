"""`torch.npu`, `torch_npu` and `mx_driving`, as far as nbpkg uses them."""

import csv
import itertools
import sys
import time
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.ascend.simulator import cube
from tests.ascend.simulator.card import card, generator, synchronize
from tests.ascend.simulator.registry import DEFINED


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
    conv=cube.conv,
    matmul=cube.matmul,
    CubeMathType=cube.CubeMathType,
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

_setup_privateuseone_for_python_backend("npu", npu)
torch.autograd.set_multithreading_enabled(False)
ticks = itertools.count()
time.perf_counter = lambda: card.now + next(ticks) * 1e-9
torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["npu"])
torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith(("nbpkg", "tests"))
operators = {each._overloadpacket.__name__: each._overloadpacket for each in DEFINED}
module("torch_npu", __version__="simulated", npu=npu, **operators)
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
