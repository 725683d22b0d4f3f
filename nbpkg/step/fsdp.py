"""FSDP2 support. It holds references to the model's own parameters, so a sharded step uses no proxies."""

from functools import partial
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime.dispatch import map_tensors
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.proxies import Proxies, proxy_for


def fsdp_states(model: nn.Module) -> dict[nn.Module, Any]:
    """Returns FSDP2's state for each module that it shards, the outermost first."""
    return {m: m._get_fsdp_state() for m in model.modules() if hasattr(type(m), "_get_fsdp_state")}  # type: ignore[operator]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.7


def check_sharded(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """Raises if the shards would have to be moved or cast, or if gradient reduction is off."""
    for module, state in fsdp_states(model).items():
        if device is not None and device.type != state._device.type:
            raise Error(
                f"FSDP2 keeps this model on {state._device.type}. Pass device={state._device.type!r}."
            )
        own = {state._mp_policy.param_dtype or each.dtype for each in module.parameters()}
        if dtype is not None and own - {dtype}:
            names = " and ".join(sorted(map(dtype_name, own)))
            raise Error(
                f"FSDP2 runs this model in {names}, and its shards cannot be cast. Leave out `dtype=`, shard it "
                f"with MixedPrecisionPolicy(param_dtype={dtype}), or pass the model before `fully_shard`."
            )
        if not all(group.reduce_grads and group.all_reduce_grads for group in _groups(state)):
            raise Error(
                "FSDP2 is accumulating gradients without reducing them. Call this between two steps, after "
                "`model.set_requires_gradient_sync(True)`."
            )


def gathered_proxies(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> Proxies:
    """Returns a full tensor for each sharded parameter, in the dtype that FSDP2 would all-gather it in."""
    proxies = {}
    for state in fsdp_states(model).values():
        for sharded in (each.sharded_param for group in _groups(state) for each in group.fsdp_params):
            cast = (dtype or state._mp_policy.param_dtype) if sharded.is_floating_point() else None
            full = sharded.detach().to(state._device).full_tensor().to(device, cast, copy=True)
            proxies[id(sharded)] = proxy_for(sharded, full)
    return proxies


def remove_hooks(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Replaces FSDP2's hooks by ones that only make the same casts."""
    for module, state in fsdp_states(model).items():
        state._pre_forward_hook_handle.remove()
        state._post_forward_hook_handle.remove()
        policy = state._mp_policy
        if policy.param_dtype and policy.cast_forward_inputs:
            hook = partial(_cast_inputs, dtype or policy.param_dtype)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        if policy.output_dtype:
            module.register_forward_hook(partial(_cast_output, policy.output_dtype))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast_output(dtype, module, args, (args, kwargs))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, output)
