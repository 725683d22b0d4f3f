"""Real FSDP2 training on two processes, written as a user would, for the allocator's peak."""

import gc
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nbpkg.runtime.processes import LOOPBACK


def _train(config, row, length, lora):
    config = transformers.AutoConfig.for_model(**config, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16 if lora else torch.float32
    )
    if lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora, target_modules="all-linear")
        ).base_model.model
    if row["recompute"] == "full":
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable()
    mesh = init_device_mesh("cpu", (2 // row["shard"], row["shard"]), mesh_dim_names=("replica", "shard"))
    mesh = mesh["shard"] if row["shard"] == 2 else mesh
    units = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
    units += (
        [] if config.tie_word_embeddings else [model.get_input_embeddings(), model.get_output_embeddings()]
    )
    for unit in [*units, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    del units, unit
    gc.collect()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=True)
    with torch.profiler.record_function("training"):
        for _ in range(2):
            for _ in range(row["micro_batches"]):
                tokens = torch.randint(config.vocab_size, (row["micro_batch"], length))
                model(input_ids=tokens, labels=tokens).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()


def _peak(*arguments):
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        _train(*arguments)
    events = sorted(profile.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(each.start_ns() for each in events if each.name() == "training")
    total = peak = 0
    for event in events:
        total += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, total) if event.start_ns() >= start else 0
    return peak


def _staged(tensor):
    """Returns a copy outside torch's allocator, where NCCL and HCCL have their buffers. Gloo's would be counted."""
    return torch.from_numpy(np.empty(tensor.nbytes, "uint8")).view(tensor.dtype).copy_(tensor.flatten())


def _all_gather(output, shard, group, async_op=False):
    for rank, part in enumerate(output.chunk(2)):
        distributed.broadcast(staged := _staged(shard), rank)
        part.copy_(staged)


def _all_reduce(tensor, all_reduce=distributed.all_reduce, **options):
    all_reduce(staged := _staged(tensor), **options)
    tensor.copy_(staged.view_as(tensor))


def _reduce_scatter(output, input, group, op, async_op=False):
    distributed.all_reduce(staged := _staged(input))
    output.copy_(staged.chunk(2)[distributed.get_rank()].div_(2 if op == distributed.ReduceOp.AVG else 1))


def _rank(index, folder, cases):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=index, world_size=2)
    distributed.all_gather_single = distributed.all_gather_into_tensor = _all_gather
    distributed.reduce_scatter_single = distributed.reduce_scatter_tensor = _reduce_scatter
    distributed.all_reduce = _all_reduce
    Path(folder, str(index)).write_text(json.dumps([_peak(*case) for case in cases]))
    distributed.barrier()
    distributed.destroy_process_group()


def real_peaks(cases):
    """Returns rank 0's peak for each (config, row, sequence length, LoRA rank)."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (folder, cases), nprocs=2, start_method="forkserver")
        return json.loads(Path(folder, "0").read_text())
