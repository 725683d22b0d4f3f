"""The process that makes dry runs. It needs process groups of its own, and must not touch a card."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from multiprocessing.connection import Connection
from typing import Any

from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split

import torch
from torch import distributed, nn

from nbpkg.errors import describe
from nbpkg.planning.tracing import model
from nbpkg.planning.tracing.meta_kernels import MetaTensorTracker, meta_kernels
from nbpkg.planning.tracing.trace import BlockTrace, LocalShape, Trace
from nbpkg.planning.workload import Workload
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.session import Session
from nbpkg.step.step import Mark, Step

META = torch.device("meta")


def serve(parent: Connection) -> None:
    """Replies to each request of `client.dry_run` with a Trace. At the first error, it sends its text and exits."""
    requests = iter(parent.recv, None)
    try:
        # Consecutive requests that differ only in the batch's shape share a model.
        for (workload, on_cpu, sharding), group in groupby(requests, lambda each: (*each[:2], each[2][:4])):
            with megatron.cuda_shims(META), _sharded_gpt(workload, on_cpu, *sharding) as gpt:
                for *_, shape in group:
                    parent.send(_trace(workload, on_cpu, gpt, shape))
    except Exception as error:  # the client raises it
        parent.send(" ".join(describe(error).split()))


@contextmanager
def _sharded_gpt(
    workload: Workload, on_cpu: bool, tp: int, etp: int, sp: bool, selective: bool
) -> Iterator[Any]:
    """Yields rank 0's shard of a GPT with one layer of each kind, under fake process groups."""
    distributed.init_process_group(
        "cpu:fake,meta:fake", store=private.fake_store(), rank=0, world_size=max(tp, etp)
    )
    parallel_state.initialize_model_parallel(
        tp, expert_tensor_parallel_size=etp, create_gloo_process_groups=False
    )
    if workload.gated and not on_cpu:  # so that Megatron calls the stub, even for an unfused activation
        workload = replace(workload, fused_activation=True)
    with META:
        gpt = model.build(
            replace(workload, tied=False),
            workload.distinct_kinds,
            tensor_model_parallel_size=tp,
            expert_tensor_parallel_size=etp,
            sequence_parallel=sp,
            recompute_granularity="selective" if selective else None,
            perform_initialization=False,
        )
    for parameter in gpt.parameters():
        if parameter.requires_grad:  # Megatron adds each gradient to its buffer, and frees it
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    yield gpt
    parallel_state.destroy_model_parallel()
    distributed.destroy_process_group()


def _trace(workload: Workload, on_cpu: bool, gpt: Any, shape: LocalShape) -> Trace:
    layers = gpt.decoder.layers
    kinds = zip(workload.distinct_kinds, layers, strict=True)
    blocks = {  # each starts with a call of its first module
        "embedding": [gpt.embedding],
        "attention": [layers[0].input_layernorm, layers[0].self_attention],
        **{kind: [layer.pre_mlp_layernorm, layer.mlp] for kind, layer in kinds},
        "head": [gpt.decoder.final_layernorm, gpt.output_layer],
    }
    starts = {name: modules[0] for name, modules in blocks.items() if name != "embedding"}
    if len(layers) > 1:
        starts["second attention"] = layers[1].input_layernorm

    def forward(batch: Batch, mark: Mark) -> Any:
        def start_block(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            mark(name)
            return call(*args, **kwargs)

        mark("embedding")
        with intercepted(starts, start_block):
            return batch.call(gpt)

    with META:
        inputs = model.batch(replace(workload, seq_length=shape.length), shape.micro_batch)
    tracker, step = MetaTensorTracker(), Step(Session(gpt, CPU, move=False), Batch(kwargs=inputs))
    # MindSpeed and Transformer Engine do not shard latent attention's down projections.
    down_scale = 1 if workload.kernels == "torch" else shape.tp
    with megatron.isolated_globals(gpt), model.replace_kernels(gpt, meta_kernels(workload, tracker, on_cpu)):
        step.run(forward, tracker)  # the first step allocates the global buffers and the rotary tables
        persistent = tracker.allocated + sum(each.nbytes for each in inputs.values() if each is not None)
        step.run(forward, tracker)
        traced = {name: _block_trace(tracker, name, blocks[name], down_scale) for name in blocks}
    return Trace(traced, persistent)


def _block_trace(
    tracker: MetaTensorTracker, name: str, modules: list[nn.Module], down_scale: int
) -> BlockTrace:
    # The passes are copied, since the tracker goes on counting as tensors are freed.
    block = BlockTrace(replace(tracker.passes[name, "forward"]), replace(tracker.passes[name, "backward"]))
    for module in modules:
        for path, parameter in module.named_parameters():
            count = parameter.numel() * (down_scale if path.endswith("down_proj.weight") else 1)
            trainable = count if parameter.requires_grad else 0
            if path.startswith("expert."):
                block.expert_params += count
                block.expert_trainable += trainable
            else:
                block.params += count
                block.trainable += trainable
            if trainable and parameter.ndim == 2:
                block.matrices.append(count)
    return block
