"""The private APIs of torch and Megatron that nbpkg depends on. No other file imports one.

Most would fail loudly if they changed. Those that would silently give wrong figures are tested before the first
session opens, and by `nbpkg doctor`.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import nn

from nbpkg.errors import Error, describe

_ADVICE = "Use a version that nbpkg is tested with: torch 2.7 to 2.13, and megatron-core 0.12.1 to 0.16.1."

try:
    from torch._C import DispatchKey as DispatchKey
    from torch._C._profiler import RecordScope
    from torch._decomp import decomposition_table as decomposition_table
    from torch._guards import active_fake_mode as active_fake_mode
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._subclasses import FakeTensor as FakeTensor
    from torch._subclasses import FakeTensorMode as FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only

    Dropout = nn.modules.dropout._DropoutNd
    FunctionBase = torch.autograd.function._SingleLevelFunction
    Operator = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)  # what `torch.ops` holds
    backward_task = torch._C._current_graph_task_id
    current_node = torch._C._current_autograd_node
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    has_any_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key  # a composite counts too
    has_storage = torch._C._has_storage
    higher_order_operators = torch._ops._higher_order_ops
    is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
    is_profiling = torch.autograd._profiler_enabled
    is_transformed = torch._C._are_functorch_transforms_active
    is_zero_tensor = torch.Tensor._is_zerotensor
    next_node_number = torch.autograd._get_sequence_nr
    no_torch_function = torch._C._disabled_torch_function_impl
    subclass_of = torch.Tensor._make_subclass
    without_function_modes = torch._C.DisableTorchFunction
    without_modes = torch.utils._python_dispatch._disable_current_modes
    _TRACERS = (torch._C._len_torch_dispatch_stack, is_transformed, torch._C._is_tracing)
except (ImportError, AttributeError) as error:
    raise Error(
        f"torch {torch.__version__} lacks a private name that nbpkg needs ({error}). {_ADVICE}"
    ) from error

MODULE_CALL = "_call_impl"  # called by a module's `__call__`; it runs the hooks


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_mutable(operator: Any) -> bool:
    return operator._schema.is_mutable


def attention_implementation(config: Any) -> str:
    """Returns the attention that transformers chose for a model, such as "sdpa" or "eager"."""
    return config._attn_implementation


def call_kernel(operator: Any, key: str, args: Any, kwargs: Any) -> Any:
    """Runs the kernel that an operator has for one dispatch key, so that a mode sees what it calls."""
    return operator._op_dk(getattr(DispatchKey, key), *args, **kwargs)


def print_options() -> dict[str, Any]:
    """Returns what `torch.set_printoptions` has set."""
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def cpu_matmul_format() -> str | None:
    """Returns what oneDNN may round a float32 matmul's operands to, with these settings on this processor."""
    if hasattr(torch.backends.mkldnn, "matmul"):  # torch 2.9 and later
        asked = torch.backends.mkldnn.matmul.fp32_precision
    else:
        asked = "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee"
    if asked == "bf16" and torch.backends.mkldnn.is_available():
        return "bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else None
    return "tf32" if asked == "tf32" and torch.cpu._is_amx_fp16_supported() else None


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides operators from every function mode and dispatch mode. It also works as a decorator."""
    with without_function_modes(), without_modes():
        yield


def is_traced() -> bool:
    """Returns whether a dispatch mode, a functorch transform or TorchScript's tracer is watching operators."""
    return any(is_on() for is_on in _TRACERS)


def save_version_counter(tensor: torch.Tensor) -> Callable[[], Any]:
    """Returns a function that restores a tensor's version counter, so that a pending backward still runs."""
    return torch.autograd._unsafe_preserve_version_counter(tensor).__exit__


def without_global_optimizer_hooks() -> AbstractContextManager[Any]:
    module = import_module("torch.optim.optimizer")
    return mock.patch.multiple(module, _global_optimizer_pre_hooks={}, _global_optimizer_post_hooks={})


def loss_scale(scaler: Any) -> torch.Tensor:
    """Returns a GradScaler's scale. Unlike `get_scale`, it does not wait for the device."""
    return scaler._scale


def default_store() -> Any:
    """Returns the key-value store through which the ranks of this job found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def fake_store() -> Any:
    """Returns a store for the "fake" backend, whose collectives do nothing, also on the meta device."""
    import_module("torch.distributed._tools.fake_collectives")  # gives torch 2.7 their meta kernels
    return import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def load_compiler() -> None:
    """Imports what torch would otherwise import in the middle of a first backward, which takes seconds."""
    import_module("torch._dynamo")


@contextmanager
def record_compiled_calls() -> Iterator[list[Any]]:
    """Yields a list that gains an item for each call of compiled code, wherever in the model it is."""
    eval_frame = import_module("torch._dynamo.eval_frame")
    calls: list[Any] = []
    choose = eval_frame._callback_from_stance

    def record(compiler: Any) -> Any:
        if compiler is not None:
            calls.append(compiler)
        return choose(compiler)

    with mock.patch.object(eval_frame, "_callback_from_stance", record):
        yield calls


def start_recording_memory() -> None:
    """Starts torch's profiler on allocations and `record_function` alone, which is several times cheaper."""
    setup = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    torch.autograd._prepare_profiler(setup.config(), setup.kineto_activities)
    torch.autograd._enable_profiler(setup.config(), setup.kineto_activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]


def stop_recording_memory() -> list[Any]:
    return torch.autograd._disable_profiler().events()


def _nodes_run_from_the_highest_number_down() -> bool:
    leaf, order = torch.ones(1, requires_grad=True), []
    first = next_node_number()
    branches = [leaf.sin(), leaf.cos(), leaf.exp()]
    for branch in branches:
        branch.register_hook(lambda _, node=branch.grad_fn: order.append(node_number(node)))
    (branches[1] + branches[2] + branches[0]).backward()
    return order == [first + 2, first + 1, first]


def _a_modules_call_can_be_replaced() -> bool:
    module = nn.Identity()
    vars(module)[MODULE_CALL] = lambda value: value + 1
    return module(1) == 2


def _checkpoints_can_be_told_apart() -> bool:
    seen = [(is_forward_grad_enabled(), backward_task() == -1)]

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            seen.append((is_forward_grad_enabled(), backward_task() == -1))
            return tensor.clone()

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
            seen.append((is_forward_grad_enabled(), backward_task() == -1))
            return gradients[0]

    Probe.apply(torch.ones(1, requires_grad=True)).backward()
    return seen == [(True, True), (False, True), (True, False)]


def _matmuls_reach_a_dispatch_mode() -> bool:
    names = []

    class Probe(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(func._schema.name)
            return func(*args, **(kwargs or {}))

    matrix = torch.ones(2, 2, requires_grad=True)
    with Probe():
        nn.functional.linear(matrix, matrix).sum().backward()
    return names.count("aten::mm") == 3


def _gradient_hooks_can_be_read() -> bool:
    leaf: Any = torch.ones(1, requires_grad=True)
    leaf.register_hook(abs)
    leaf.register_post_accumulate_grad_hook(id)
    return [*leaf._backward_hooks.values(), *leaf._post_accumulate_grad_hooks.values()] == [abs, id]


_TORCH_CHECKS: dict[str, Callable[[], bool]] = {
    "autograd's sequence numbers, which divide backward into blocks": _nodes_run_from_the_highest_number_down,
    f"Module.{MODULE_CALL}, which shows the calls of modules": _a_modules_call_can_be_replaced,
    "autograd's state inside a checkpoint, which shows recompute": _checkpoints_can_be_told_apart,
    "dispatch modes, which count FLOPs": _matmuls_reach_a_dispatch_mode,
    "a tensor's hooks, which are copied to its proxy": _gradient_hooks_can_be_read,
}


def torch_problems() -> list[str]:
    """Returns a sentence for each private behaviour that this torch no longer has."""
    problems = []
    for what, holds in _TORCH_CHECKS.items():
        try:
            with torch.device("cpu"), torch.enable_grad(), torch.autocast("cpu", enabled=False):
                cause = "" if holds() else "it behaves differently"
        except Exception as error:
            cause = describe(error)
        if cause:
            problems.append(f"torch {torch.__version__} has changed {what} ({cause}). {_ADVICE}")
    return problems


@cache
def check_torch() -> None:
    if problems := torch_problems():
        raise Error(problems[0])


# The names that nbpkg patches, each with the modules that define it in some version.
_RANDOM, _STATE = "megatron.core.tensor_parallel.random", "megatron.core.parallel_state"
_MEGATRON_NAMES = {
    "get_cuda_rng_tracker": [_RANDOM],
    "_get_cuda_rng_state": [_RANDOM],
    "_set_cuda_rng_state": [_RANDOM],
    "get_default_causal_mask": ["megatron.core.fusions.fused_softmax"],
    "_GLOBAL_MEMORY_BUFFER": [_STATE],
    "_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK": [_STATE],
    "_MOE_LAYER_WISE_LOGGING_TRACKER": [_STATE, "megatron.core.transformer.moe.moe_utils"],
}


def _holders(name: str) -> list[Any]:
    """Returns the loaded modules that have one of Megatron's names, and raises if it should be there and is not."""
    loaded = [sys.modules[module] for module in _MEGATRON_NAMES[name] if module in sys.modules]
    holders = [module for module in loaded if hasattr(module, name)]
    version = getattr(sys.modules.get("megatron.core"), "__version__", "0")
    had_it = tuple(map(int, re.findall(r"\d+", version)[:2])) >= (0, 12)  # earlier ones call torch.cuda
    if had_it and not holders and len(loaded) == len(_MEGATRON_NAMES[name]):
        raise Error(f"megatron-core {version} no longer has `{name}`, which nbpkg has to replace. {_ADVICE}")
    return holders


def in_megatron(name: str) -> Any:
    """Returns the value of one of Megatron's names, or None if its module is not loaded."""
    return next((getattr(module, name) for module in _holders(name)), None)


def megatron_rng_tracker() -> Any:
    """Returns the tracker of Megatron's model-parallel RNG states, or None if Megatron is not loaded."""
    get_tracker = in_megatron("get_cuda_rng_tracker")
    return get_tracker() if get_tracker else None


def megatron_shard_offset(optimizer: Any, parameter: torch.Tensor) -> int:
    """Returns where a distributed optimizer's shard starts in a flattened parameter, and 0 for any other optimizer."""
    ranges = getattr(optimizer, "_get_model_param_range_map", None)
    return ranges(parameter)["param"].start if ranges else 0


def patch_megatron(name: str, value: Any) -> AbstractContextManager[Any]:
    """Patches one of Megatron's names now, until the returned context exits."""
    stack = ExitStack()
    for module in _holders(name):
        stack.enter_context(mock.patch.object(module, name, value))
    return stack


def megatron_problems() -> list[str]:
    """Returns a sentence for each name that the installed megatron-core no longer has."""
    problems = []
    for name, modules in _MEGATRON_NAMES.items():
        try:
            for module in modules:
                import_module(module)
            _holders(name)
        except Exception as error:
            problems.append(describe(error))
    return list(dict.fromkeys(problems))
