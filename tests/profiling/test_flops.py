"""torch's operators against hand counts, loops that count, and the same maths written as plain matmuls."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_sequence

from nbpkg.profiling.flops import FORMULAS, flops_of
from tests.profiling.counting import BACKWARD, FORWARD, count, flops, meta, plain_attention, trained

aten, small = torch.ops.aten, st.integers(1, 3)


def flops_by_name(name, **arguments):
    """Counts a call of a GPU operator without running it. The real schema must know every argument."""
    if not hasattr(aten, name):
        pytest.skip(f"this torch has no {name}")
    operator = getattr(aten, name).default
    assert arguments.keys() <= {argument.name for argument in operator._schema.arguments}
    return flops_of(operator, (), arguments, None)


@pytest.mark.parametrize(
    ("name", "shapes", "multiply_adds"),
    [
        ("mm", [(2, 3), (3, 5)], 30),
        ("addmm", [(2, 5), (2, 3), (3, 5)], 30),
        ("bmm", [(7, 2, 3), (7, 3, 5)], 210),
        ("baddbmm", [(7, 2, 5), (7, 2, 3), (7, 3, 5)], 210),
        ("addbmm", [(2, 5), (7, 2, 3), (7, 3, 5)], 210),
        ("mv", [(2, 3), (3,)], 6),
        ("addmv", [(2,), (2, 3), (3,)], 6),
        ("dot", [(3,), (3,)], 3),
        ("vdot", [(3,), (3,)], 3),
    ],
)
def test_matmuls_in_every_form(name, shapes, multiply_adds):
    operands, function = [torch.randn(shape) for shape in shapes], getattr(torch, name)
    assert flops(lambda: function(*operands)) == (2 * multiply_adds, 0)
    assert flops(lambda: function(*operands, out=torch.empty(0))) == (2 * multiply_adds, 0)
    if "add" in name:
        assert flops(lambda: getattr(operands[0], name + "_")(*operands[1:])) == (2 * multiply_adds, 0)
    if "mm" in name:
        assert flops(lambda: function(*[trained(*shape) for shape in shapes]))[1] == 4 * multiply_adds


def test_matmuls_of_narrow_types_and_their_dtypes():
    left, right = meta(32, 16, dtype=torch.int8), meta(16, 48, dtype=torch.int8)
    counter = count(lambda: torch._int_mm(left, right))
    assert (counter.flops, counter.dtypes) == ({FORWARD: 2 * 32 * 16 * 48}, {FORWARD: {torch.int8}})
    assert flops_by_name("_scaled_mm", self=left, mat2=right) == 2 * 32 * 16 * 48
    experts = {"self": left, "mat2": meta(2, 16, 48), "offs": torch.tensor([16, 24])}
    assert flops_by_name("_scaled_grouped_mm", **experts) == 2 * 24 * 16 * 48
    layer = nn.Linear(4, 4)
    counter = count(torch.autocast("cpu", torch.bfloat16)(lambda: layer(torch.randn(2, 4))))
    assert counter.dtypes == {FORWARD: {torch.bfloat16}, BACKWARD: {torch.bfloat16}}


@given(st.sampled_from([(3,), (2, 3), (4, 2, 3), (6, 1, 2, 3)]), st.sampled_from([(3,), (3, 5), (4, 3, 5)]))
def test_matmul_run_whole(left_shape, right_shape):
    left, right = torch.ones(left_shape), torch.ones(right_shape)
    expected = 2 * int((left @ right).sum())  # each multiply-add adds one
    assert flops(torch.inference_mode()(lambda: left @ right)) == flops(lambda: left @ right) == (expected, 0)
    for mask in itertools.product([False, True], repeat=2):
        assert flops_by_name("matmul_backward", self=left, other=right, mask=mask) == expected * sum(mask)


def test_linear_run_whole():
    features, weight = torch.ones(7, 2, 3), torch.ones(5, 3)
    assert flops(torch.inference_mode()(lambda: functional.linear(features, weight))) == (420, 0)
    for mask, expected in [([True, True, True], 840), ([False, True, True], 420), ([False, False, True], 0)]:
        assert flops_by_name("linear_backward", self=features, weight=weight, output_mask=mask) == expected


@pytest.mark.skipif(torch.__version__ < "2.10", reason="grouped matmuls need a GPU in this torch")
@pytest.mark.parametrize("ends", [[8, 24, 32], [8, 8, 24]], ids=["full", "an empty group and padding"])
def test_grouped_matmuls(ends):
    cuts, offsets = list(itertools.starmap(slice, itertools.pairwise([0, *ends]))), torch.tensor(ends).int()
    for left, right, plain in [
        (trained(32, 8), trained(3, 8, 16), lambda a, b: [a[cut] @ b[i] for i, cut in enumerate(cuts)]),
        (trained(3, 16, 8), trained(8, 32), lambda a, b: [a[i] @ b[:, cut] for i, cut in enumerate(cuts)]),
        (trained(8, 32), trained(32, 16), lambda a, b: [a[:, cut] @ b[cut] for cut in cuts]),
    ]:
        assert flops(lambda: torch._grouped_mm(left, right, offsets)) == flops(lambda: plain(left, right))  # noqa: B023
    assert flops(lambda: torch._grouped_mm(trained(3, 4, 8), trained(3, 8, 16))) == (3072, 6144)


def test_scaled_matmuls_in_their_second_form():
    assert flops_by_name("_scaled_mm_v2", self=meta(4, 8), mat2=meta(8, 3)) == 2 * 4 * 8 * 3
    experts = {"self": meta(4, 8), "mat2": meta(2, 8, 3), "offs": torch.tensor([1, 3])}
    assert flops_by_name("_scaled_grouped_mm_v2", **experts) == 2 * 3 * 8 * 3


def test_the_grouped_matmul_of_transformers():
    pytest.importorskip("transformers.integrations.moe")
    rows, weights, ends = trained(9, 3), trained(2, 3, 5), torch.tensor([2, 7])
    grouped = flops(lambda: torch.ops.transformers.grouped_mm_fallback(rows, weights, ends))
    assert grouped == flops(lambda: [rows[:2] @ weights[0], rows[2:7] @ weights[1]])


def test_bilinear_counts_the_matmuls_that_its_kernel_runs():
    layer, first, second = nn.Bilinear(3, 5, 7), trained(2, 3), trained(2, 5)
    with torch.profiler.profile(record_shapes=True) as profile:
        layer(first, second).sum().backward()
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::bmm"]
    forward, backward = flops(lambda: layer(first, second))
    assert forward == 2 * (2 * 7 * 3 * 5 + 2 * 7 * 5)
    assert forward + backward == sum(2 * math.prod(left) * right[-1] for left, right, *_ in shapes)


@given(st.data(), small, small, small, small, st.booleans(), st.booleans(), st.booleans())
def test_convolutions(data, dims, groups, fan_in, fan_out, transposed, train_input, train_weight):
    sizes, kernel, stride, dilation, padding = (
        data.draw(st.tuples(*[st.integers(low, high)] * dims))
        for low, high in [(5, 7), (1, 3), (1, 3), (1, 2), (0, 2)]
    )
    kind = getattr(nn, f"ConvTranspose{dims}d" if transposed else f"Conv{dims}d")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layer = kind(groups * fan_in, groups * fan_out, kernel, **options)
    layer.weight.requires_grad_(train_weight)
    images = torch.randn(2, groups * fan_in, *sizes, requires_grad=train_input)
    # With ones everywhere, each multiply-add adds one. The padding is made of ones too, or is never cut off.
    margins = [0 if transposed else 2 * each for each in padding]
    ones = torch.ones(2, groups * fan_in, *map(sum, zip(sizes, margins, strict=True)))
    convolve = getattr(functional, f"conv_transpose{dims}d" if transposed else f"conv{dims}d")
    expected = 2 * int(convolve(ones, torch.ones_like(layer.weight), **options | {"padding": 0}).sum())
    assert flops(lambda: layer(images)) == (expected, expected * (train_input + train_weight))


@given(small, small, small, st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_fused_attention_on_the_cpu(batch, key_heads, sharing, queries, keys, causal):
    assume(sharing == 1 or torch.__version__ >= "2.10")  # this kernel cannot share heads in older versions
    query = trained(batch, key_heads * sharing, queries, 8)
    key, value = trained(batch, key_heads, keys, 8), trained(batch, key_heads, keys, 8)
    forward, backward, scores = plain_attention(batch, key_heads * sharing, queries, keys, 8, 8)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        counter = count(
            lambda: functional.scaled_dot_product_attention(
                query, key, value, is_causal=causal, enable_gqa=True
            )
        )
    assert counter.flops == {FORWARD: forward, BACKWARD: backward + scores}
    assert counter.recomputed == {BACKWARD: scores}


@pytest.mark.parametrize("kernel", ["flash_attention", "efficient_attention", "cudnn_attention"])
def test_fused_attention_on_a_gpu(kernel):
    tensors = {
        "query": meta(2, 6, 5, 16),
        "key": meta(2, 3, 7, 16),
        "value": meta(2, 3, 7, 8),
    }
    forward, backward, scores = plain_attention(2, 6, 5, 7, 16, 8)
    for name in (f"_scaled_dot_product_{kernel}", "_scaled_dot_product_fused_attention_overrideable"):
        assert flops_by_name(name, **tensors) == forward
        assert flops_by_name(f"{name}_backward", **tensors) == backward + scores
    if kernel != "cudnn_attention":
        tensors = {name: tensor.transpose(1, 2) for name, tensor in tensors.items()}
    assert flops_by_name(f"_{kernel}_forward", **tensors) == forward
    assert flops_by_name(f"_{kernel}_backward", **tensors) == backward + scores


@pytest.mark.parametrize(
    ("kernel", "offsets", "batch"),
    [("flash", "cum_seq", ()), ("efficient", "cu_seqlens", (1,)), ("cudnn", "cum_seq", ())],
)
def test_packed_attention_on_a_gpu(kernel, offsets, batch):
    given = {
        "query": meta(*batch, 7, 6, 16),
        "key": meta(*batch, 9, 3, 16),
        "value": meta(*batch, 9, 3, 8),
    }
    given |= {f"{offsets}_q": torch.tensor([0, 2, 7]), f"{offsets}_k": torch.tensor([0, 6, 9])}
    first, second = plain_attention(1, 6, 2, 6, 16, 8), plain_attention(1, 6, 5, 3, 16, 8)
    assert flops_by_name(f"_{kernel}_attention_forward", **given) == first[0] + second[0]
    assert flops_by_name(f"_{kernel}_attention_backward", **given) == sum(first[1:] + second[1:])


def test_an_lstm_by_hand():
    layer = nn.LSTM(8, 16)
    assert flops(lambda: layer(torch.randn(5, 2, 8)))[0] == 30_720


@st.composite
def recurrent_layers(draw):
    """A layer that takes 3 features, and the multiply-adds that it spends on each token."""
    kind, gates = draw(st.sampled_from([(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)]))
    layers, directions, bias = draw(small), draw(st.integers(1, 2)), draw(st.booleans())
    options = {"proj_size": 2} if kind is nn.LSTM and draw(st.booleans()) else {}
    state = options.get("proj_size", 5)
    widths = [3] + [directions * state] * (layers - 1)
    each = [gates * 5 * (width + state) + 5 * options.get("proj_size", 0) for width in widths]
    layer = kind(
        3, 5, layers, bias=bias, batch_first=draw(st.booleans()), bidirectional=directions == 2, **options
    )
    return SimpleNamespace(
        layer=layer, per_token=directions * sum(each), state=state, depth=layers * directions
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@given(recurrent_layers(), st.booleans())
def test_recurrent_layers(made, packed):
    tokens = pack_sequence([trained(n, 3) for n in (4, 3, 1, 1)]) if packed else trained(4, 4, 3)
    state = trained(made.depth, 4, made.state)
    state = (state, trained(made.depth, 4, 5)) if isinstance(made.layer, nn.LSTM) else state
    expected = 2 * (9 if packed else 16) * made.per_token
    assert flops(lambda: made.layer(tokens, state)) == (expected, 2 * expected)


@given(recurrent_layers(), st.sampled_from(["_cudnn_rnn", "miopen_rnn"]), st.sampled_from([(3, 4), (12,)]))
def test_recurrent_layers_on_a_gpu(made, name, tokens):
    assume(name == "_cudnn_rnn" or not made.layer.proj_size)
    given, expected = (
        {"input": meta(*tokens, 3), "weight": made.layer._flat_weights},
        24 * made.per_token,
    )
    assert flops_by_name(name, **given) == expected
    assert flops_by_name(f"{name}_backward", **given, output_mask=[True] * 4) == 2 * expected
    assert flops_by_name(f"{name}_backward", **given, output_mask=[True, True, True, False]) == expected


def test_operators_that_arrive_whole_in_inference_mode():
    layers = [nn.Conv1d(4, 6, 3), nn.GRU(8, 5), nn.LSTM(8, 5), lambda x: torch.einsum("abc,dbc->ad", x, x)]
    for layer in layers:
        run = torch.no_grad()(lambda: layer(torch.ones(2, 4, 8)))  # noqa: B023
        assert flops(torch.inference_mode()(run)) == flops(run) != (0, 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some operators are newer than this torch")
def test_every_formula_is_for_a_real_operator():
    names = [name.removeprefix("aten::") for name in FORMULAS if name.startswith("aten::")]
    assert [name for name in names if not hasattr(aten, name)] == []
