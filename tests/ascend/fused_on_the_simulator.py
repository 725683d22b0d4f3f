"""The fused operators in a script's profile. test_simulated.py runs these, in a process of their own."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import nbpkg
from nbpkg.planning.fused import fused_operators
from nbpkg.planning.layer_profile import profile_layers
from nbpkg.planning.tracing import model
from nbpkg.planning.workload import Workload
from nbpkg.profiling import collectives
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron.gpt import start_megatron
from nbpkg.runtime.megatron.shims import cuda_shims
from tests.ascend import simulator
from tests.ascend import test_operators_contract as manual

NPU = torch.device("npu:0")
OPERATORS = ["npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_fusion_attention"]
LLAMA = Workload(
    layers=1,
    hidden=16,
    ffn=24,
    heads=4,
    groups=2,
    head_size=8,
    vocab=32,
    seq_length=6,
    positions=6,
    dtype="float32",
)
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
# What differs from LLAMA, and how often a forward pass then calls each of OPERATORS.
CASES = {
    "all": ({}, [3, 1, 2, 1]),
    "plain norm": ({"fused_norm": False}, [0, 1, 2, 1]),
    "plain activation": ({"fused_activation": False}, [3, 0, 2, 1]),
    "plain rotary": ({"fused_rotary": False}, [3, 1, 0, 1]),
    "plain attention": ({"flash": False}, [3, 1, 2, 0]),
    "gpt-2": ({"rms_norm": False, "gated": False, "learned_positions": True}, [0, 0, 0, 1]),
    "gemma": ({"gelu": True, "post_norms": True, "qk_norm": True}, [7, 0, 2, 1]),
    "glm": ({"rotary_share": 0.5, "biases": ["qkv", "proj", "mlp"]}, [3, 1, 2, 1]),
    "experts": ({"sparse_layers": [0], "experts": 4, "expert_ffn": 8, "shared_ffn": 8}, [3, 2, 2, 1]),
    "latent": ({"latent": LATENT, "groups": 4, "qk_norm": True}, [5, 1, 2, 1]),
    "padded": ({"latent": LATENT, "groups": 4, "padded_head": 12}, [3, 1, 2, 1]),
}


@pytest.fixture
def operators(monkeypatch):
    spies = {name: mock.Mock(wraps=getattr(manual, name)) for name in OPERATORS}
    for name, spy in spies.items():
        monkeypatch.setattr(sys.modules["torch_npu"], name, spy, raising=False)
    return spies


def build(workload):
    start_megatron(1)
    torch.manual_seed(0)
    with cuda_shims(CPU):
        gpt = model.build(workload, workload.distinct_kinds, use_cpu_initialization=True)
    for parameter in gpt.parameters():  # large enough for attention to depend on positions
        torch.nn.init.normal_(parameter, std=0.5)
    return gpt


def loss_and_gradients(gpt, workload, device):
    torch.manual_seed(1)
    inputs = {name: x if x is None else x.to(device) for name, x in model.batch(workload, 2).items()}
    with cuda_shims(device):
        loss = gpt(**inputs).mean()
        gradients = torch.autograd.grad(loss, list(gpt.parameters()))
    return [each.cpu() for each in (loss, *gradients)]


@pytest.mark.parametrize("case", CASES)
def test_each_is_called_when_asked_for_and_changes_nothing(operators, case):
    changes, counts = CASES[case]
    workload = replace(LLAMA, **changes)
    gpt = build(workload).to(NPU)
    with fused_operators(gpt, workload, NPU) as names:
        fused = loss_and_gradients(gpt, workload, NPU)
    plain = loss_and_gradients(gpt, workload, NPU)
    assert [spy.call_count for spy in operators.values()] == counts
    assert names == [name for name, count in zip(OPERATORS, counts, strict=True) if count]
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-5)


def test_none_is_called_on_a_cpu(operators):
    gpt = build(LLAMA)
    with fused_operators(gpt, LLAMA, CPU) as names:
        loss_and_gradients(gpt, LLAMA, CPU)
    assert not names and not any(spy.called for spy in operators.values())


def test_a_profile_calls_them_and_says_so(operators, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    config = {"model_type": "llama", "num_hidden_layers": 4, "attention_dropout": 0.25, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    grid = {"micro_batch": [2], "seq_length": [8]}  # at 1, Megatron assigns `.data`, which is not simulated
    result = profile_layers(tmp_path / "config.json", grid, None, device="npu", repeats=1, progress=False)
    assert set(result.totals.status) == {"ok"} and all(spy.called for spy in operators.values())
    assert f"Fused operators: {', '.join(OPERATORS)}." in " ".join(str(result).split())
    assert operators["npu_fusion_attention"].call_args.kwargs["keep_prob"] == 0.75


def test_the_timed_update_is_one_fused_operator():
    optimize = collectives._local(torch.zeros(8, device=NPU))["optimize"]
    simulator.card.kernels.clear()
    optimize()
    assert [name.lower() for name, _ in simulator.card.kernels] == ["_fused_adamw_", "zero_"]


class FusedLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.linear = torch.nn.Parameter(torch.rand(16)), torch.nn.Linear(16, 32)

    def forward(self, x):
        x = torch.ops.npu.npu_swiglu(self.linear(torch.ops.npu.npu_rms_norm(x, self.gamma)[0]))
        return (
            torch.ops.npu.npu_fusion_attention(x, x, x, 2, "BSH", scale=0.5, keep_prob=0.9)[0].square().mean()
        )


def test_precision_judges_them_by_their_built_in_references():
    model, x = FusedLayer(), torch.randn(2, 8, 16)
    result = nbpkg.precision(model, x, device=NPU, dtype="bfloat16")
    assert result.ok and result.meta["device"] == "npu:0", result
    model.linear.register_forward_hook(lambda _, __, y: y * 1.1 if y.device.type == "npu" else y)
    assert nbpkg.precision(model, x, device=NPU, dtype="bfloat16").first_failure.module == "linear"
