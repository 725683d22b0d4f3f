"""One rank of a MindSpeed-LLM job, built and stepped by its own code.

MindSpeed patches Megatron as it is imported, by the flags on the command line. So each job needs new processes.
"""

import itertools
import os
import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
from torch import distributed

import nbpkg
from tests.mindspeed import shims
from tests.step.training import Training

DOCUMENT_ENDS = [[20, 45], [9, 50]]  # where the packed rows are divided
_EARLIER_MASKS = []  # freeing one would lower the next job's count of allocated bytes


def start(flags, store):
    """Imports and initialises MindSpeed-LLM, and returns the device."""
    device = nbpkg.choose_device()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device.type == "npu":
        torch.npu.set_device(rank)
        backend, flags = "hccl", [*flags, "--npu-deterministic"]
    else:
        shims.before_import()
        backend, flags = "gloo", [*flags, "--distributed-backend", "gloo"]
    sys.argv = ["pretrain_gpt.py", *flags]
    import pretrain_gpt  # noqa: F401

    if device.type != "npu":
        shims.after_import()
    from megatron.training import initialize

    distributed.init_process_group(backend, f"file://{store}", timedelta(seconds=90), ranks, rank)
    with mock.patch("megatron.core.datasets.utils.compile_helpers"):  # the batches here need no index
        initialize.initialize_megatron(allow_no_cuda=True)
    return device


def _sample(args):
    """Returns what MindSpeed-LLM's data loader gives for one micro-batch."""
    rows, length = args.micro_batch_size, args.seq_length
    generator = torch.Generator().manual_seed(distributed.get_rank())
    text = torch.randint(args.vocab_size, (rows, length + 1), generator=generator)
    sample = {
        "tokens": text[:, :-1].clone(),
        "labels": text[:, 1:].clone(),
        "loss_mask": torch.ones(rows, length),
        "position_ids": torch.arange(length).repeat(rows, 1),
    }
    if args.create_attention_mask_in_dataloader:
        sample["attention_mask"] = torch.ones(rows, 1, length, length, dtype=torch.bool).triu(1)
    if args.reset_attention_mask:
        sizes = [b - a for ends in DOCUMENT_ENDS[:rows] for a, b in itertools.pairwise([0, *ends, length])]
        sample["position_ids"] = torch.cat([torch.arange(size) for size in sizes]).view(rows, length)
        sample["actual_seq_len"] = torch.tensor(sizes).cumsum(0)
    return sample


def next_inputs():
    """Returns the model's arguments as `pretrain_gpt.forward_step` makes them."""
    import pretrain_gpt

    args = pretrain_gpt.get_args()
    tokens, labels, loss_mask, mask, positions = pretrain_gpt.get_batch(iter([_sample(args)]))
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "labels": labels}
    return inputs if args.use_legacy_models else inputs | {"loss_mask": loss_mask}


def build():
    """Returns the job as `pretrain` sets it up. Its step is Megatron's `train_step`."""
    import pretrain_gpt
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.utils import get_model_config
    from megatron.training import initialize, training

    args = pretrain_gpt.get_args()
    initialize._set_random_seed(args.seed)
    for name, module in list(sys.modules.items()):  # so that each job allocates its own, where a test sees it
        if name.startswith("mindspeed") and "_GLOBAL_ATTN_MASK" in vars(module):
            _EARLIER_MASKS.append(module._GLOBAL_ATTN_MASK)
            module._GLOBAL_ATTN_MASK = None
    model, optimizer, scheduler = training.setup_model_and_optimizer(
        pretrain_gpt.model_provider, pretrain_gpt.ModelType.encoder_or_decoder
    )
    config = get_model_config(model[0])
    config.grad_scale_func, config.timers = optimizer.scale_loss, pretrain_gpt.get_timers()
    if args.overlap_grad_reduce:
        config.no_sync_func = model[0].no_sync
    data = RerunDataIterator(_sample(args) for _ in itertools.count())
    iterations = itertools.count()

    def forward_step(pause, *arguments):
        result = pretrain_gpt.forward_step(*arguments)
        pause("after forward")
        return result

    def finalize(pause, *arguments):
        pause("after backward")
        finalize_model_grads(*arguments)

    def step(pause):
        args.curr_iteration = next(iterations)
        config.finalize_model_grads_func = partial(finalize, pause)
        losses, skipped, *_ = training.train_step(
            partial(forward_step, pause), data, model, optimizer, scheduler, config
        )
        assert not skipped
        return float(losses["lm loss"])

    return Training(
        model,
        optimizer,
        next_inputs(),
        step,
        is_split=args.tensor_model_parallel_size > 1,
        has_reference=nbpkg.choose_device().type == "cpu" and not args.moe_grouped_gemm,
    )
