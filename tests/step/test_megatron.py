"""What Megatron's `get_model` returns, with Megatron's own optimizer, on two ranks in the middle of training.

`make test-slow` runs this file once more for each older version of megatron-core that it installs.
"""

from functools import partial

import pytest
import torch  # isort: split

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import distributed

import nbpkg
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron.gpt import parallel_state
from nbpkg.runtime.megatron.shims import cuda_shims, optimizer_shims
from tests.step.training import Training, assert_peak_on_all_ranks, assert_unharmed, two_rank_test

SMALL = {"num_layers": 1, "hidden_size": 32, "seq_length": 8, "max_seq_length": 8, "vocab_size": 64}
BLOCKS = ["embedding", "transformer_block", "final_norm", "post_process"]


def regroup(tp=1, pp=1, vpp=None):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, vpp)


def gpt(bf16=True, tp=1, sizes=SMALL, **buffers):
    from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer

    # In 0.12.1 this raises without Transformer Engine, though there is no float8 weight to quantise.
    distrib_optimizer.quantize_param_shard = lambda *_: None
    regroup(tp)
    model, inputs = nbpkg.example("megatron-gpt", bf16=bf16, tensor_model_parallel_size=tp, **sizes)
    inputs["labels"] = inputs["labels"].roll(parallel_state.get_data_parallel_rank(), 1)
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, bucket_size=4000, **buffers)
    shared = {"use_distributed_optimizer": buffers.use_distributed_optimizer}
    with cuda_shims(CPU), optimizer_shims(CPU):
        model = DistributedDataParallel(
            model.config, buffers, Float16Module(model.config, model) if bf16 else model
        )
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, bf16=bf16, **shared), [model])

    def step(pause):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(**inputs).mean()
        pause("after forward")
        with cuda_shims(CPU):
            loss.backward()
        pause("after backward")
        with cuda_shims(CPU), optimizer_shims(CPU):
            model.finish_grad_sync()
            assert optimizer.step()[0]
        return loss.item()

    return Training([model], optimizer, inputs, step, is_split=tp > 1)


def unharmed(**options):
    profile = assert_unharmed(partial(gpt, **options))
    assert profile.table.block.tolist() == BLOCKS and profile.totals.proof[0] == "bit for bit"
    assert profile.totals.update_ms[0] > 0 and "GPTModel" in repr(profile)


def the_training_peak_is_the_allocators():
    for tokens, bf16 in [(8, True), (128, True), (256, False)]:  # the first peaks in the update
        sizes = SMALL | {"hidden_size": 64, "vocab_size": 512, "seq_length": tokens}
        assert_peak_on_all_ranks(partial(gpt, bf16, sizes=sizes))


def virtual_pipeline_chunks_are_profiled_together():
    regroup(pp=2, vpp=2)
    layout = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    config = TransformerConfig(
        num_layers=8, hidden_size=32, num_attention_heads=4, use_cpu_initialization=True, bf16=True,
        pipeline_dtype=torch.bfloat16, **layout,
    )  # fmt: skip
    chunks, rank = [], distributed.get_rank()
    with cuda_shims(CPU), optimizer_shims(CPU):
        for index in range(2):
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
            ends = {"pre_process": (rank, index) == (0, 0), "post_process": (rank, index) == (1, 1)}
            if hasattr(GPTModel, "_preprocess"):
                ends["vp_stage"] = index
            stage = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), 64, 8, **ends))
            chunks.append(DistributedDataParallel(config, DistributedDataParallelConfig(), stage))
    tokens = torch.randint(64, (2, 8))
    inputs = {"input_ids": tokens, "position_ids": tokens % 8, "attention_mask": None, "labels": tokens}
    profile = nbpkg.profile(chunks, inputs, repeats=1)
    layers = profile.table[profile.table.block.str.contains("layers")]
    assert layers["count"].sum() == 4 and layers.flops.sum() == 4 * 3 * (24 * 16 * 32**2 + 4 * 16 * 8 * 32)
    assert profile.table.params.sum() == sum(p.numel() for chunk in chunks for p in chunk.parameters())
    assert "Only this rank's pipeline chunks" in repr(profile)
    assert all(chunk.module.module.decoder.input_tensor is None for chunk in chunks)


def a_first_and_a_last_stage_take_the_same_steps():
    """The first is cut by adapters, and the last one's blocks are discovered."""
    regroup(pp=2)
    config = TransformerConfig(
        num_layers=4, hidden_size=32, num_attention_heads=4, use_cpu_initialization=True,
        pipeline_dtype=torch.float32, pipeline_model_parallel_size=2,
    )  # fmt: skip
    ends = {"pre_process": distributed.get_rank() == 0, "post_process": distributed.get_rank() == 1}
    with cuda_shims(CPU), optimizer_shims(CPU):
        stage = GPTModel(config, get_gpt_layer_local_spec(), 64, 8, **ends)
        stage = DistributedDataParallel(config, DistributedDataParallelConfig(), stage)
    tokens = torch.randint(64, (2, 8))
    inputs = {"input_ids": tokens, "position_ids": tokens % 8, "attention_mask": None, "labels": tokens}
    profile = nbpkg.profile([stage], inputs, repeats=1)
    assert profile.table.params.sum() == sum(each.numel() for each in stage.parameters())
    assert profile.totals.proof[0] == "bit for bit" and "pipeline" in repr(profile)


OVERLAPPED = {"overlap_grad_reduce": True}
SHARDED = {"use_distributed_optimizer": True}
CHECKS = {
    "overlapped reduction": partial(unharmed, **OVERLAPPED),
    "distributed optimizer, in float32": partial(unharmed, bf16=False, **SHARDED),
    "overlapped gathering": partial(unharmed, **SHARDED, **OVERLAPPED, overlap_param_gather=True),
    "tensor parallel": partial(unharmed, tp=2),
    "training peak": the_training_peak_is_the_allocators,
    "stages": a_first_and_a_last_stage_take_the_same_steps,
    "chunks": virtual_pipeline_chunks_are_profiled_together,
}

# CI still runs this on megatron-core 0.12.1.
test_on_both_ranks = pytest.mark.outside_ci(two_rank_test("Megatron's wrappers", CHECKS))


@pytest.mark.parametrize("adapters", [None, nbpkg.mcore_block_adapters])
def test_float16module_without_labels(adapters):
    chunks, inputs, _ = nbpkg.example("megatron-gpt", wrapped=True, bf16=True, **SMALL)
    del inputs["labels"]
    profile = nbpkg.profile(chunks, tuple(inputs.values()), adapters=adapters, repeats=1)
    assert profile.table.block.tolist() == BLOCKS and profile.totals.proof[0] == "bit for bit"


def test_the_optimizers_state_is_counted_by_hand():
    chunks, inputs, optimizer = nbpkg.example("megatron-gpt", wrapped=True, bf16=True, **SMALL)
    parameters = list(chunks[0].parameters())
    count = sum(each.numel() for each in parameters)
    held = (
        nbpkg.profile(chunks, inputs, optimizer=optimizer, repeats=1)
        .peak_tensors()
        .groupby("kind")["bytes"]
        .sum()
    )
    assert (held["weight"], held["gradient"]) == (2 * count, 4 * count)
    assert held["optimizer state"] == pytest.approx(12 * count, abs=4 * len(parameters) + 16)


def test_a_cast_takes_the_model_along_and_not_megatrons_optimizer():
    chunks, inputs, optimizer = nbpkg.example("megatron-gpt", wrapped=True, **SMALL)
    with pytest.raises(nbpkg.Error, match="cannot follow"):
        nbpkg.profile(chunks, inputs, optimizer=optimizer, dtype="bfloat16")
    assert nbpkg.profile(chunks, inputs, dtype="bfloat16", repeats=1).meta["dtype"] == "bfloat16"
