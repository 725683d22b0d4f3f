"""The simulator shows each difference of an A2's, and still gives the CPU's values and gradients.

test_simulated.py runs these, in a process of their own.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ascend import simulator
from tests.ascend.simulator.registry import DEFINED, aten, npu

BF16 = torch.bfloat16
sdpa = F.scaled_dot_product_attention


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to("npu", dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def watching():
    """Yields what a dispatch mode sees: each operator's last result, by its name."""
    seen = {}

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func._overloadpacket.__name__] = result = func(*args, **kwargs or {})
            return result

    with Watcher():
        yield seen


def values_and_gradients(function, inputs, device, dtype):
    inputs = [x.to(device, dtype).requires_grad_() for x in inputs]
    output = function(*inputs)
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape).to(device, output.dtype)
    return [x.detach().cpu().double() for x in (output, *torch.autograd.grad(output, inputs, weights))]


def integers(x, *values):
    return torch.tensor(values).to(x.device)


def some_keys(x):
    return (torch.arange(5) != 2).view(1, 1, 1, 5).to(x.device)


def positive(x):
    return x @ x.mT + torch.eye(len(x)).to(x)


def batch_norm(x, weight, bias, training=True):
    return F.batch_norm(x, x.new_zeros(3), x.new_full([3], 2), weight, bias, training)


QKV, GROUPED = [(2, 4, 5, 8)] * 3, [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4)]
FUSED = "npu_fusion_attention_v3 npu_fusion_attention_grad_v3"
# A function, the shapes of its inputs, and operators that a dispatch mode must see.
CASES = {
    "linear": (F.linear, [(2, 3, 4), (5, 4)], "matmul matmul_backward"),
    "linear with bias": (F.linear, [(2, 3, 4), (5, 4), (5,)], "addmm mm"),
    **{
        f"matmul {left} {right}": (torch.matmul, [left, right], "matmul matmul_backward")
        for left in [(4,), (3, 4), (1, 3, 4), (2, 1, 3, 4)]
        for right in [(4,), (4, 5), (1, 4, 5), (6, 4, 5)]
    },
    "conv": (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3), (4,)], "convolution_backward"),
    "transposed conv": (F.conv_transpose1d, [(2, 3, 5), (3, 4, 2), (4,)], "convolution_backward"),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 3, 20, 20)], "max_pool2d_with_indices_backward"),
    "max pool of 2": (lambda x: F.max_pool2d(x, (1, 2)), [(3, 20, 20)], "max_pool2d_with_indices_backward"),
    "max pool of 1": (lambda x: F.max_pool2d(x, 1, 2), [(3, 20, 20)], "max_pool2d_with_indices_backward"),
    "batch norm": (batch_norm, [(4, 3, 5), (3,), (3,)], "native_batch_norm_backward"),
    "frozen norm": (lambda *x: batch_norm(*x, False), [(4, 3, 5), (3,), (3,)], "native_batch_norm_backward"),
    "layer norm": (lambda x, *p: F.layer_norm(x, [6], *p), [(4, 6), (6,), (6,)], "native_layer_norm"),
    "group norm": (lambda x, *p: F.group_norm(x, 2, *p), [(2, 6, 5), (6,), (6,)], "native_group_norm"),
    "log sigmoid": (F.logsigmoid, [(9,)], "log_sigmoid_backward"),
    "silu": (F.silu, [(9,)], "silu_backward"),
    "nll": (lambda x: F.nll_loss(x, integers(x, 1, -100, 0)), [(3, 4)], "nll_loss_backward"),
    "nll of each": (
        lambda x: F.nll_loss(x, integers(x, 1, 0), reduction="none"),
        [(2, 4)],
        "nll_loss_backward",
    ),
    "gather": (lambda x: x.gather(0, integers(x, 1, 1, 3)), [(5,)], "npu_gather_backward"),
    "repeat": (
        lambda x: x.repeat_interleave(3, 1),
        [(2, 4)],
        "repeat_interleave repeat_interleave_backward_int",
    ),
    "repeat each": (
        lambda x: x.repeat_interleave(integers(x, 2, 0, 1, 3)),
        [(2, 2)],
        "repeat_interleave_backward_tensor",
    ),
    "l1": (F.l1_loss, [(3, 4)] * 2, "l1_loss l1_loss_backward"),
    "kl": (lambda x, y: F.kl_div(x, y.exp(), reduction="sum"), [(3, 4)] * 2, "kl_div kl_div_backward"),
    "kl of logs": (lambda x, y: aten.kl_div(x, y, log_target=True), [(3, 4)] * 2, "kl_div_target_backward"),
    "bce": (
        lambda x: F.binary_cross_entropy_with_logits(x, x.new_full([4], 0.25), pos_weight=x.new_full([4], 3)),
        [(4,)],
        "npu_binary_cross_entropy_with_logits_backward",
    ),
    "inverse": (lambda x: torch.inverse(positive(x) + x / 4), [(3, 3)], "inverse"),
    "cholesky": (lambda x: torch.linalg.cholesky(positive(x)), [(3, 3)], "linalg_cholesky"),
    "upper cholesky": (lambda x: torch.linalg.cholesky(positive(x), upper=True), [(3, 3)], "linalg_cholesky"),
    "cdist": (lambda x, y: aten.cdist(x, y), [(3, 4), (5, 4)], "cdist _cdist_backward"),
    "attention": (sdpa, QKV, FUSED),
    "causal attention": (lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), GROUPED, FUSED),
    "masked attention": (lambda *x: sdpa(*x, some_keys(x[0]), scale=0.5), QKV, FUSED),
    "biased attention": (sdpa, [*QKV, (5, 5)], "matmul _safe_softmax"),
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_operators_arrive_as_on_an_a2_and_agree_with_the_cpu(monkeypatch, case, dtype):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)
    function, shapes, operators = CASES[case]
    if case.endswith(("inverse", "cholesky", "cdist")):  # the CPU has no half kernels to run for these
        dtype = torch.float32
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    with watching() as seen:
        found = values_and_gradients(function, inputs, "npu", dtype)
    assert set(operators.split()) <= seen.keys()
    assert_agree(found, values_and_gradients(function, inputs, "cpu", torch.float64), dtype)


def assert_agree(found, exact, dtype):
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= (0.02 if dtype == BF16 else 1e-5) * theirs.norm()


def rotary(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def sequence_first(*inputs):
    heads = (x.unflatten(2, (-1, 8)).permute(1, 2, 0, 3) for x in inputs)
    return sdpa(*heads, enable_gqa=True).permute(2, 0, 1, 3).flatten(2)


def cross_entropy(function, reduction):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    return lambda x: function(x, integers(x, 1, -100, 0), **options)


# torch_npu's operator, what it means, and the shapes of its inputs.
OWN = {
    "gelu": (npu.npu_gelu, F.gelu, [(50,)]),
    "rms norm": (
        lambda *x: npu.npu_rms_norm(*x)[0],
        lambda x, w: F.rms_norm(x, [6], w, 1e-6),
        [(4, 6), (6,)],
    ),
    "swiglu": (npu.npu_swiglu, lambda x: F.silu(x[:, :3]) * x[:, 3:], [(4, 6)]),
    "rotary": (npu.npu_rotary_mul, rotary, [(2, 3, 4, 8), (1, 1, 4, 8), (1, 1, 4, 8)]),
    "attention": (
        lambda *x: npu.npu_fusion_attention(*x, 4, "SBH", scale=8**-0.5)[0],
        sequence_first,
        [(3, 2, 32), (5, 2, 16), (5, 2, 16)],
    ),
    **{
        f"cross entropy {reduction}": (
            cross_entropy(lambda *x, **options: npu.npu_cross_entropy_loss(*x, **options)[0], reduction),
            cross_entropy(lambda *x, **options: F.cross_entropy(*x, **options).reshape(-1), reduction),
            [(3, 4)],
        )
        for reduction in ("mean", "sum", "none")
    },
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("case", OWN)
def test_torch_npus_operators_agree_with_plain_torch(case, dtype):
    fused, plain, shapes = OWN[case]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    exact = values_and_gradients(plain, inputs, "cpu", torch.float64)
    assert_agree(values_and_gradients(fused, inputs, "npu", dtype), exact, dtype)


def test_they_have_no_cpu_kernel():
    for operator in DEFINED:
        assert not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")
    with pytest.raises(NotImplementedError):
        aten.matmul_backward(*[torch.ones(2, 2)] * 3, [True, True])


# 1 + 2^-11 fits HF32 but not float16. 1 + 2^-12 is a tie, and 1 + 2^-13 is too small for either.
OPERANDS, IN_HF32 = [1 + 2**-11, 1 + 2**-12, 1 + 2**-13], [1 + 2**-11, 1 + 2**-11, 1]


def test_convolutions_use_hf32_unless_told_not_to(monkeypatch):
    x, one = torch.tensor([[OPERANDS]]).npu(), torch.ones(1, 1, 1).npu()
    assert F.conv1d(x, one).flatten().tolist() == IN_HF32
    (gradient,) = torch.autograd.grad(F.conv1d(x.requires_grad_(), one), x, x.detach())
    assert gradient.flatten().tolist() == IN_HF32
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)
    assert F.conv1d(x, one).flatten().tolist() == OPERANDS


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, OPERANDS),
        ({"allow_hf32": True}, IN_HF32),
        ({"cube_math_type": torch.npu.CubeMathType.USE_HF32}, IN_HF32),
        ({"cube_math_type": torch.npu.CubeMathType.ALLOW_FP32_DOWN_PRECISION}, IN_HF32),
        ({"cube_math_type": torch.npu.CubeMathType.USE_FP16}, [1, 1, 1]),
        ({"cube_math_type": torch.npu.CubeMathType.KEEP_DTYPE, "allow_hf32": True}, OPERANDS),
    ],
)
def test_matmuls_keep_float32_unless_told_not_to(monkeypatch, settings, expected):
    for name, value in settings.items():
        monkeypatch.setattr(torch.npu.matmul, name, value)
    x, one = torch.tensor([OPERANDS]).npu(), torch.ones(1, 1).npu()
    backward = aten.matmul_backward(x, one, x, [False, True])[1]
    for product in (one @ x, one.mm(x), torch.addmm(x * 0, one, x), one[None].bmm(x[None]), backward):
        assert product.flatten().tolist() == expected


def described(outputs):
    return [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in outputs]


def test_what_is_kept_for_backward():
    x, weight = randn(2, 4, 10, 10, dtype=BF16), randn(4, dtype=BF16)
    assert described(aten.max_pool2d_with_indices(x, [2, 2])[1:]) == [([2, 4, 4, 96], "int8")]
    assert described(aten.log_sigmoid_forward(x)[1:]) == [([0], "bfloat16")]
    assert (
        described(aten.native_layer_norm(x, [10], None, None, 1e-5)[1:]) == [([2, 4, 10, 1], "float32")] * 2
    )
    grouped = aten.native_group_norm(x, weight.float(), weight.float(), 2, 4, 100, 2, 1e-5)
    assert described(grouped[1:]) == [([2, 2], "bfloat16")] * 2
    frozen = aten.native_batch_norm(x, None, None, weight, weight.abs(), False, 0.1, 1e-5)
    assert described(frozen[1:]) == [([4], "bfloat16")] * 2
    assert aten.nll_loss_forward(x[0, 0], integers(x, *range(10)), None, 0, -100)[1].isnan()


def test_batch_norm_keeps_the_variance_and_updates_its_running_statistics():
    x = torch.randn(8, 3, 5).to(BF16) * 3
    here, there = torch.nn.BatchNorm1d(3, dtype=BF16), torch.nn.BatchNorm1d(3, dtype=BF16).npu()
    with watching() as seen:
        there(x.npu()).sum().backward()
    here(x)
    torch.testing.assert_close(seen["native_batch_norm"][2].cpu(), x.float().var((0, 2), correction=0))
    torch.testing.assert_close(there.running_var.cpu(), here.running_var)
    assert described(seen["native_batch_norm_backward"][1:]) == [([3], "float32")] * 2


def test_dropout_keeps_a_bit_for_each_element():
    x = torch.ones(1000).npu().requires_grad_()
    with watching() as seen:
        output = F.dropout(x, 0.2)
    output.sum().backward()
    assert described(seen["native_dropout"][1:]) == [([128], "uint8")]
    assert set(output.tolist()) == {0, 1.25} and 750 < output.count_nonzero() < 850
    assert x.grad.tolist() == output.tolist()


def test_fused_attention_keeps_statistics_and_a_seed():
    query, key = randn(1, 2, 8, 8), randn(1, 2, 8, 8)
    value = torch.eye(8).expand(1, 2, 8, 8).npu().requires_grad_()  # so that the output is the weights
    with watching() as seen:
        output = sdpa(query, key, value, dropout_p=0.5)
    _, largest, total, empty, seed, offset = seen["npu_fusion_attention_v3"]
    assert described([largest, total, empty]) == [([1, 2, 8, 8], "float32")] * 2 + [([0], "float32")]
    assert seed.device.type == offset.device.type == "cpu" and 40 < output.count_nonzero() < 88
    scores = query.cpu() @ key.cpu().mT / 8**0.5
    torch.testing.assert_close((largest + total.log()).cpu()[..., 7], scores.logsumexp(-1))
    output.sum().backward()  # with the same elements dropped
    torch.testing.assert_close(value.grad.cpu()[..., 0], output.detach().cpu().sum(-2))


def test_backward_operators_return_more_than_the_cpus():
    x, weight = randn(2, 3, 5), randn(4, 3, 2).requires_grad_()
    with watching() as seen:
        F.conv1d(x, weight).sum().backward()
        (randn(2, 1, 3, 4).requires_grad_() @ randn(6, 4, 5)).sum().backward()
    assert [list(each.shape) for each in seen["convolution_backward"]] == [[2, 3, 5], [4, 3, 2], [4]]
    assert seen["matmul_backward"][0].shape == (2, 6, 3, 4) and seen["matmul_backward"][1] is None


def test_gelu_is_the_tanh_form():
    inputs = [torch.linspace(-4, 4, 50)]
    found = values_and_gradients(F.gelu, inputs, "npu", torch.float32)
    tanh = values_and_gradients(lambda x: F.gelu(x, approximate="tanh"), inputs, "cpu", torch.float64)
    assert_agree(found, tanh, torch.float32)
    assert (found[0] - F.gelu(inputs[0])).abs().max() > 4e-4


def test_softmax_casts_by_its_own_operator_and_takes_half_to_float():
    x = randn(3, 4, dtype=torch.float16).requires_grad_()
    with watching() as seen:
        x.softmax(-1, torch.float32)[0, 0].backward()
    assert {"_npu_dtype_cast", "_npu_dtype_cast_backward"} <= seen.keys() and x.grad.dtype == torch.float16
    for operator in (aten._softmax, aten._log_softmax):
        torch.testing.assert_close(operator(x, 1, True).cpu(), operator(x.cpu().float(), 1, False))


def test_results_are_contiguous_but_copies_keep_their_strides():
    x = randn(3, 4).t()
    assert [each.stride() for each in (x + 1, x.exp(), x.clone(), x.half())] == [
        (3, 1),
        (3, 1),
        (1, 4),
        (1, 4),
    ]


def test_no_mode_sees_one_hot():
    labels = torch.tensor([2, 0], dtype=torch.int32).npu()
    with watching() as seen:
        hot = F.one_hot(labels, 3)
    assert not seen and hot.dtype == torch.int32 and hot.tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.long() @ x.long(),
        lambda x: x.long().flatten().dot(x.long().flatten()),
        lambda x: x.to(torch.complex64) @ x.to(torch.complex64),
        lambda x: x.to(torch.complex64).tanh(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_what_an_a2_refuses_raises(call):
    x = torch.ones(2, 2, 2, 2)
    call(x)
    with pytest.raises(RuntimeError, match=r"not implemented for|contiguous"):
        call(x.npu())


def test_autocast_follows_torch_npus_lists():
    x, half = randn(2, 2, 4, 4), randn(2, 2, 4, 4, dtype=BF16)
    with torch.autocast("npu", BF16):
        lowered = [x @ x, F.conv2d(x, x), sdpa(x, x, x), half.mean(), half.sum(dtype=BF16), F.gelu(half)]
        widened = [half.exp(), half**2, half.sum(), half.softmax(-1), F.layer_norm(half, [4])]
        widened += [F.group_norm(half, 1), torch.addcmul(half, half, x)]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x.sigmoid(), x.sigmoid())
    assert {each.dtype for each in lowered} == {BF16} and {each.dtype for each in widened} == {torch.float32}


def test_a_fault_can_be_planted_in_a_backward_kernel(monkeypatch):
    run = simulator.run

    def spoiled(func, args, kwargs):
        result = run(func, args, kwargs)
        return (result[0] * 2, None) if func is aten.matmul_backward.default else result

    monkeypatch.setattr(simulator, "run", spoiled)
    x = torch.ones(1, 2).npu().requires_grad_()
    (x @ torch.ones(2, 3).npu()).sum().backward()
    assert x.grad.tolist() == [[6, 6]]


def test_a_custom_operators_code_runs_on_the_device():
    @torch.library.custom_op("differences::gelu", mutates_args=())
    def gelu(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x)

    x = randn(50)
    assert gelu(x).tolist() == F.gelu(x).tolist() != F.gelu(x.cpu()).tolist()


def test_moving_a_model_keeps_its_parameters():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    weight.note, values = "kept", weight.tolist()
    for device in ("npu", "cpu"):
        model.to(device).zero_grad()
        assert model[0].weight is model[1].weight is weight and isinstance(weight, torch.nn.Parameter)
        assert weight.device.type == device and weight.note == "kept" and weight.tolist() == values
        assert torch.autograd.grad(model(torch.ones(2).to(device)).sum(), weight)[0].device.type == device
