"""Real megatron-core. `make test-slow` runs this file once more for each older version that it installs."""

import os
from dataclasses import replace

import pytest
import torch

import nbpkg
from nbpkg import MethodLocation
from nbpkg.runtime.megatron.shims import cuda_shims
from tests.miniature import assert_reproduces

SMALL = {"num_layers": 2, "hidden_size": 32, "seq_length": 8, "max_seq_length": 8, "vocab_size": 64}
MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_aux_loss_coeff": 0.01, "add_bias_linear": False}


def gpt(**options):
    return nbpkg.example("megatron-gpt", **SMALL | options)


def check(model, inputs, adapters=None):
    blocks = nbpkg.extract(model, inputs, adapters=adapters)
    with cuda_shims(torch.device("cpu")):
        assert_reproduces(model, inputs, blocks)
    return blocks


def changed(name, **fields):
    return [
        replace(each, **fields) if each.block_name == name else each for each in nbpkg.mcore_block_adapters
    ]


def test_the_version_under_test():
    gpt()
    from megatron.core import __version__

    assert __version__ == os.environ.get("EXPECTED_MEGATRON", __version__)


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("experts", [{}, MOE], ids=["dense", "moe"])
@pytest.mark.parametrize("positions", ["rope", "learned_absolute"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_blocks_are_the_model(tied, positions, experts, labels):
    model, inputs = gpt(tied=tied, positions=positions, **experts)
    assert min(model.config.hidden_dropout, model.config.attention_dropout) > 0
    if not labels:
        del inputs["labels"]
    assert check(model, inputs).names == ["embedding", "transformer_block", "final_norm", "post_process"]


def test_recompute_shrinks_activations_and_adds_to_backward():
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    check(*gpt(**full))
    plain, saving = (nbpkg.profile(*gpt(**options), repeats=1).table.iloc[1] for options in ({}, full))
    assert saving.activation_bytes < plain.activation_bytes / 5
    assert saving.flops == plain.flops + plain.forward_flops


def test_pipeline_stages():
    check(*gpt(post_process=False, tied=False))
    model, inputs = gpt(pre_process=False, tied=False)
    model.set_input_tensor(torch.randn(8, 2, 32, requires_grad=True))
    check(model, inputs)


def test_no_mask_and_a_wrapper():
    class Wrapper(torch.nn.Module):
        def forward(self, **inputs):
            return self.module(**inputs)

    wrapper = Wrapper()
    wrapper.module, inputs = gpt()
    check(wrapper, inputs | {"attention_mask": None})


def test_a_tinker_style_table():
    """Short cuts by keyword, one of which drops the tied output weight."""
    model, inputs = gpt()
    model_path, decoder = (nbpkg.mcore_block_adapters[i].source_method_path for i in (0, 1))
    places = [
        MethodLocation(model_path, None, "rotary_pos_emb ="),
        MethodLocation(decoder, None, "group_prefetch_offload_commit_async"),
        MethodLocation(decoder, "final_layernorm", "final_layernorm"),
        MethodLocation(model_path, "decoder_input is not None", "return hidden_states", cut_mode=True),
    ]
    table = [replace(a, method_location=p) for a, p in zip(nbpkg.mcore_block_adapters, places, strict=True)]
    if hasattr(model, "_preprocess"):  # the keywords of two cuts have moved into helpers
        with pytest.raises(
            nbpkg.Error, match=r"(?s)'embedding'.*gpt_model\.py.*rotary_pos_emb=rotary_pos_emb"
        ):
            check(model, inputs, table)
        table[0], table[3] = nbpkg.mcore_block_adapters[0], nbpkg.mcore_block_adapters[3]
    check(model, inputs, table)


def test_wrong_tables_are_refused():
    too_short = MethodLocation(nbpkg.mcore_block_adapters[1].source_method_path, None, "self.input_tensor")
    with pytest.raises(nbpkg.Error, match=r"block 'final_norm'.*block 'transformer_block'"):
        check(*gpt(), changed("transformer_block", method_location=too_short))
    with pytest.raises(nbpkg.Error, match="block 'post_process'"):
        check(*gpt(), [each for each in nbpkg.mcore_block_adapters if each.block_name != "final_norm"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_profile_counts_exactly_and_leaves_torch_alone(dtype):
    model, inputs = gpt()
    cuda = dict(vars(torch.cuda))
    table = nbpkg.profile(model, inputs, dtype=dtype, repeats=1).table.set_index("block")
    assert vars(torch.cuda) == cuda
    assert torch.cuda.current_device.__module__ == "torch.cuda"
    assert table.params.sum() == sum(parameter.numel() for parameter in model.parameters())
    assert table["count"].tolist() == [1, 2, 1, 1]
    tokens, width = 2 * 8, 32
    assert table.flops["transformer_block"] == 3 * 2 * (24 * tokens * width**2 + 4 * tokens * 8 * width)
    assert table.flops["post_process"] == 3 * 2 * tokens * width * 64
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
