"""Training wrappers (DDP, Megatron, torch.compile): validate them, look inside them, and bypass them."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import distributed, nn

from nbpkg.errors import Error
from nbpkg.runtime import private, ranks
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.step.tensors import tensors_of

_MEGATRON_DDP = "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel"
# These keep weights or gradients where a session cannot restore them.
_REFUSED = {
    "FullyShardedDataParallel": "Pass the model before it is wrapped, or shard it with FSDP2's `fully_shard`.",
    "MegatronFSDP": "Pass the model before it is wrapped.",
    "DeepSpeedEngine": "Pass the model before `deepspeed.initialize`.",
    "DDP": "Pass the model before `replicate`, or wrap it in DistributedDataParallel.",
}


def as_module(model: Any) -> nn.Module:
    """Returns the model as one module, or raises if a session could not run and restore it."""
    if isinstance(model, list | tuple):
        model = _from_chunks(model)
    if not isinstance(model, nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for base in {base for module in model.modules() for base in type(module).__mro__}:
        if base.__name__ in _REFUSED and base.__module__.startswith(("torch.", "megatron", "deepspeed")):
            raise Error(f"The state of {base.__name__} cannot be restored. {_REFUSED[base.__name__]}")
    if any(getattr(wrapper, "mixed_precision", None) for wrapper in torch_ddp(model)):
        raise Error(
            "DDP's own `mixed_precision` swaps weights in hooks. Pass the model before it is wrapped."
        )
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name} is lazy and has no shape yet. Call the model once first.")
        if tensor.is_meta:
            raise Error(f"{name} is on the meta device, and has no values. Load the model's weights first.")
        if hasattr(tensor, "ds_id"):
            raise Error(f"DeepSpeed has partitioned {name}. {_REFUSED['DeepSpeedEngine']}")
    return model


def _from_chunks(chunks: Sequence[Any]) -> nn.Module:
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise Error(
            "The model must be a torch.nn.Module, or the list of them that Megatron's get_model returns."
        )
    if len(chunks) == 1 and getattr(_stage(chunks[0]), "pre_process", True):
        return chunks[0]
    if not all(megatron.is_megatron(chunk) and _stage(chunk) is not None for chunk in chunks):
        raise Error("Only Megatron's pipeline chunks can come as a list. Pass one torch.nn.Module.")
    return PipelineChunks(chunks)


def _stage(chunk: nn.Module) -> Any:
    return next((module for module in chunk.modules() if hasattr(module, "pre_process")), None)


class PipelineChunks(nn.ModuleList):
    """One rank's pipeline chunks, each feeding the next. What another rank would send is random."""

    def __init__(self, chunks: Sequence[nn.Module]) -> None:
        super().__init__(chunks)
        self.training = all(chunk.training for chunk in chunks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = None
        for index, chunk in enumerate(self):
            stage = _stage(chunk)
            if not stage.pre_process:
                stage.set_input_tensor(_random_stage_input(stage, args, kwargs) if hidden is None else hidden)
            virtual_rank = index if len(self) > 1 else None  # before 0.13, Megatron reads it from a global
            with private.patch_megatron("_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK", virtual_rank):
                hidden = chunk(*args, **kwargs)
        return hidden


def _random_stage_input(stage: Any, args: Any, kwargs: Any) -> torch.Tensor:
    tokens = [each for each in tensors_in([args, kwargs]) if each.ndim == 2 and not each.is_floating_point()]
    if not tokens:
        raise Error(
            "A later pipeline stage needs `input_ids` or `labels` in its batch, to size its input by."
        )
    (batch, length), config, weight = tokens[0].shape, stage.config, next(stage.parameters())
    if config.sequence_parallel:
        length //= config.tensor_model_parallel_size
    return torch.randn(length, batch, config.hidden_size).to(weight).requires_grad_()


def nesting(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model and each module that it wraps, by path, outermost first."""
    found, path = {"": model}, ""
    while len(model._modules) == 1 and not model._parameters:
        ((name, inner),) = model._modules.items()
        if name not in ("module", "_orig_mod", "base_model", "model") or inner is None:
            break
        model, path = inner, f"{path}.{name}".lstrip(".")
        found[path] = model
    return found


def name_of(model: nn.Module) -> str:
    """Returns the name of the model's class, looking through data parallelism, casts and torch.compile."""
    while isinstance(model, PipelineChunks) or list(model._modules.keys()) in (["module"], ["_orig_mod"]):
        model = next(model.children())
    return type(model).__name__


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())


def torch_ddp(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]


def megatron_ddp(model: nn.Module) -> list[Any]:
    def names(module: nn.Module) -> list[str]:
        return [f"{base.__module__}.{base.__name__}" for base in type(module).__mro__]

    return [each for each in model.modules() if _MEGATRON_DDP in names(each)]


def wait_for_collectives(model: nn.Module) -> None:
    """Waits for Megatron's overlapped collectives, which would write to its buffers during the session."""
    for wrapper in megatron_ddp(model):
        for group in _bucket_groups(wrapper):
            # MindSpeed keeps a list of handles where Megatron keeps one.
            handles = private.tree_leaves([group.grad_reduce_handle, group.param_gather_handle])
            for handle in filter(None, handles):
                handle.wait()


def gather_parameters(model: nn.Module) -> None:
    """Runs the all-gather that `overlap_param_gather` defers to forward hooks, which a session removes.

    Until then the other ranks' shards are a step old, and with `--reuse-fp32-param` they are overwritten.
    """
    for wrapper in megatron_ddp(model):
        if wrapper.ddp_config.overlap_param_gather:
            ranks.barrier()
            wait_for_collectives(wrapper)
            for group in _bucket_groups(wrapper):
                group.param_gather_handle = None
                with mock.patch.object(group, "param_gather_dispatched", False):
                    group.start_param_sync(force_sync=True)


def _bucket_groups(wrapper: Any) -> list[Any]:
    return [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]


def bypass_data_parallelism(model: nn.Module) -> list[str]:
    """Bypasses DDP's reducer, and returns a note on each thing that was skipped.

    A reducer counts iterations, reorders its buckets after the first, and cannot recover from half a backward.
    """
    skipped = []
    for wrapper in torch_ddp(model):
        vars(wrapper)["forward"] = wrapper.module.__call__
        skipped.append("DDP's gradient reduction was not run.")
    for wrapper in megatron_ddp(model):
        skipped.append("Megatron's gradient reduction was not run.")
        for handle in wrapper.remove_forward_pre_hook_handles.values():
            handle.remove()
            skipped.append("Its overlapped gathering of parameters was not measured.")
    return list(dict.fromkeys(skipped))


def sharing_ranks(model: nn.Module, objects: Iterable[Any]) -> list[int]:
    """Returns the ranks that must take each step together, as far as the model and the optimizer tell."""
    if not ranks.is_distributed():
        return []
    world, groups = set(range(distributed.get_world_size())), []
    for each in objects:
        if isinstance(group := vars(each).get("process_group"), distributed.ProcessGroup):
            groups.append(set(distributed.get_process_group_ranks(group)))
        elif isinstance(each, nn.SyncBatchNorm):
            groups.append(world)
    meshes = {tensor.device_mesh for tensor in model.parameters() if hasattr(tensor, "device_mesh")}
    groups += [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    if megatron_ddp(model) or (megatron.is_megatron(model) and _has_model_parallelism()):
        groups.append(world)
    largest = max(groups, key=len, default=set())
    # Groups that overlap, as in a mesh, connect every rank to every other.
    return sorted(largest if all(group <= largest for group in groups) else world)


def _has_model_parallelism() -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return False
    sizes = [
        state.get_tensor_model_parallel_world_size(),
        state.get_context_parallel_world_size(),
        state.get_expert_model_parallel_world_size(),
    ]
    return max(sizes) > 1
