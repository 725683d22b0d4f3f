"""The pass rule on users' operators: broken kernels fail, and correct ones in other styles pass."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import nbpkg
from tests.kernels.suspects import BROKEN

DTYPES = ["float32", "float16", "bfloat16"]
BOTH = ["forward", "backward"]


def rows(reference, implementation, inputs, dtype=DTYPES, direction="forward", **options):
    kernel = nbpkg.Kernel("own", inputs=inputs, reference=reference, axes={})
    grid = {"dtype": dtype, "direction": direction}
    return nbpkg.sweep(kernel, implementation=implementation, grid=grid, device="cpu", **options).table


def assert_all(status, *args, **kwargs):
    table = rows(*args, **kwargs)
    assert set(table.status) == {status}, table[["dtype", "direction", "status", "message"]].to_string()
    return table


def normal(*shapes, times=1):
    return lambda: tuple(torch.randn(shape) * times for shape in shapes)


def in_float32(function):
    return lambda *tensors: function(*(each.float() for each in tensors)).to(tensors[0].dtype)


def unit_matmul(a, b):
    """Returns what a half-precision matrix unit gives, at the speed of float32."""
    return (a.float() @ b.float()).to(a.dtype)


def attention(q, k, v, scale=1.0, matmul=torch.matmul):
    mask = torch.full((len(q), len(k)), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1 + len(k) - len(q))
    return matmul((matmul(q, k.T) * (scale / q.shape[1] ** 0.5) + mask).softmax(-1), v)


def online_attention(q, k, v):
    q = q * q.shape[1] ** -0.5
    top, total, out = torch.full((len(q), 1), -1e30), 0, 0
    for start in range(0, len(k), 64):
        keys, values = k[start : start + 64].float(), v[start : start + 64].float()
        hidden = torch.arange(start, start + len(keys)) > torch.arange(len(k) - len(q), len(k))[:, None]
        scores = (q.float() @ keys.T).masked_fill(hidden, -torch.inf)
        higher = top.maximum(scores.amax(-1, keepdim=True)).detach()
        weights, shrink = (scores - higher).exp(), (top - higher).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out, top = out * shrink + weights.to(q.dtype).float() @ values, higher
    return (out / total).to(q.dtype)


def fused_attention(q, k, v):
    return functional.scaled_dot_product_attention(*(x[None, None] for x in (q, k, v)), is_causal=True)[0, 0]


def test_attention_with_no_mask_fails():
    unmasked = in_float32(lambda q, k, v: (q @ k.T / 4).softmax(-1) @ v)
    assert_all("fail", attention, unmasked, normal(*[(33, 16)] * 3), direction=BOTH)


@pytest.mark.parametrize("reference", [attention, fused_attention])
@pytest.mark.parametrize("style", [online_attention, fused_attention, attention])
def test_attention_in_any_style_passes(reference, style):
    assert_all("pass", reference, style, normal(*[(130, 32)] * 3), direction=BOTH)


@pytest.mark.parametrize("style", [online_attention, fused_attention])
def test_a_float32_reference_allows_half_precision_matmul_operands(style):
    assert_all("pass", in_float32(attention), style, normal(*[(130, 32)] * 3), direction=BOTH)


def test_attention_over_8192_keys():
    inputs = normal((16, 64), (8192, 64), (8192, 64))
    assert_all("pass", attention, online_attention, inputs, "bfloat16")
    assert_all("fail", attention, lambda q, k, v: torch.zeros_like(q), inputs, "bfloat16")


@pytest.mark.parametrize(("scale", "status"), [(1, "pass"), (1.02, "fail"), (0.98, "fail")])
def test_a_scale_that_is_2_percent_off_fails_at_1032_tokens(scale, status):
    inputs = normal(*[(1032, 128)] * 3)
    assert_all(status, attention, lambda *qkv: attention(*qkv, scale, unit_matmul), inputs, "bfloat16")


def test_a_reference_need_not_run_as_written():
    def reference(q, k, v):
        return (q @ k.T / 4 + torch.full((33, 33), -torch.inf).triu(1)).softmax(-1) @ v

    assert_all("pass", reference, online_attention, normal(*[(33, 16)] * 3), direction=BOTH)


def test_a_reference_that_fails_when_rounded_is_reported():
    def reference(x):
        if x.dtype != torch.float64:
            raise TypeError("float64 only")
        return x.exp()

    kernel = nbpkg.Kernel("own", inputs=normal(64), reference=reference, axes={})
    result = nbpkg.sweep(kernel, implementation=torch.exp, grid={})
    assert result.ok and "perturbed_inputs" in [each.code for each in result.verdict.findings]
    table = assert_all("fail", reference, torch.sin, normal(64))
    assert table.message.str.contains("TypeError: float64 only").all()


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


@pytest.mark.parametrize("reference", [rms_norm, in_float32(rms_norm)])
def test_an_overflow_in_the_reference_as_written_excuses_nothing(reference):
    def inputs():
        return torch.randn(4, 64) * 300, torch.randn(64)

    assert_all("pass", reference, in_float32(rms_norm), inputs, "float16", BOTH)
    assert_all("fail", reference, rms_norm, inputs, "float16", BOTH)
    assert_all("fail", reference, lambda x, weight: x * 0 * weight, inputs, "float16", BOTH)


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (0.9, "fail"), (0.98, "fail")])
def test_a_weight_gradient_that_is_too_small_fails(factor, status):
    kernel = in_float32(lambda x, weight: rms_norm(x, weight * factor + weight.detach() * (1 - factor)))
    assert_all(status, rms_norm, kernel, normal((512, 64), 64), "bfloat16", "backward")


def sequential_matmul(a, b):
    terms = (a.float()[:, :, None] * b.float()).numpy()
    return torch.from_numpy(terms.cumsum(1, dtype=np.float32)[:, -1]).to(a.dtype)


def split_k_matmul(a, b):
    parts = [unit_matmul(x, y).float() for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)]
    return sum(parts).to(a.dtype)


@pytest.mark.parametrize("values", [torch.randn, torch.rand, lambda *shape: torch.full(shape, 0.3)])
def test_a_long_matmul_may_add_in_any_order_and_may_not_be_1_percent_off(values):
    def inputs():
        return values(8, 14_344), values(14_344, 8)

    for style in (unit_matmul, sequential_matmul, split_k_matmul):
        assert_all("pass", torch.matmul, style, inputs)
    assert_all("fail", torch.matmul, lambda a, b: a @ b * 1.01, inputs, "float32")


def test_a_float32_matmul_of_float16_operands_fails():
    inputs = normal((8, 14_344), (14_344, 8))
    assert_all("fail", torch.matmul, lambda a, b: a.half().float() @ b.half().float(), inputs, "float32")


def test_sums_in_half_precision_never_fail_once_they_are_allowed():
    grid = {
        "dtype": ["float16", "bfloat16"],
        "direction": "backward",
        "N": [1, 4, 50],
        "values": ["normal", "positive", "extreme", "nonfinite"],
        "grad_layout": ["contiguous", "expanded"],
    }
    narrow = BROKEN["adds half types in their own precision"]
    result = nbpkg.sweep("group_points", implementation=narrow, grid=grid, accumulate="input")
    assert result.ok and set(result.table.status) == {"pass", "inconclusive"}


def rotary(x, precision):
    frequencies = 10_000 ** -(torch.arange(32, dtype=precision) / 32)
    angles = torch.outer(torch.arange(len(x), dtype=precision), frequencies).repeat(1, 2)
    return x * angles.cos().to(x.dtype) + torch.cat([-x[:, 32:], x[:, :32]], 1) * angles.sin().to(x.dtype)


@pytest.mark.parametrize(("precision", "status"), [(torch.float32, "pass"), (torch.bfloat16, "fail")])
def test_the_precision_of_the_reference_is_required(precision, status):
    for declared in (lambda x: torch.float32, lambda x: torch.promote_types(x.dtype, torch.float32)):

        def reference(x, declared=declared):
            return rotary(x, declared(x))

        assert_all(status, reference, lambda x: rotary(x, precision), normal((256, 64)), "bfloat16", BOTH)


def test_one_wrong_element_among_a_million_fails():
    def corrupted(x):
        y = functional.silu(x)
        y[700, 3] += 0.05
        return y

    table = assert_all("fail", functional.silu, corrupted, normal((1024, 1024)), "float16")
    assert "wrong in 1 of 1,048,576" in table.message[0]


def test_half_intermediates_pass_in_a_large_activation():
    def plain(gate, up):
        return gate * gate.sigmoid() * up

    inputs = normal((256, 512), (256, 512), times=3)
    assert_all("pass", lambda gate, up: functional.silu(gate) * up, plain, inputs, "float16", BOTH)


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_backward_that_recomputes_peaked_attention_passes(tokens):
    assert_all("pass", attention, fused_attention, normal(*[(tokens, 32)] * 3, times=3), "float32", BOTH)


def test_rows_that_rounding_ruins_do_not_excuse_the_others():
    def masked(x):
        mask = torch.zeros_like(x).index_fill(0, torch.arange(20), torch.finfo(x.dtype).min)
        return (x * 8 + mask).softmax(-1)

    def corrupted(x):
        return masked(x).index_fill(0, torch.tensor(50), 0)

    assert_all("fail", masked, corrupted, normal((64, 64)), "float16")


def test_small_elements_count_beside_large_ones():
    def loss(logits, forgets=False):
        total = logits.logsumexp(-1)
        return (total.detach() if forgets else total) - logits[:, 0]

    inputs = normal((4, 32_000))
    assert_all("pass", loss, in_float32(loss), inputs, "bfloat16", "backward")
    assert_all("fail", loss, in_float32(lambda x: loss(x, forgets=True)), inputs, "bfloat16", "backward")


ITSELF = {
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, alpha=-1), normal((5, 7), (5, 9), (9, 7))),
    "adaptive_max_pool2d": (lambda x: functional.adaptive_max_pool2d(x, 3), normal((2, 3, 9, 9))),
    "sgn": (torch.sgn, normal(20)),
    "empty layer_norm": (lambda x: functional.layer_norm(x, [8]), normal((0, 8))),
    "layer_norm of one element": (lambda x, w: functional.layer_norm(x, [1], w), normal((99, 1), 1)),
    "a truncated quotient": (lambda a, b: a.div(b, rounding_mode="trunc") * 1.5, normal(500, 500)),
    "fft": (lambda x: torch.fft.rfft(x.float()), normal((3, 100))),
    "in place": (lambda x: x.clone().mul_(3).sin_(), normal(50)),
    "a matmul and a comparison": (lambda a, b: (a @ b).relu(), normal((64, 32), (32, 64))),
}


@pytest.mark.parametrize("name", ITSELF)
def test_an_operator_passes_against_itself(name):
    operator, inputs = ITSELF[name]
    assert_all("pass", operator, operator, inputs, direction=BOTH)


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.02, "fail")])
def test_numpy_and_complex_references_work(factor, status):
    kernel = in_float32(lambda x: x.tanh().cumsum(-1) * factor)
    assert_all(status, lambda x: np.tanh(x.numpy()).cumsum(-1), kernel, normal((40, 30)))

    def inputs():
        return torch.randn(40, dtype=torch.complex64)

    assert_all(status, lambda z: z.exp() * z, lambda z: z * factor / (-z).exp(), inputs, "float32", BOTH)


def test_a_check_that_could_not_fail_is_inconclusive():
    def cancelling(x):
        return (x + 1000) - 1000

    table = rows(cancelling, in_float32(cancelling), normal(8, times=0.1), ["float32", "bfloat16"])
    assert table.status.tolist() == ["pass", "inconclusive"]
    assert "zeros would also have been accepted" in table.message[1]


def test_a_result_that_is_zero_by_cancellation_can_pass():
    assert_all("pass", *[lambda x: x.softmax(-1).sum(-1)] * 2, normal((4, 9)), direction="backward")


@pytest.mark.parametrize("seed", range(12))
def test_a_correctly_rounded_result_never_fails_and_the_ratio_tells_the_status(seed):
    rng = np.random.default_rng(seed)
    steps = [
        torch.sin,
        torch.exp,
        torch.square,
        lambda x: x.cumsum(-1),
        lambda x: x.softmax(0),
        lambda x: x / 3,
    ]
    chosen = [steps[number] for number in rng.integers(len(steps), size=3)]
    inputs = normal(rng.integers(1, 20, size=2).tolist(), times=10.0 ** rng.integers(-6, 1))

    def reference(x):
        for step in chosen:
            x = step(x)
        return x

    right = rows(reference, lambda x: reference(x.double()).to(x.dtype), inputs)
    assert set(right.status) <= {"pass", "inconclusive"} and (right.ratio <= 1).all()
    wrong = rows(reference, lambda x: (reference(x.double()) * 1.02 + 1e-3).to(x.dtype), inputs)
    assert ((wrong.ratio > 1) == (wrong.status == "fail")).all() and "fail" in set(wrong.status)
