"""Really trains a script's GPT on two CPU processes, with Megatron's own schedules and data parallelism.

The update is torch's fused AdamW on Megatron's gradient buffers, since Megatron's optimizer insists on CUDA.
"""

import gc
import itertools
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import distributed

from nbpkg.planning.inputs.recipe import read_recipe
from nbpkg.planning.tracing import model
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron.shims import cuda_shims
from nbpkg.runtime.meters import memory_meter, peak_of
from nbpkg.runtime.processes import LOOPBACK

multiprocessing.set_forkserver_preload([__name__])  # importing Megatron takes longer than training

RECOMPUTE = {
    "none": {},
    "selective": {"recompute_granularity": "selective"},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


def trainer(script, row):
    """Returns a function that takes one step with the strategy in a row of a plan's table."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(row["tp"], row["pp"], create_gloo_process_groups=False)
    workload, layers = read_recipe(script).workload, list(map(int, row["layers"].split(",")))
    stage = parallel_state.get_pipeline_model_parallel_rank()
    options = {
        "tensor_model_parallel_size": row["tp"],
        "pipeline_model_parallel_size": row["pp"],
        "sequence_parallel": row["sp"],
        "num_layers": workload.layers,
        "use_cpu_initialization": True,
        "deallocate_pipeline_outputs": True,
    }
    if len(set(layers)) > 1:
        options |= {
            "num_layers_in_first_pipeline_stage": layers[0],
            "num_layers_in_last_pipeline_stage": layers[-1],
        }
    gpt = model.build(
        workload,
        workload.kinds[: layers[stage]],
        embedding=stage == 0,
        head=stage == row["pp"] - 1,
        **options,
        **RECOMPUTE[row["recompute"]],
    )
    wrapped = DistributedDataParallel(gpt.config, DistributedDataParallelConfig(), gpt)
    gpt.config.finalize_model_grads_func = finalize_model_grads
    optimizer = torch.optim.AdamW(gpt.parameters(), 1e-3, fused=True)
    batch = model.batch(workload, row["micro_batch"])

    def step():
        wrapped.zero_grad_buffer()
        losses = get_forward_backward_func()(
            forward_step_func=lambda data, gpt: (
                gpt(**next(data)),
                lambda each: (each.mean(), each.mean().item()),
            ),
            data_iterator=itertools.repeat(batch),
            model=wrapped,
            num_microbatches=row["micro_batches"],
            seq_length=workload.seq_length,
            micro_batch_size=row["micro_batch"],
        )
        for parameter in gpt.parameters():
            parameter.grad = parameter.main_grad
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return step


def _peak(script, row):
    """Returns the peak of everything that building the model and two steps allocate."""
    parallel_state.destroy_model_parallel()
    gc.collect()
    with (meter := memory_meter(CPU)).running():
        meter.mark("everything")
        step = trainer(script, row)
        first, second = step(), step()
        meter.mark(None)
    assert second <= first, "training lowers the loss"
    return max(ranks.all_gather(peak_of(meter.spans)))


def _rank(index, folder, work, script, rows):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=index, world_size=2)
    ranks._side.append(distributed.new_group())
    zeros = torch.zeros
    torch.zeros = lambda *size, device=None, **more: zeros(
        *size, device=None if device == "cuda" else device, **more
    )
    torch.cuda.synchronize, torch.Tensor.cuda = lambda *_: None, lambda self: self
    with cuda_shims(CPU):
        Path(folder, str(index)).write_bytes(pickle.dumps([work(script, row) for row in rows]))
    distributed.barrier()
    distributed.destroy_process_group()


def on_two_ranks(work, script, table):
    """Returns what `work(script, row)` gives on the first rank, for each row of a plan's table."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (folder, work, script, table.to_dict("records"))
        torch.multiprocessing.start_processes(_rank, arguments, nprocs=2, start_method="forkserver")
        return pickle.loads(Path(folder, "0").read_bytes())


def real_peaks(script, table):
    return on_two_ranks(_peak, script, table)
