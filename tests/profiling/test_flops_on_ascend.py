"""Stubs for torch_npu's and MindSpeed's operators. tests/ascend/test_contract.py checks them against the wheels."""

import sys
from itertools import accumulate
from types import ModuleType

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nbpkg
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import shims as megatron
from tests.profiling.counting import BACKWARD, FORWARD, count, flops, meta, plain_attention, trained

# Formulas read arguments by name, so each stub has only those that decide its work.
_HEADS = "Tensor query, Tensor key, Tensor value, int head_num, str input_layout"
_LISTED = f"{_HEADS}, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_IN_TENSORS = f"{_HEADS}, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_GROUPING = "int? group_type=None, int? group_list_type=0"
_RECURRENT = {
    "npu_lstm": "Tensor input, Tensor weight",
    "npu_lstm_data": "Tensor input, Tensor weight",
    "npu_lstm_cell": "Tensor input, Tensor w_ih, Tensor w_hh",
    "npu_gru": "Tensor input, Tensor weight_input, Tensor weight_hidden",
    "_lstm_npu": "Tensor input, Tensor[] params",
    "_gru_npu": "Tensor input, Tensor[] params",
}
STAND_INS = {
    "npu_fusion_attention": _LISTED,
    "npu_fusion_attention_grad": _LISTED,
    "npu_fusion_attention_v2": f"{_LISTED}, Tensor? query_rope=None",
    "npu_fusion_attention_grad_v2": f"{_LISTED}, Tensor? query_rope=None",
    "npu_fusion_attention_v3": _IN_TENSORS,
    "npu_fusion_attention_grad_v3": _IN_TENSORS,
    "npu_grouped_matmul": f"Tensor[] x, Tensor[] weight, Tensor? group_list=None, {_GROUPING}",
    "npu_grouped_matmul.List": f"Tensor[] x, Tensor[] weight, int[]? group_list=None, {_GROUPING}",
    "npu_grouped_matmul_add_": "Tensor x, Tensor weight, Tensor group_list, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2",
    "npu_linear": "Tensor input, Tensor weight",
    "npu_linear_backward": "Tensor input, Tensor weight",
    "npu_rms_norm": "Tensor gamma",
    "npu_ffn": "Tensor x",
    **_RECURRENT,
    **{f"{name}_backward": arguments for name, arguments in _RECURRENT.items()},
}
small = st.integers(1, 3)


@pytest.fixture(scope="module")
def npu():
    if hasattr(torch.ops.npu, "npu_rms_norm"):
        pytest.skip("the real operators have these names")
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for name, arguments in STAND_INS.items():
            library.define(f"{name}({arguments}) -> ()")
            library.impl(name, lambda *args, **kwargs: None, "CompositeExplicitAutograd")
        yield torch.ops.npu


def flops_in(operator, *args, **kwargs):
    return flops(lambda: operator(*args, **kwargs))[0]


def laid_out(layout, batch, heads, length, width):
    sizes = {"B": batch, "N": heads, "S": length, "D": width, "H": heads * width}
    return meta(*[sizes[letter] for letter in layout.upper()])


def assert_attention(npu, version, args, forward, backward, scores):
    assert flops_in(getattr(npu, f"npu_fusion_attention{version}"), *args) == forward
    counter = count(lambda: getattr(npu, f"npu_fusion_attention_grad{version}")(*args))
    assert (counter.flops.total(), counter.recomputed.total()) == (backward + scores, scores)


versions = st.sampled_from(["", "_v2", "_v3"])


@given(versions, st.sampled_from(["BSH", "SBH", "BSND", "BNSD", "bnsd"]), small, small, small, small)
def test_attention(npu, version, layout, batch, key_heads, sharing, value_width):
    heads = key_heads * sharing
    query, key = laid_out(layout, batch, heads, 5, 4), laid_out(layout, batch, key_heads, 7, 4)
    value = laid_out(layout, batch, key_heads, 7, value_width)
    expected = plain_attention(batch, heads, 5, 7, 4, value_width)
    assert_attention(npu, version, (query, key, value, heads, layout), *expected)


@given(versions, st.lists(st.tuples(small, small), min_size=1, max_size=3), st.sampled_from([[], [0, 0]]))
def test_packed_attention(npu, version, sequences, padding):
    query_ends, key_ends = ([*accumulate(lengths)] for lengths in zip(*sequences, strict=True))
    tensors = (
        meta(query_ends[-1], 6, 4),
        meta(key_ends[-1], 2, 4),
        meta(key_ends[-1], 2, 3),
    )
    ends = [
        torch.tensor(each + padding) if version == "_v3" else each + padding
        for each in (query_ends, key_ends)
    ]
    each = [plain_attention(1, 6, queries, keys, 4, 3) for queries, keys in sequences]
    assert_attention(npu, version, (*tensors, 6, "TND", *ends), *map(sum, zip(*each, strict=True)))


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
def test_attention_with_a_separate_rotary_part(npu, layout):
    query, rotary = laid_out(layout, 2, 3, 5, 8), laid_out(layout, 2, 3, 5, 4)
    args = query, query, query, 3, layout, None, None, rotary
    assert_attention(npu, "_v2", args, *plain_attention(2, 3, 5, 5, 8 + 4, 8))


def test_what_is_flagged_and_what_is_free(npu):
    def run():
        npu.npu_rms_norm(meta(4))
        npu.npu_ffn(meta(4))
        npu.npu_fusion_attention(meta(4, 2, 8), meta(4, 2, 8), meta(4, 2, 8), 2, "TND")  # with no lengths
        npu.npu_grouped_matmul([meta(4, 8)], [meta(8, 2, dtype=torch.int32)])  # eight weights in an element

    names = {"npu::npu_ffn", "npu::npu_fusion_attention", "npu::npu_grouped_matmul"}
    assert (count(run).flops, count(run).uncounted) == ({}, {FORWARD: names})


@given(st.lists(st.integers(0, 4), min_size=2, max_size=4), st.integers(0, 2))
def test_grouped_matmuls(npu, sizes, padding):
    rows, ends, multiply = sum(sizes) + padding, [*accumulate(sizes)], npu.npu_grouped_matmul
    inputs, weights = [meta(size, 3) for size in sizes], [meta(3, 5) for _ in sizes]
    expected = flops(lambda: list(map(torch.mm, inputs, weights)))[0]
    joined, stacked = meta(rows, 3), meta(len(sizes), 3, 5)
    assert flops_in(multiply, inputs, weights) == expected
    assert flops_in(multiply.List, [joined], weights, ends) == expected
    assert flops_in(multiply, [joined], [stacked], torch.tensor(ends), 0, 0) == expected
    assert flops_in(multiply, [joined], [stacked], torch.tensor(sizes), 0, 1) == expected
    assert flops_in(multiply, [joined.T], [meta(rows, 5)], torch.tensor(ends), 2, 0) == expected
    assert flops_in(npu.npu_grouped_matmul_add_, joined, meta(rows, 5), torch.tensor(ends)) == expected


def test_linear_and_recurrent_layers(npu):
    steps, lstm, gru = meta(5, 2, 8), nn.LSTM(8, 16, 2, bidirectional=True), nn.GRU(8, 16)
    for name, args, expected in [
        ("npu_linear", (meta(2, 8), meta(16, 8)), 512),
        ("npu_lstm", (steps, meta(8 + 16, 64)), 30_720),
        ("npu_lstm_data", (steps, meta(8 + 16, 64)), 30_720),
        ("npu_lstm_cell", (steps[0], meta(8, 64), meta(16, 64)), 30_720 // 5),
        ("npu_gru", (steps, meta(8, 48), meta(16, 48)), 23_040),
        ("_gru_npu", (steps, [each.detach() for each in gru.parameters()]), 23_040),
        ("_lstm_npu", (steps, [each.detach() for each in lstm.parameters()]), 2 * (30_720 + 61_440)),
    ]:
        assert flops_in(getattr(npu, name), *args) == expected
        assert flops_in(getattr(npu, f"{name}_backward"), *args) == 2 * expected


def module_of(monkeypatch, name, **contents):
    module = ModuleType(name)
    vars(module).update(contents)
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.mark.filterwarnings("ignore:mindspeed.*an autograd kernel was not registered")  # nor is the real one
@pytest.mark.parametrize("fusion", [False, True])
def test_mindspeeds_grouped_matmul(monkeypatch, fusion):
    """Its operator runs a Function, which loads a C++ extension at each call. Only forward is an operator."""
    extension = module_of(
        monkeypatch,
        "grouped_matmul",
        npu_gmm=lambda x, weight, bias, groups, group_type, list_type: torch.empty(9, 5),
        npu_gmm_backward=lambda grad, x, weight, groups, list_type: (torch.empty(9, 3), torch.empty(2, 3, 5)),
        npu_gmm_backward_fusion=lambda grad, weight, groups, list_type: torch.empty(9, 3),
        npu_groupmatmul_add_fp32=lambda x, grad, groups, total: None,
        npu_ffn=lambda: None,
        swiglu=lambda: None,
    )
    builder = type("MindSpeedOpBuilder", (), {"_loaded_ops": {}, "load": lambda self: extension})
    module_of(monkeypatch, "mindspeed.op_builder.builder", MindSpeedOpBuilder=builder)
    x, weight, groups = trained(9, 3), trained(2, 3, 5), torch.tensor([4, 9])

    class Grouped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return builder().load().npu_gmm([x], [weight], [], groups, 0, 0)

        @staticmethod
        def backward(ctx, grad):
            if not fusion:
                return builder().load().npu_gmm_backward([grad], [x], [weight], groups, 0)
            builder().load().npu_groupmatmul_add_fp32(x, grad, groups, None)
            return builder().load().npu_gmm_backward_fusion([grad], [weight], groups, 0), torch.empty(2, 3, 5)

    with torch.library._scoped_library("mindspeed", "FRAGMENT") as library:
        library.define("npu_gmm(Tensor x, Tensor weight, *, Tensor? group_list, int? group_type=0) -> Tensor")
        library.impl("npu_gmm", lambda x, weight, **options: Grouped.apply(x, weight), "CPU")
        counted = flops(lambda: torch.ops.mindspeed.npu_gmm(x, weight, group_list=groups))
    assert counted == flops(lambda: [x[:4] @ weight[0], x[4:] @ weight[1]])
    others = count(lambda: [builder().load().npu_ffn(), builder().load().swiglu()])
    assert others.uncounted == {FORWARD: {"mindspeed::npu_ffn"}}


@pytest.mark.parametrize(
    "accumulate_gradient",
    [lambda inputs, grad, total: None, lambda inputs, grad, total: total.addmm_(grad.T, inputs)],
    ids=["in C++", "by an operator"],
)
def test_megatrons_fused_weight_gradient(monkeypatch, accumulate_gradient):
    model, inputs = nbpkg.example("megatron-gpt", micro_batch=1, seq_length=8)
    name = "fused_weight_gradient_mlp_cuda"
    with megatron.cuda_shims(CPU):
        unfused = count(lambda: model(**inputs), model)
        extension = module_of(monkeypatch, name, wgrad_gemm_accum_fp32=accumulate_gradient)
        monkeypatch.setattr(f"megatron.core.tensor_parallel.layers.{name}", extension, raising=False)
        monkeypatch.setattr("megatron.core.tensor_parallel.layers.HAVE_TE", False)
        for module in model.modules():
            module.gradient_accumulation_fusion = True
        for parameter in model.parameters():
            parameter.main_grad, parameter.grad_added_to_main_grad = torch.zeros_like(parameter), False
        fused = count(lambda: model(**inputs), model)
    assert any(parameter.grad_added_to_main_grad for parameter in model.parameters())
    assert (fused.flops[BACKWARD], fused.uncounted) == (unfused.flops[BACKWARD], {})
