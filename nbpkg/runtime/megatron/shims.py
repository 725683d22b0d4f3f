"""Scoped shims that run Megatron, which assumes CUDA, on another device, and that protect its global state."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from nbpkg.errors import Error
from nbpkg.runtime.devices import backend
from nbpkg.runtime.private import in_megatron, megatron_rng_tracker, patch_megatron

_MOE = "megatron.core.transformer.moe.moe_utils"
_LATENT = "megatron.core.transformer.multi_latent_attention"
_MINDSPEED_GPT = "mindspeed_llm.core.models.gpt.gpt_model"
_shims_active: ContextVar[bool] = ContextVar("shims_active", default=False)


def is_megatron(model: torch.nn.Module) -> bool:
    classes = {type(module) for module in model.modules()}
    return any(base.__module__.startswith("megatron.") for cls in classes for base in cls.__mro__)


@contextmanager
def cuda_shims(device: torch.device) -> Iterator[None]:
    """Lets Megatron's layers run on `device`. Entering it twice is free."""
    with ExitStack() as stack:
        if not _shims_active.get():
            stack.callback(_shims_active.reset, _shims_active.set(True))
            _patch_standalone_use(stack)
            if _needs_redirect(device):
                _redirect_cuda(stack, device)
        yield


def _needs_redirect(device: torch.device) -> bool:
    """Returns whether torch.cuda has to be redirected. On an NPU, MindSpeed does that itself."""
    return device.type in ("cpu", "meta") or (device.type == "npu" and "mindspeed" not in sys.modules)


def _patch_standalone_use(stack: ExitStack) -> None:
    """Patches what fails on any device when a model is built outside Megatron's training script."""
    if _MOE in sys.modules:
        # 0.16.1 leaves this name undefined without Transformer Engine. It stays, for a later backward.
        vars(sys.modules[_MOE]).setdefault("te_general_gemm", None)
    latent = sys.modules.get(_LATENT)
    if not isinstance(getattr(latent, "TELinear", type), type) and hasattr(latent, "HAVE_TE"):
        stack.enter_context(mock.patch.object(latent, "HAVE_TE", False))  # here it is wrongly True
    if tracker := megatron_rng_tracker():
        fork = type(tracker).fork

        def fork_if_seeded(self: Any, *args: Any, **kwargs: Any) -> Any:
            return fork(self, *args, **kwargs) if self.get_states() else nullcontext()

        stack.enter_context(mock.patch.object(type(tracker), "fork", fork_if_seeded))


def _redirect_cuda(stack: ExitStack, device: torch.device) -> None:
    generator = torch if device.type in ("cpu", "meta") else backend(device)

    def causal_mask(size: int) -> torch.Tensor:
        return torch.ones(size, size, dtype=torch.bool, device=device).triu(1)

    def get_state(*_: Any, **__: Any) -> torch.Tensor:
        return generator.get_rng_state()

    stack.enter_context(mock.patch.object(torch.cuda, "current_device", lambda: str(device)))
    stack.enter_context(mock.patch.object(torch.cuda, "get_rng_state", get_state))
    stack.enter_context(patch_megatron("_get_cuda_rng_state", get_state))
    stack.enter_context(
        patch_megatron("_set_cuda_rng_state", lambda state, *_, **__: generator.set_rng_state(state))
    )
    stack.enter_context(patch_megatron("get_default_causal_mask", causal_mask))
    # Megatron compiles its small functions for CUDA; elsewhere that takes minutes and a C++ compiler.
    stack.enter_context(torch.compiler.set_stance("force_eager"))


def optimizer_shims(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a scope in which Megatron's optimizer can be built and stepped on `device`."""
    return _RedirectCuda(device) if _needs_redirect(device) else nullcontext()


class _RedirectCuda(TorchFunctionMode):
    """Redirects the "cuda" on which Megatron's optimizer creates scalars, and which it expects in type names."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == "cuda":
            kwargs["device"] = self._device
        result = func(*args, **kwargs)
        if func is torch.Tensor.type and isinstance(result, str):
            return f"torch.cuda.{result.rpartition('.')[2]}"
        return result


def global_args() -> Any:
    """Returns the parsed flags of Megatron's training script, if it runs. Layers read them and write to them."""
    with suppress(KeyError, AssertionError):
        return sys.modules["megatron.training.global_vars"].get_args()


def global_buffers() -> list[torch.Tensor]:
    """Returns the buffers that Megatron keeps from step to step, outside any model."""
    scratch = in_megatron("_GLOBAL_MEMORY_BUFFER")
    return list(scratch.buffer.values()) if scratch else []


@contextmanager
def isolated_globals(model: torch.nn.Module) -> Iterator[None]:
    """Keeps our runs out of Megatron's global buffers, caches and loss logs, which ignore the device."""

    def clear_caches() -> None:
        for cls in {type(module) for module in model.modules()}:
            getattr(cls.forward, "cache_clear", lambda: None)()

    with ExitStack() as stack:
        if scratch := in_megatron("_GLOBAL_MEMORY_BUFFER"):
            stack.enter_context(mock.patch.object(scratch, "buffer", {}))
        if any("router" in module._modules for module in model.modules()):
            stack.enter_context(patch_megatron("_MOE_LAYER_WISE_LOGGING_TRACKER", {}))
        for name, module in list(sys.modules.items()):
            if name.startswith(("megatron.", "mindspeed")):
                # Such as the lengths of packed sequences, which a pending backward may read again.
                settings = {key: value for key, value in vars(module).items() if key.isupper()}
                stack.callback(vars(module).update, settings)
                for key, log in vars(module).items():
                    if key.endswith("LossLoggingHelper"):  # multi-token prediction has one
                        stack.enter_context(mock.patch.object(log, "tracker", {}))
        clear_caches()
        stack.callback(clear_caches)
        yield


def check_packing(batch: Iterable[torch.Tensor]) -> None:
    """Refuses a batch that does not fit the sequence lengths that MindSpeed-LLM keeps in a global."""
    gpt = sys.modules.get(_MINDSPEED_GPT)
    if gpt is None or not (args := gpt.get_args()).reset_attention_mask:
        return
    ends = gpt.get_actual_seq_len()
    if ends is None or (
        args.context_parallel_size == 1 and torch.as_tensor(ends).max() not in [t.numel() for t in batch]
    ):
        raise Error(
            "With --reset-attention-mask, MindSpeed-LLM takes the packed sequences' lengths from its last "
            "`get_batch`, and has none for this batch. Make the inputs with `pretrain_gpt.get_batch`."
        )
