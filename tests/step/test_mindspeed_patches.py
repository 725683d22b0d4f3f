"""What MindSpeed changes in Megatron, done to megatron-core by hand. tests/mindspeed runs the real one.

`make test-slow` runs this file on megatron-core 0.12.1 too, which MindSpeed builds on.
"""

import sys
from argparse import Namespace
from dataclasses import make_dataclass
from functools import partial
from types import ModuleType

import pytest
import torch  # isort: split

from megatron.core.tensor_parallel import layers
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import distributed

import nbpkg
from tests.mindspeed.operators import npu_matmul_add_fp32
from tests.step.test_megatron import BLOCKS, OVERLAPPED, SHARDED, SMALL, gpt
from tests.step.training import assert_peak_on_all_ranks, assert_unharmed, two_rank_test


def unharmed(build):
    profile = assert_unharmed(build)
    assert profile.table.block.tolist() == BLOCKS and profile.totals.proof[0] == "bit for bit"
    return profile


def fused():
    extension = ModuleType("fused_weight_gradient_mlp_cuda")
    extension.wgrad_gemm_accum_fp32 = lambda x, gradient, total: npu_matmul_add_fp32(gradient, x, total)
    layers.fused_weight_gradient_mlp_cuda = sys.modules[extension.__name__] = extension
    training = gpt()
    for module in training.model[0].modules():
        if hasattr(module, "gradient_accumulation_fusion"):
            module.gradient_accumulation_fusion = True
    return training


def fusion_changes_neither_flops_nor_activations():
    plain, columns = gpt(), ["flops", "activation_bytes"]
    expected = nbpkg.profile(plain.model, plain.inputs, repeats=1).table[columns]
    assert unharmed(fused).table[columns].equals(expected)
    assert_peak_on_all_ranks(fused)


def with_lists_of_handles():
    training = gpt(**OVERLAPPED)

    def start(group, original, *args, **kwargs):
        original(*args, **kwargs)
        if group.grad_reduce_handle is not None:
            group.grad_reduce_handle = [group.grad_reduce_handle]

    def finish(group, original, *args, **kwargs):
        if group.grad_reduce_handle is None:  # in the first step of later versions
            group.start_grad_sync()
        (group.grad_reduce_handle,) = group.grad_reduce_handle
        original(*args, **kwargs)

    for group in training.model[0].bucket_groups:
        group.start_grad_sync = partial(start, group, group.start_grad_sync)
        group.finish_grad_sync = partial(finish, group, group.finish_grad_sync)
        group.is_first_batch = False
        group.golden_per_param_grad_ready_counts = dict.fromkeys(group.params, 1)
    return training


def with_storages_that_share_memory():
    """`--reuse-fp32-param` keeps each float32 weight as int32 and as bfloat16 too, each with its own storage."""
    training = gpt(sizes=SMALL | {"hidden_size": 64, "vocab_size": 512})
    masters = [each.main_param.detach() for each in training.model[0].parameters()]
    dtypes = (torch.int32, torch.bfloat16)
    training.optimizer.views = [torch.from_dlpack(each.view(dtype)) for each in masters for dtype in dtypes]
    return training


def with_overwritten_shards():
    """With `--reuse-fp32-param`, an update works in the other ranks' shards, until they are gathered again."""
    training = gpt(**SHARDED, **OVERLAPPED, overlap_param_gather=True)
    update = training.optimizer.step

    def step():
        result = update()
        for bucket in training.model[0].buffers[0].buckets:
            bucket.param_data.data.chunk(2)[1 - distributed.get_rank()].fill_(torch.nan)
        return result

    training.optimizer.step = step
    return training


def a_call_just_before_the_update_does_not_cancel_the_next_gather():
    def losses(call):
        torch.manual_seed(0)
        training = with_overwritten_shards()
        model, finish = training.model[0], training.model[0].finish_grad_sync
        model.finish_grad_sync = lambda: (finish(), call(model, training.inputs))
        return [training.step(lambda _: None) for _ in range(3)]

    assert losses(nbpkg.extract) == losses(lambda *_: None)


CHECKS = {
    "gradient-accumulation fusion": fusion_changes_neither_flops_nor_activations,
    "lists of handles": partial(unharmed, with_lists_of_handles),
    "shared memory": partial(assert_peak_on_all_ranks, with_storages_that_share_memory),
    "overwritten shards": partial(unharmed, with_overwritten_shards),
    "a call before the update": a_call_just_before_the_update_does_not_cancel_the_next_gather,
}

test_on_both_ranks = two_rank_test("MindSpeed's patches", CHECKS)


def module_of(monkeypatch, name, **names):
    module = ModuleType(name)
    vars(module).update(names)
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.fixture
def packing(monkeypatch):
    """The module of MindSpeed-LLM's GPT, with the global that its `get_batch` sets."""
    args = Namespace(reset_attention_mask=True, context_parallel_size=1)
    module = module_of(monkeypatch, "mindspeed_llm.core.models.gpt.gpt_model", get_args=lambda: args)
    module._ACTUAL_SEQ_LEN, module.get_actual_seq_len = None, lambda: module._ACTUAL_SEQ_LEN
    return module


@pytest.mark.parametrize("ends", [None, torch.tensor([5, 1000])], ids=["none", "another batch's"])
def test_packing_without_this_batchs_lengths_is_refused(packing, ends):
    packing._ACTUAL_SEQ_LEN = ends
    with pytest.raises(nbpkg.Error, match=r"pretrain_gpt\.get_batch"):
        nbpkg.profile(*nbpkg.example("megatron-gpt", **SMALL))


def test_a_grid_of_packed_batches_leaves_the_trainings_own_lengths(packing):
    model, _ = nbpkg.example("megatron-gpt", **SMALL)
    packing._ACTUAL_SEQ_LEN = own = torch.tensor([5, 1000])

    def get_batch(micro_batch):
        packing._ACTUAL_SEQ_LEN = torch.tensor([3, 8 * micro_batch])
        return nbpkg.example("megatron-gpt", micro_batch=micro_batch, **SMALL)[1]

    profile = nbpkg.profile(model, get_batch, grid={"micro_batch": [1, 2]}, repeats=1)
    assert profile.totals.status.tolist() == ["ok", "ok"] and packing._ACTUAL_SEQ_LEN is own


def test_extra_steps_stay_out_of_the_logged_mtp_loss(monkeypatch):
    model, inputs = nbpkg.example("megatron-gpt", **SMALL)
    monkeypatch.setattr(MTPLossLoggingHelper, "tracker", {"values": torch.ones(1)})
    log = MTPLossLoggingHelper.save_loss_to_tracker
    model.register_forward_hook(lambda _, __, losses: log(losses.mean(), 0, 1))
    nbpkg.profile(model, inputs, repeats=1)
    assert MTPLossLoggingHelper.tracker["values"].tolist() == [1]


def test_fusion_that_is_read_from_the_flags_or_the_config_is_off_without_main_grad(monkeypatch):
    chunks, inputs, _ = nbpkg.example("megatron-gpt", wrapped=True, **SMALL)
    args, config, seen = Namespace(gradient_accumulation_fusion=True), chunks[0].config, set()
    config.__class__ = make_dataclass("TransformerConfig", [], bases=(type(config),))
    config.gemm_gradient_accumulation_fusion = True
    flags = module_of(monkeypatch, "megatron.training.global_vars", get_args=lambda: args)

    def note(module, _):
        fusions = (
            flags.get_args().gradient_accumulation_fusion,
            module.config.gemm_gradient_accumulation_fusion,
        )
        seen.add((hasattr(next(module.parameters()), "main_grad"), *fusions))

    chunks[0].module.decoder.register_forward_pre_hook(note)
    nbpkg.precision(chunks, inputs)
    assert seen == {(False, False, False)}
    assert args.gradient_accumulation_fusion and config.gemm_gradient_accumulation_fusion
