"""Training scripts that know nothing of watching. Run as `python -m tests.monitoring.distributed_jobs JOB [FAULT]`.

`… torchrun ARGUMENT…` is torchrun, with its store on loopback.
"""

import socket
import sys
from functools import partial

import torch
from torch import distributed, nn
from torch.nn import functional

from tests.monitoring.jobs import Language


def torchrun():
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = partial(distributed.TCPStore, master_listen_fd=listener.detach(), use_libuv=False)
    static_tcp_rendezvous.TCPStore = store
    run.main(["--master-addr", "127.0.0.1", "--master-port", str(port), *sys.argv[2:]])


def data_parallel(wrapper, fault=None):
    """Takes the steps of `jobs.train`, with each batch divided among the ranks."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = inner = Language()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        for module in [*model.layers, model]:
            fully_shard(module)
    if fault == "bad card" and rank == 1:
        inner.layers[0].mlp[1].forward = lambda x, own=inner.layers[0].mlp[1].forward: 1.2 * own(x)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
    for step in range(16):
        x, y = (each.chunk(ranks)[rank] for each in Language.batch(step))
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
        loss.backward()
        if fault == "local norm":  # each rank clips by the norm of its own shards
            shards = [each.grad.to_local() for each in model.parameters()]
            torch._foreach_mul_(shards, (1 / nn.utils.get_total_norm(shards)).clamp(max=1))
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if fault == "bad card" and rank == 1 and step == 13:
            inner.head.weight.grad.neg_()
        optimizer.step()
        scheduler.step()
        print(f"rank {rank} step {step} loss {loss.item().hex()}\n", end="", flush=True)


def megatron(*_):
    """Megatron's own pipeline schedule and optimizer, with tp 2 and pp 2."""
    from nbpkg.runtime.megatron.gpt import parallel_state  # isort: split
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.enums import ModelType
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.module import Float16Module

    import nbpkg
    from nbpkg.runtime.devices import CPU
    from nbpkg.runtime.megatron.shims import cuda_shims, optimizer_shims

    torch.manual_seed(0)
    parallel_state.initialize_model_parallel(2, 2)
    stages = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    sizes = {
        "num_layers": 2,
        "hidden_size": 32,
        "seq_length": 8,
        "max_seq_length": 8,
        "vocab_size": 64,
        "tied": False,
    }
    parallel = {
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "pipeline_dtype": torch.bfloat16,
    }
    model, inputs = nbpkg.example("megatron-gpt", bf16=True, **stages, **sizes, **parallel)
    model.model_type, config = ModelType.encoder_or_decoder, model.config
    config.finalize_model_grads_func, config.deallocate_pipeline_outputs = finalize_model_grads, True
    config.batch_p2p_sync = False  # which waits for CUDA
    inputs["input_ids"] = inputs["labels"] = torch.arange(16).view(2, 8)

    def forward_step(_, chunk):
        return chunk(**inputs), lambda losses: (losses.mean(), losses.mean().item())

    with cuda_shims(CPU), optimizer_shims(CPU):
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        model = DistributedDataParallel(config, buffers, Float16Module(config, model))
        settings = OptimizerConfig(lr=1e-2, bf16=True, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(settings, [model])
        for step in range(5):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            losses = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=None,
                model=[model],
                num_microbatches=3,
                seq_length=8,
                micro_batch_size=2,
            )
            optimizer.step()
            if losses:
                print(
                    f"rank {distributed.get_rank()} step {step} loss {(sum(losses) / 3).hex()}\n",
                    end="",
                    flush=True,
                )


if __name__ == "__main__" and sys.argv[1] == "torchrun":
    torchrun()
elif __name__ == "__main__":
    distributed.init_process_group("gloo")
    (megatron if sys.argv[1] == "megatron" else data_parallel)(*sys.argv[1:])
    distributed.barrier()
    distributed.destroy_process_group()
