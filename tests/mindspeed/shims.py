"""Lets MindSpeed-LLM run on a CPU. It changes torch for good, so it is for a process of its own."""

import os
import sys
import tempfile
from contextlib import nullcontext
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import cpp_extension

from tests.mindspeed import operators

ASCEND_PACKAGES = ["torch_npu", "torchair", "acl"]
UNUSED_PACKAGES = ["datasets"]  # imported, and never called here


class _Absent(type):
    """A name that can be imported, subclassed and used in annotations. A call of it fails."""

    def __getattr__(cls, name):
        return _absent(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} has no CPU shim")


def _absent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Importer:
    """Imports these packages, and any module inside them, as modules of absent names."""

    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__file__, module.__getattr__ = __file__, partial(_absent, module.__name__)


def _nothing(*args, **kwargs):
    pass


class _Stream:
    """A stream or an event. On a CPU, all work is done when its call returns."""

    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self):
        return self


def _on_the_cpu(function):
    def moved(value):
        is_card = isinstance(value, str | torch.device) and str(value).startswith(("cuda", "npu"))
        return "cpu" if is_card else value

    @wraps(function)
    def call(*args, **kwargs):
        return function(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})

    return call


def _finished(collective):
    """MindSpeed frees a collective's input while it runs, which only a card's streams make safe."""

    @wraps(collective)
    def call(*args, **kwargs):
        if handle := collective(*args, **kwargs):
            handle.wait()
        return handle

    return call


def _redirect_cards():
    """Does for the CPU what torch_npu's `transfer_to_npu` does for an NPU."""
    import torch_npu.npu

    device = {
        "current_device": lambda: "cpu",
        "device_count": lambda: 1,
        "get_device_name": lambda *_: "Ascend910B3",
        "get_device_properties": lambda *_: SimpleNamespace(major=8, minor=0, name="Ascend910B3"),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        "manual_seed": torch.default_generator.manual_seed,
        "FloatTensor": torch.FloatTensor,
        "stream": lambda _: nullcontext(),
        **dict.fromkeys(["current_stream", "default_stream"], _Stream),
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"], _nothing),
    }
    vars(torch.cuda).update(device)
    torch.cuda.random.get_rng_state = device["get_rng_state"]
    vars(torch_npu.npu).update(device, Stream=_Stream, Event=_Stream, is_available=lambda: False)
    vars(torch_npu.npu).update(
        _lazy_call=lambda call: call(), default_generators={"cpu": torch.default_generator}
    )
    torch.npu, torch.cuda._lazy_call = torch_npu.npu, torch_npu.npu._lazy_call
    torch.distributed.all_to_all_single = _finished(torch.distributed.all_to_all_single)
    for name in ["tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn"]:
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_the_cpu(torch.Tensor.to)
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu = lambda self, *_, **__: self
    histc = torch.histc  # which takes integers only on a card
    torch.histc = lambda values, *args, **kwargs: histc(values.float(), *args, **kwargs).to(values.dtype)
    torch.Tensor.record_stream = _nothing
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: (
        type_of(self, *args) if args else "torch.npu." + type_of(self).rpartition(".")[2]
    )


def before_import():
    import peft  # noqa: F401  These two look for cards as they load, and must find none.
    import transformers.modeling_utils  # noqa: F401

    missing = [name for name in UNUSED_PACKAGES if not find_spec(name)]
    for name in [name for name in sys.modules if name.partition(".")[0] in ASCEND_PACKAGES]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Importer(ASCEND_PACKAGES + missing))
    import acl
    import torch_npu._C._distributed_c10d.ProcessGroupHCCL
    import torch_npu.utils.collect_env
    import torchair

    torchair.register_fx_node_ge_converter = lambda _: lambda converter: converter
    acl.get_soc_name = lambda: "Ascend910B3"
    torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options = object
    torch_npu.utils.collect_env.get_cann_version = lambda: "8.5.0"
    vars(torch_npu).update({each.__name__: each for each in operators.TORCH_NPU})
    for name in ("ASCEND_HOME_PATH", "ATB_HOME_PATH"):
        os.environ[name] = tempfile.gettempdir()  # any folder: it only goes to the compiler
    cpp_extension.load = operators.load_extension
    _redirect_cards()


def after_import():
    from megatron.core.tensor_parallel import random
    from mindspeed.op_builder.builder import AS_LIBRARY
    from mindspeed.ops import gmm

    random._set_cuda_rng_state = torch.cuda.set_rng_state
    for overload in ("List", "Tensor"):
        AS_LIBRARY.impl(f"npu_gmm.{overload}", _grouped_matmul(gmm), "CompositeImplicitAutograd")


def _grouped_matmul(gmm):
    def call(original_weight, x, weight, *, bias=None, group_list=None, group_type=0, gemm_fusion=False):
        options = (group_list, group_type, gemm_fusion, 0, int(not isinstance(group_list, list)))
        return gmm.GMMFunction.apply(original_weight, x, weight, bias, options)

    return call
