"""The operators of training: their references are right, and their grids tell correct kernels from broken ones.

Each test runs a few cases of an acceptance grid. `python -m tests.benchmarks.operators` runs them all.
"""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from nbpkg.kernels.checking.sample import make_arguments
from nbpkg.kernels.kernel import find_kernel
from tests.kernels.ops.suspects import OPERATORS
from tests.kernels.ops.suspects.parts import DTYPES
from tests.kernels.ops.trials import acceptance_cases, first_failure, sweep

pytestmark = pytest.mark.slow

BOTH = {"dtype": DTYPES, "direction": ["forward", "backward"]}
# For each operator an awkward small case, and one of a real length.
SMALL_GRIDS = {
    "rms_norm": [{"hidden": 129, "values": "large", "layout": "padded"}, {"hidden": 4096}],
    "swiglu": [{"hidden": 7, "values": "large", "layout": "strided"}, {"tokens": 2, "hidden": 11_008}],
    "rotary": [
        {"pairs": "interleaved", "positions": "per_sample"},
        {"heads": 1, "tokens": 4099, "head_dim": 2},
    ],
    "attention": [
        {"group": 3, "cached": 5, "padding": "left"},
        {"batch": 1, "kv_heads": 1, "tokens": 8, "cached": 1024},
    ],
    "cross_entropy": [
        {"ignored": "class_0", "label_smoothing": 0.1, "logits": "spread"},
        {"tokens": 2, "vocabulary": 32_000, "reduction": "none"},
    ],
    "multi_scale_deformable_attn": [
        {"locations": "beyond"},
        {"locations": "infinite", "layout": "huge_stride"},
        {"heads": 1, "height": 58, "width": 100},
    ],
}


def suspects(kind):
    return [(operator, name) for operator, module in OPERATORS.items() for name in getattr(module, kind)]


@pytest.mark.parametrize(("operator", "fault"), suspects("BROKEN"))
def test_a_broken_kernel_is_caught_in_each_dtype(operator, fault):
    broken = OPERATORS[operator].BROKEN[fault]
    for dtype in broken.dtypes:
        cases = acceptance_cases(operator, dtype=dtype, **broken.shows)
        assert first_failure(operator, broken.function, cases), dtype


@pytest.mark.parametrize(
    ("operator", "style"), [*suspects("CORRECT"), *((name, "torch") for name in OPERATORS)]
)
def test_a_correct_kernel_passes(operator, style):
    implementation = OPERATORS[operator].CORRECT.get(style, style)
    result = sweep(operator, implementation, [grid | BOTH for grid in SMALL_GRIDS[operator]])
    assert set(result.table.status) == {"pass"}, result


def llamas_rms_norm(x, weight, eps):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return torch.func.functional_call(LlamaRMSNorm(len(weight), eps), {"weight": weight}, x)


def swiglu_by_glu(x):
    gate, up = x.chunk(2, -1)
    return functional.glu(torch.cat([up, gate], -1)) * gate


def transformers_rotary(x, cos, sin, interleaved):
    from transformers.models.cohere.modeling_cohere import apply_rotary_pos_emb as in_neighbours
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as in_halves

    return (in_neighbours if interleaved else in_halves)(x, x, cos[:, 0], sin[:, 0])[0]


def attention_without_the_padding(query, key, value, key_mask, causal, scale):
    """Cuts each query's keys out, so that torch needs no mask."""
    output = torch.zeros_like(query)
    queries, keys = query.shape[2], key.shape[2]
    if key_mask is None:
        mask = causal_lower_right(queries, keys) if causal else None
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    for sample, kept in enumerate(key_mask):
        for token in range(queries):
            seen = kept[: keys - queries + token + 1 if causal else keys].nonzero()[:, 0]
            if len(seen):
                operands = query[sample, :, [token]], key[sample][:, seen], value[sample][:, seen]
                found = functional.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True)
                output[sample, :, token] = found[:, 0]
    return output


def transformers_deformable_attention(value, shapes, starts, locations, weights):
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    far = locations.nan_to_num(posinf=100, neginf=-100)  # mmcv's kernel skips these, and this one gives NaN
    return MultiScaleDeformableAttention()(value, shapes, shapes.tolist(), starts, far, weights, 64)


THIRD_PARTY = {
    "rms_norm": llamas_rms_norm,
    "swiglu": swiglu_by_glu,
    "rotary": transformers_rotary,
    "attention": attention_without_the_padding,
    "cross_entropy": functional.cross_entropy,
    "multi_scale_deformable_attn": transformers_deformable_attention,
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_reference_agrees_with_a_third_party_implementation(operator):
    kernel = find_kernel(operator)
    torch.manual_seed(0)
    for case in acceptance_cases(operator, dtype="float32", direction="forward", layout="contiguous"):
        if case.get("tokens", 0) < 1000:
            arguments = make_arguments(kernel, case)
            ours, theirs = arguments.call(kernel.reference), arguments.call(THIRD_PARTY[operator])
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=str(case))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_random_location_is_never_on_a_pixels_centre(dtype):
    """There, two correct kernels may give different gradients."""
    (case,) = acceptance_cases("multi_scale_deformable_attn", width=200, dtype=dtype, direction="backward")
    torch.manual_seed(0)
    _, shapes, _, locations, _ = make_arguments(find_kernel("multi_scale_deformable_attn"), case).tensors
    pixels = locations.double() * shapes.flip(1)[:, None] - 0.5
    assert (pixels - pixels.round()).abs().min() > 1e-3


def test_an_odd_head_dim_is_refused():
    assert "must be even" in sweep("rotary", "torch", {"head_dim": 7}).table.message[0]
