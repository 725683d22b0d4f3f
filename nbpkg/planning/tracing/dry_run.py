"""The process that runs Megatron's blocks on the meta device, for `traces.trace_all`."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split

import torch
from torch import distributed, nn

from nbpkg.errors import describe
from nbpkg.planning.tracing import model
from nbpkg.planning.tracing.kernels import a_cards_kernels
from nbpkg.planning.tracing.ledger import Ledger
from nbpkg.planning.tracing.traces import Shard, ShardTrace, TracedBlock
from nbpkg.planning.tracing.worker import ANSWER, DONE, FAILURE
from nbpkg.planning.workload import Workload
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.session import Session
from nbpkg.step.step import Mark, Step

META = torch.device("meta")


def _traced_block(ledger: Ledger, kind: str, modules: list[nn.Module], copies: int) -> TracedBlock:
    """Returns what a block did. `copies` is on how many cards latent attention's first projections are whole."""
    # The passes are copied, since the ledger goes on counting as tensors are freed.
    block = TracedBlock(replace(ledger.passes[kind, "forward"]), replace(ledger.passes[kind, "backward"]))
    for module in modules:
        for name, parameter in module.named_parameters():
            count = parameter.numel() * (copies if name.endswith("down_proj.weight") else 1)
            trained = count if parameter.requires_grad else 0
            if name.startswith("expert."):
                block.expert_params += count
                block.expert_trained += trained
            else:
                block.params += count
                block.trained += trained
            if trained and parameter.ndim == 2:
                block.matrices.append(count)
    return block


def _trace(workload: Workload, gpt: Any, shard: Shard) -> ShardTrace:
    layers = dict(zip(workload.distinct_kinds, gpt.decoder.layers, strict=True))
    first = gpt.decoder.layers[0]
    starts = {  # the module with whose call each block starts
        "attention": first.input_layernorm,
        **{kind: layer.pre_mlp_layernorm for kind, layer in layers.items()},
        "head": gpt.decoder.final_layernorm,
    }
    if len(layers) > 1:
        starts["the same attention"] = gpt.decoder.layers[1].input_layernorm
    owners = {
        "embedding": [gpt.embedding],
        "attention": [first.input_layernorm, first.self_attention],
        **{kind: [layer.pre_mlp_layernorm, layer.mlp] for kind, layer in layers.items()},
        "head": [gpt.decoder.final_layernorm, gpt.output_layer],
    }

    def chain(batch: Batch, mark: Mark) -> Any:
        def around(kind: str, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            mark(kind)
            return run(*args, **kwargs)

        mark("embedding")
        with intercepted(starts, around):
            return batch.give_to(gpt)

    with META:
        inputs = model.batch(replace(workload, seq_length=shard.length), shard.micro_batch)
    ledger, step = Ledger(), Step(Session(gpt, CPU), Batch(kwargs=inputs), None)
    copies = 1 if workload.kernels == "torch" else shard.tp
    with megatron.own_scratch_space(gpt):
        step.run(chain, ledger)  # this one fills the scratch buffers and the tables
        persistent = ledger.held + sum(each.nbytes for each in inputs.values() if each is not None)
        step.run(chain, ledger)
        blocks = {kind: _traced_block(ledger, kind, modules, copies) for kind, modules in owners.items()}
    return ShardTrace(blocks, persistent)


def _build(workload: Workload, shard: Shard) -> Any:
    with META:
        gpt = model.build(
            workload,
            workload.distinct_kinds,
            tensor_model_parallel_size=shard.tp,
            expert_tensor_parallel_size=shard.etp,
            sequence_parallel=shard.sp,
            recompute_granularity="selective" if shard.selective else None,
            perform_initialization=False,
        )
    for parameter in gpt.parameters():
        if parameter.requires_grad:  # Megatron adds each gradient to its buffer, and drops it
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    return gpt


def _traces(workload: Workload, shards: list[Shard]) -> Iterator[ShardTrace]:
    """Yields the trace of each shard in turn. Neighbours that are sharded alike share a model."""
    for (tp, etp, *_), alike in groupby(shards, lambda each: (each.tp, each.etp, each.sp, each.selective)):
        distributed.init_process_group(
            "cpu:fake,meta:fake", store=private.fake_store(), rank=0, world_size=max(tp, etp)
        )
        parallel_state.initialize_model_parallel(
            tp, expert_tensor_parallel_size=etp, create_gloo_process_groups=False
        )
        gpt = None
        for shard in alike:
            gpt = gpt or _build(workload, shard)
            yield _trace(workload, gpt, shard)
        parallel_state.destroy_model_parallel()
        distributed.destroy_process_group()


def _answer(question: dict[str, Any]) -> None:
    workload = replace(Workload(**question["workload"]), tied=False)
    shards, on_cpu = [Shard(*each) for each in question["shards"]], question["on_cpu"]
    with a_cards_kernels(workload, on_cpu), megatron.cuda_shims(META):
        if workload.gated and not on_cpu:  # so that Megatron calls the gate that was just put in
            workload.fused_activation = True
        for trace in _traces(workload, shards):
            print(f"\n{ANSWER}{json.dumps(asdict(trace))}", flush=True)


def main() -> None:
    """Answers each line of standard input with a line for each of its shards, all JSON. It ends at the first error."""
    for line in sys.stdin:
        try:
            _answer(json.loads(line))
            print(f"\n{DONE}", flush=True)
        except Exception as error:
            print(f"\n{FAILURE}{' '.join(describe(error).split())}", flush=True)
            return
