"""The process that makes FSDP2's dry runs, as rank 0 of a fake process group."""

import gc
import json
import re
from dataclasses import replace
from fnmatch import translate
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nbpkg.errors import Error, describe, require
from nbpkg.planning.fsdp.job import DryRun, Job, Setting
from nbpkg.planning.fsdp.tracker import FakeTensorTracker
from nbpkg.planning.records import StageMemory
from nbpkg.planning.tracing.meta_kernels import FlashAttention
from nbpkg.runtime import private
from nbpkg.runtime.garbage import collection_paused

_CAN_MIX_DTYPES = torch.__version__ >= "2.8"  # whether FSDP lets frozen and trainable weights differ in dtype


def serve(parent: Connection) -> None:
    """Replies to each (Job, Setting) with a DryRun. At the first error, it sends its text and exits."""
    try:
        for (job, *sizes), group in groupby(iter(parent.recv, None), lambda each: (each[0], *each[1][:2])):
            trainer = _Trainer(job, _mesh(*sizes))
            for _, setting in group:
                parent.send(trainer.dry_run(setting))
            distributed.destroy_process_group()
    except Exception as error:  # the client raises it
        parent.send(" ".join(describe(error).split())[:600])


def _mesh(shard: int, replicated: bool) -> DeviceMesh:
    shape = {"replica": 2, "shard": shard} if replicated else {"shard": shard}
    distributed.init_process_group("fake", store=private.fake_store(), rank=0, world_size=shard * len(shape))
    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


def _build_model(job: Job) -> Any:
    """Returns the model on the meta device. No code but transformers' own is run."""
    transformers, fields = require("transformers", "transformers"), json.loads(job.config)
    if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise Error(f"transformers has no model_type {kind!r}, and a model's own code is never run.")
    config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    dtype = getattr(torch, job.dtype if job.lora else job.weights_dtype)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        if job.lora:
            peft = require("peft", "peft")
            peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora, target_modules="all-linear"), model)
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.to(torch.float32 if _CAN_MIX_DTYPES else dtype)
    return model.train()


def _make_fake(model: nn.Module) -> None:
    """Replaces each meta tensor by an empty one on the CPU, which is fake in a fake mode. Tied weights stay tied."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    fakes: dict[Tensor, Tensor] = {}
    for name, tensor in tensors:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype)
        fake = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, fakes.setdefault(tensor, fake))


def _matching(model: Any, patterns: tuple[str, ...]) -> list[nn.Module]:
    """Returns the modules with these names, as MindSpeed matches them: `{*}` is a number, and `{0-3}` a range."""

    def matches(pattern: str, name: str) -> bool:
        texts, ranges = (
            re.split(r"\{(?:\*|\d+-\d+)\}", pattern),
            re.findall(r"\{(?:\*|(\d+)-(\d+))\}", pattern),
        )
        found = re.fullmatch(r"(\d+)".join(translate(text)[:-2] for text in texts), name)
        numbers = zip(found.groups(), ranges, strict=True) if found else ()
        return bool(found) and all(not low or int(low) <= int(n) <= int(high) for n, (low, high) in numbers)

    found = [each for name, each in model.named_modules() if any(matches(one, name) for one in patterns)]
    if patterns and not found:
        raise Error(f"No module of {type(model).__name__} matches {', '.join(patterns)}.")
    return found


def _layers(model: Any) -> list[nn.Module]:
    """Returns the items of the ModuleList with the most parameters."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(map(Tensor.numel, each.parameters()))))


class _Trainer:
    """A sharded model and its AdamW, after their first step."""

    def __init__(self, job: Job, mesh: DeviceMesh) -> None:
        self.job, self.tracker, self.recomputes = job, FakeTensorTracker(), False
        self.assumptions: list[str] = []
        if job.lora and not _CAN_MIX_DTYPES:
            self.assumptions.append("LoRA's adapters in the compute dtype too, as torch 2.7's FSDP requires")
        self.model = model = _build_model(job)
        self.params = sum(map(Tensor.numel, model.parameters()))
        with self.tracker.fake_mode:
            _make_fake(model)
            self._shard(mesh)
        for module in _matching(model, job.recompute_modules) or _layers(model):
            module.forward = partial(self._recomputed, module.forward)
        self.trainable = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(
            self.trainable, foreach=not job.fused_optimizer, fused=job.fused_optimizer
        )
        for tensor in [*(each.to_local() for each in model.parameters()), *model.buffers()]:
            self.tracker.number(tensor.untyped_storage())
        self.weights_bytes = self.tracker.allocated
        self._micro_batch(1, min(job.seq_length, 8))
        before = self.tracker.allocated
        with self.tracker.running():
            self.tracker.mark("update")
            nn.utils.clip_grad_norm_(self.trainable, 1.0, foreach=True)
            optimizer.step()
        self.optimizer, self.optimizer_bytes = optimizer, self.tracker.allocated - before
        self.update, self.update_peak = replace(self.tracker.passes["update"]), self.tracker.peak()[0]

    def _shard(self, mesh: DeviceMesh) -> None:
        job, model = self.job, self.model
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        untied = ends if None not in ends and ends[0].weight is not ends[1].weight else []
        units: list[Any] = _matching(model, job.fsdp_modules) or [*_layers(model), *untied]
        if not untied and all(end in units for end in ends):
            ends[1].weight = nn.Parameter(torch.empty_like(ends[0].weight))
            self.assumptions.append("a copy of the tied embedding for lm_head, as `fsdp_modules` shards each")
        policy = MixedPrecisionPolicy(getattr(torch, job.dtype), getattr(torch, job.reduce_dtype))
        for unit in reversed(units):  # children before their parents
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=job.reshard_after_forward)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        for index, unit in enumerate(units):
            unit.set_modules_to_forward_prefetch(units[index + 1 :][: job.forward_prefetch])
            unit.set_modules_to_backward_prefetch(units[:index][::-1][: job.backward_prefetch])

    def _recomputed(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if self.recomputes:
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        """A stub for `scaled_dot_product_attention`, which allocates as a card's kernel does."""
        if query.shape[1] % key.shape[1]:
            raise Error(f"{query.shape[1]} attention heads cannot share {key.shape[1]} key-value heads.")
        on_ascend = self.job.on_ascend
        masks = [] if attn_mask is None else [attn_mask.clone() if on_ascend else attn_mask.to(query.dtype)]
        return FlashAttention.apply(self.tracker, 16 if on_ascend else 1, False, query, key, value, *masks)

    def _loss(self, tokens: Tensor) -> Tensor:
        inputs: dict[str, Any] = {} if self.job.kv_cache and not self.recomputes else {"use_cache": False}
        if self.job.padded and len(tokens) > 1:
            inputs["attention_mask"] = functional.pad(torch.ones_like(tokens[:, 1:]), (0, 1))
        if self.job.own_loss:
            return self.model(input_ids=tokens, labels=tokens, **inputs).loss
        outputs = self.model(input_ids=tokens, **inputs)
        return functional.cross_entropy(outputs.logits.contiguous().float().flatten(0, 1), tokens.flatten())

    def _micro_batch(self, size: int, length: int) -> None:
        gc.collect()
        stub = mock.patch.object(functional, "scaled_dot_product_attention", self._attention)
        # In torch 2.7, FSDP with replicas needs an event, and a CPU's stream records none.
        events = mock.patch.object(torch.cpu.Stream, "record_event", lambda _: torch.cpu.Event())
        # With frozen weights, later releases wait for such events on the accelerator's stream.
        stream = mock.patch.object(torch.accelerator, "current_stream", torch.cpu.current_stream)
        with collection_paused(), stub, events, stream, self.tracker.running():
            self.tracker.mark("forward")
            loss = self._loss(torch.full((size, length), 5))
            self.tracker.mark("backward")
            loss.backward()
        self.tracker.mark(None)

    def dry_run(self, setting: Setting) -> DryRun:
        """Runs one micro-batch. If the step accumulates, the gradients of the one before are there."""
        tracker, self.recomputes = self.tracker, setting.recompute
        if not setting.accumulates:
            self.optimizer.zero_grad()
        self._micro_batch(setting.micro_batch, self.job.seq_length)
        pass_peak, at = tracker.peak()
        local = [each.grad.to_local() for each in self.trainable if each.grad is not None]
        storages = {tracker.number(each.untyped_storage()): each.untyped_storage().nbytes() for each in local}
        gradients, activations = sum(storages.values()), 0
        held = tracker.allocated - gradients
        if pass_peak > self.update_peak:
            gradients -= sum(change for number, change, _ in tracker.events[at:] if number in storages)
            saved = {number for number, change, label in tracker.events if label == "forward" and change > 0}
            activations = sum(change for number, change, _ in tracker.events[:at] if number in saved)
        parts = [self.weights_bytes, gradients, self.optimizer_bytes, activations]
        peak, first = (max(pass_peak - absent, self.update_peak) for absent in (0, self.optimizer_bytes))
        memory = StageMemory._make([*parts, peak - sum(parts), peak, held, first])
        passes = replace(tracker.passes["forward"]), replace(tracker.passes["backward"]), self.update
        has_experts = any("expert" in name for name, _ in self.model.named_parameters())
        assumptions = self.assumptions + ["transformers' grouped matmuls for the experts"] * has_experts
        if private.attention_implementation(self.model.config) == "eager":
            assumptions.append("eager attention, as transformers has no other for this model")
        return DryRun(memory, *passes, self.params, len(_layers(self.model)), has_experts, assumptions)
