"""What the training operators ask of torch_npu and mx_driving: against the wheels, and against stand-ins.

The stand-ins follow the vendor's manual, on the CPU. They show what a call means, not an NPU's numbers.
"""

import ast
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from nbpkg.kernels.kernel import default_backend, find_kernel
from nbpkg.kernels.ops import common
from tests.ascend.test_contract import assert_binds, both_versions, defined, read, uses
from tests.kernels.ops.suspects.multi_scale_deformable_attn import corner_by_corner
from tests.kernels.ops.trials import sweep

DEFORMABLE = "multi_scale_deformable_attn"
# What each argument that we pass by position must be to the vendor.
POSITIONAL = {
    "rms_norm": {"x": "self", "weight": "gamma"},
    "swiglu": {"x": "self"},
    "rotary": {"x": "self", "cos": "r1", "sin": "r2"},
    "attention": {
        "query": "query",
        "key": "key",
        "value": "value",
        "heads": "head_num",
        "'BNSD'": "input_layout",
    },
    "cross_entropy": {"logits": "input", "target": "target"},
}
POSITIONAL_IN_A_GPT = {
    "npu_rotary_mul": {"rotated.contiguous()": "self", "cos": "r1", "sin": "r2"},
    "npu_fusion_attention": {
        "query": "query",
        "key": "key",
        "value": "value",
        "heads": "head_num",
        "'SBH'": "input_layout",
    },
}


def the_call(operator):
    ((name, call),) = uses("module", f"kernels/ops/{operator}.py")
    return name, call


@both_versions
@pytest.mark.parametrize("operator", POSITIONAL)
def test_a_call_fits_torch_npus_schema(version, operator):
    assert_fits_schema(version, *the_call(operator), POSITIONAL[operator])


@both_versions
def test_the_calls_of_a_profiled_script_fit_too(version):
    calls = dict(uses("module", "planning/fused.py"))
    assert calls.keys() == POSITIONAL_IN_A_GPT.keys()
    for name, call in calls.items():
        assert_fits_schema(version, name, call, POSITIONAL_IN_A_GPT[name])


@both_versions
def test_the_timed_update_fits_torch_npus_schema(version):
    ((name, call),) = uses(r"torch\.ops\.aten", "profiling/collectives.py")
    declared = read(version, r".*/npu_native_functions_by_codegen\.yaml").decode()
    schema = torch._C.parse_schema(re.search(rf"func: ({name}\(.*)", declared)[1])
    needed = [argument for argument in schema.arguments if not argument.has_default_value()]
    assert len(call.args) == sum(not argument.kwarg_only for argument in needed)
    assert {keyword.arg for keyword in call.keywords} == {each.name for each in needed if each.kwarg_only}


def assert_fits_schema(version, name, call, positional):
    declared = read(version, r".*/npu_native_functions_by_codegen\.yaml").decode()
    schema = torch._C.parse_schema(re.search(rf"func: ({name}\(.*)", declared)[1])
    names = [argument.name for argument in schema.arguments]
    assert dict(zip(map(ast.unparse, call.args), names, strict=False)) == positional
    assert all(argument.has_default_value() for argument in schema.arguments[len(call.args) :])
    assert {keyword.arg for keyword in call.keywords} <= set(names[len(call.args) :])
    assert (len(schema.returns) > 1) == (name not in ("npu_swiglu", "npu_rotary_mul"))
    assert re.search(rf"func: {name}_(backward|grad)\(", declared)
    assert f"torch_npu.{name} = torch.ops.npu.{name}\n" in read(version, r".*/utils/custom_ops\.py").decode()
    wrappers = defined(version, r"torch_npu/onnx/wrapper_onnx_ops\.py")  # these replace the operators
    if wrapper := wrappers.get(f"_wrapper_{name}"):
        assert_binds(call, wrapper)


@both_versions
@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("npu_rotary_mul", ["interleave", "D<896", "B,N<1000", "B*N<1000", "BNSD:11SD、B1SD", "BNSD:11SD;"]),
        ("npu_rotary_mul", ["SBND:S11D"]),
        ("npu_fusion_attention", ["2:leftUpCausal", "SBH"]),
        ("npu_fusion_attention", ["3:rightDownCausal", "1:allMask", "2048*2048", "1~256", "1~768", "1~1M"]),
        ("npu_cross_entropy_loss", ["(0,200000]", "[0,C)", "[0.0,1.0)", "shape为[1]"]),
    ],
)
def test_the_limits_are_the_manuals(version, name, phrases):
    manual = read(version, r"torch_npu/_op_plugin_docs\.py").decode()
    page = re.search(rf'(?s)"{name}",\s*"""(.*?)"""', manual)[1].replace(" ", "")
    assert [phrase for phrase in phrases if phrase not in page] == []


def test_the_call_of_mx_driving():
    name, call = the_call(DEFORMABLE)
    assert f'"{name}"' in read("mx_driving", r"mx_driving/__init__\.py").decode()
    source = rf"mx_driving/ops/{name}\.py"
    assert f"{name} = MultiScaleDeformableAttnFunction.apply" in read("mx_driving", source).decode()
    forward = defined("mx_driving", source)["MultiScaleDeformableAttnFunction"].body[0]
    assert_binds(call, forward, method=True)
    for ours, theirs in zip(call.args, forward.args.args[1:], strict=True):
        assert ours.id.removesuffix("s") in theirs.arg


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return functional.rms_norm(x, gamma.shape, gamma, epsilon), None


def npu_swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return a * a.sigmoid() * b


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    assert x.ndim == r1.ndim == r2.ndim == 4
    shape, dim = {"half": ((2, -1), -2), "interleave": ((-1, 2), -1)}[rotary_mode]
    x1, x2 = x.unflatten(-1, shape).unbind(dim)
    return r1 * x + r2 * torch.stack([-x2, x1], dim).flatten(-2)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, atten_mask=None, scale=1.0, keep_prob=1.0, sparse_mode=0
):
    if input_layout == "SBH":
        groups = head_num * key.shape[2] // query.shape[2]
        split = (
            each.unflatten(2, (count, -1)).permute(1, 2, 0, 3)
            for each, count in [(query, head_num), (key, groups), (value, groups)]
        )
        output, _ = npu_fusion_attention(*split, head_num, "BNSD", atten_mask, scale, keep_prob, sparse_mode)
        return output.permute(2, 0, 1, 3).flatten(2), None
    assert query.shape[input_layout.index("N")] == head_num
    queries, keys = query.shape[2], key.shape[2]
    if sparse_mode in (2, 3):
        assert atten_mask.device == query.device
        assert torch.equal(atten_mask.cpu(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))
        shift = keys - queries if sparse_mode == 3 else 0
        atten_mask = torch.ones(queries, keys, device=query.device).tril(shift) == 0
    elif atten_mask is not None:
        assert sparse_mode == 1 and atten_mask.shape == (len(query), 1, queries, keys)
    key, value = (each.repeat_interleave(head_num // key.shape[1], 1) for each in (key, value))
    scores = scale * query @ key.mT
    scores = scores if atten_mask is None else scores.masked_fill(atten_mask, -torch.inf)
    return functional.dropout(scores.softmax(-1), 1 - keep_prob) @ value, None


def npu_cross_entropy_loss(logits, target, **options):
    return functional.cross_entropy(logits, target, **options).reshape(-1), None


@pytest.fixture
def stand_ins(monkeypatch):
    functions = [npu_rms_norm, npu_swiglu, npu_rotary_mul, npu_fusion_attention, npu_cross_entropy_loss]
    packages = {
        "torch_npu": SimpleNamespace(**{each.__name__: each for each in functions}),
        "mx_driving": SimpleNamespace(multi_scale_deformable_attn=corner_by_corner),
    }
    monkeypatch.setattr(common, "_VENDOR_DEVICE", "cpu")
    monkeypatch.setattr(common, "require", lambda name, _: packages[name])


def vendor_of(operator):
    return "mx_driving" if operator == DEFORMABLE else "torch_npu"


@pytest.mark.parametrize(
    ("operator", "grid"),
    [
        ("rms_norm", {"eps": 1e-5, "values": "small"}),
        ("swiglu", {}),
        ("rotary", [{"pairs": "interleaved"}, {"positions": "per_sample"}]),
        ("attention", {"group": 3, "cached": 5, "mask": ["causal", "full"], "padding": ["none", "right"]}),
        (
            "cross_entropy",
            {"reduction": ["mean", "sum", "none"], "ignored": "class_0", "label_smoothing": 0.1},
        ),
        (DEFORMABLE, {}),
    ],
)
def test_a_call_means_what_the_reference_does(stand_ins, operator, grid):
    result = sweep(operator, vendor_of(operator), grid)
    assert set(result.table.status) == {"pass"}, result


@pytest.mark.parametrize(
    ("operator", "case", "need"),
    [
        ("rms_norm", {"dtype": "float64"}, "float16 or float32 or bfloat16"),
        ("swiglu", {"tokens": 0}, "not empty"),
        ("swiglu", {"layout": "strided"}, "contiguous"),
        ("rotary", {"head_dim": 896}, "below 896"),
        ("rotary", {"heads": 1000, "head_dim": 2}, "fewer than 1,000"),
        ("rotary", {"heads": 500, "head_dim": 2, "pairs": "interleaved"}, "batch × heads"),
        ("rotary", {"pairs": "interleaved", "positions": "per_sample"}, "shared positions"),
        ("attention", {"head_dim": 769}, "at most 768"),
        ("attention", {"group": 129, "tokens": 2}, "256 query heads"),
        ("attention", {"padding": "left"}, "a key for each query"),
        ("cross_entropy", {"ignored": "minus_100"}, "none of −100"),
        ("cross_entropy", {"label_smoothing": 0.1, "direction": "backward"}, "no label smoothing"),
        ("cross_entropy", {"ignored": "class_0", "direction": "backward"}, "default ignore_index"),
        (DEFORMABLE, {"dtype": "bfloat16"}, "float16 or float32"),
        (DEFORMABLE, {"heads": 9}, "8 heads"),
        (DEFORMABLE, {"head_dim": 3}, "multiple of 8"),
        (DEFORMABLE, {"points": 33}, "at most 64"),
    ],
)
def test_what_the_vendor_excludes_is_unsupported(stand_ins, operator, case, need):
    table = sweep(operator, vendor_of(operator), case).table
    assert table.status[0] == "unsupported" and need in table.message[0]


def test_the_vendors_back_end_is_the_default_on_an_npu_alone(monkeypatch):
    npu, backends = SimpleNamespace(type="npu"), find_kernel("swiglu").backends
    assert "tensors on an NPU" in sweep("swiglu", "torch_npu", {}).table.message[0]
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    assert default_backend(backends, npu) == "torch_npu"
    assert default_backend(backends, torch.device("cpu")) == "torch"
    assert default_backend({"torch": None, "own": None}, npu) == "torch"
