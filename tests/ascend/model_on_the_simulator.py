"""`sweep_model` and `precision` on the simulated NPU: correct kernels pass, and the device's faults are found."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import nbpkg
from tests.ascend import simulator
from tests.ascend.simulator.registry import kernel
from tests.model_check.sweep.other_forms import Applying

npu = torch.ops.npu
kernel("npu_mystery(Tensor self) -> Tensor")(torch.cos)
X = torch.randn(4, 3, 10, 10, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(4, 8, 8, 8, generator=torch.Generator().manual_seed(2))
WEIGHT = torch.randn(8, 8, generator=torch.Generator().manual_seed(1))


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), layer if isinstance(layer, nn.Module) else Applying(layer))


def loss(y):
    return (y.float() * torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.device)).sum()


def swept(model, **options):
    return nbpkg.sweep_model(model, X, loss=loss, device="npu", progress=False, **options)


def checked(model, **options):
    return nbpkg.precision(model, X, loss=loss, device="npu", **options)


def statuses(result, operator):
    return result.table.status[result.table.operator.str.contains(operator)].tolist()


@pytest.fixture
def spoil(monkeypatch):
    def plant(operator, change):
        def on_the_card(func, args, kwargs):
            result = run(func, args, kwargs)
            return tree_map_only(simulator.NpuTensor, change, result) if str(func) == operator else result

        run = simulator.run
        monkeypatch.setattr(simulator, "run", on_the_card)

    return plant


def _attention(x):
    hidden = torch.arange(8, device=x.device) < 6
    return functional.scaled_dot_product_attention(x, x.cos(), x.sin(), hidden.expand(8, 8))


# The layer, its forward operator, its backward operator, and whether `precision` can run it on the CPU.
BACKWARDS = {
    "batch norm": (lambda: nn.BatchNorm2d(8), "aten.native_batch_norm", "aten.native_batch_norm_backward", True),
    "max pooling": (
        lambda: nn.MaxPool2d(3, 2), "aten.max_pool2d_with_indices", "aten.max_pool2d_with_indices_backward", True,
    ),
    "log_sigmoid": (nn.LogSigmoid, "aten.log_sigmoid_forward", "aten.log_sigmoid_backward", True),
    "projection": (lambda: nn.Linear(8, 5, bias=False), "aten.matmul", "aten.matmul_backward", True),
    "gather": (
        lambda: lambda x: x.gather(3, torch.arange(4, device=x.device).expand(4, 8, 8, 4)),
        "aten.gather", "npu.npu_gather_backward", True,
    ),
    "attention": (lambda: _attention, "npu.npu_fusion_attention_v3", "npu.npu_fusion_attention_grad_v3", True),
    "dropout": (lambda: nn.Dropout(0.3), "aten.native_dropout", "aten.native_dropout_backward", False),
    "swiglu": (lambda: npu.npu_swiglu, "npu.npu_swiglu", "npu.npu_swiglu_backward", False),
    "rms_norm": (
        lambda: lambda x: npu.npu_rms_norm(x, WEIGHT[0].to(x))[0],
        "npu.npu_rms_norm", "npu.npu_rms_norm_backward", False,
    ),
}  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_backward_is_judged_with_its_own_forward(spoil, name, dtype):
    layer, forward, backward, has_cpu_form = BACKWARDS[name]
    result = swept(around(layer()), dtype=dtype)
    rows = result.table[
        (result.table.operator == f"{forward}.default") & (result.table.direction == "backward")
    ]
    assert result.ok and rows.status.tolist() == ["pass"], result
    assert not has_cpu_form or checked(around(layer()), dtype=dtype).ok

    spoil(f"{backward}.default", lambda gradient: gradient * 1.05)
    failures = swept(around(layer()), dtype=dtype).failures
    assert failures[["operator", "module", "direction"]].to_numpy().tolist() == [
        [f"{forward}.default", "1", "backward"]
    ]
    if has_cpu_form:
        assert checked(around(layer()), dtype=dtype).first_failure[["module", "direction"]].tolist() == [
            "1",
            "backward",
        ]


def test_a_formula_of_the_devices_own_is_judged_though_each_of_its_operators_is_right():
    class Derivative(torch.autograd.Function):
        error = 0

        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                ctx.y = x.tanh()
            return ctx.y.clone()

        backward = staticmethod(lambda ctx, gradient: gradient * (1 - ctx.y**2) * (1 + Derivative.error))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh", Derivative.apply, "AutogradPrivateUse1")
        assert swept(around(nn.Tanh())).ok
        Derivative.error = 0.05
        assert swept(around(nn.Tanh())).failures[["operator", "direction"]].to_numpy().tolist() == [
            ["tanh", "backward"]
        ]


@pytest.mark.parametrize("part", [..., (slice(None), slice(2, None))], ids=["whole", "view"])
def test_so_is_its_formula_for_an_operator_that_works_in_place(part):
    factor = 1

    def forward(ctx, x):
        with torch._C._AutoDispatchBelowAutograd():
            x.sigmoid_()
        ctx.mark_dirty(x)
        ctx.y = x.detach().clone()
        return x

    derivative = simulator.registry._hidden_function(
        "Sigmoid", forward, lambda ctx, g: g * ctx.y * (1 - ctx.y) * factor
    )
    model = around(lambda x: (x * 1)[part].sigmoid_())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sigmoid_", derivative, "AutogradPrivateUse1")
        assert swept(model).ok
        factor = 0.95
        assert swept(model).failures.operator.tolist() == ["aten.sigmoid_.default"]


def test_writing_to_a_view_does_not_hang():
    assert swept(around(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)))).ok


@pytest.mark.parametrize("factor", [0.95, 1.05])
@pytest.mark.parametrize(
    "layer", [lambda: nn.BatchNorm2d(8), lambda: nn.LayerNorm(8), lambda: nn.GroupNorm(2, 8)]
)
def test_a_norms_parameters_get_no_allowance_for_a_wrong_factor(spoil, layer, factor):
    def run():
        return nbpkg.precision(
            around(layer()), X, loss=lambda y: (y * NOISE.to(y)).sum(), dtype="bfloat16", device="npu"
        )

    assert run().ok
    for name in ("batch", "layer", "group"):
        spoil(
            f"aten.native_{name}_norm_backward.default",
            lambda each: each * factor if each.ndim == 1 else each,
        )
    assert run().first_failure[["module", "direction"]].tolist() == ["1", "backward"]


def test_outputs_that_were_not_asked_for_are_not_judged(spoil):
    """The first convolution's input needs no gradient, and the device returns one all the same."""
    assert statuses(swept(around(nn.Identity())), "convolution_backward") == ["pass"]
    spoil("aten.convolution_backward.default", lambda gradient: gradient * 1.05)
    assert swept(around(nn.Identity())).failures.operator.tolist() == ["aten.convolution_backward.default"]


@pytest.mark.parametrize("name", ["_softmax", "_log_softmax"])
def test_softmax_from_half_to_float(spoil, name):
    model = around(lambda x: getattr(torch, name)(x.half(), -1, True))
    assert statuses(swept(model), "softmax") == ["pass", "pass"]
    spoil(f"aten.{name}.default", lambda y: y * 1.001)
    assert swept(model).failures.operator.tolist() == [f"aten.{name}.default"]


def test_cudnns_batch_norm(monkeypatch, spoil):
    """It has no CPU kernel, and a workspace. The simulator stands for a GPU here."""
    aten, kernels = torch.ops.aten, simulator.registry.KERNELS

    def backward(x, grad, weight, running_mean, running_var, mean, rstd, eps, workspace):
        return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, rstd, True, eps, [True] * 3)

    workspace = torch.empty(0, dtype=torch.uint8)
    monkeypatch.setitem(
        kernels, aten.cudnn_batch_norm.default, lambda *a: (*aten.native_batch_norm(*a), workspace)
    )
    monkeypatch.setitem(kernels, aten.cudnn_batch_norm_backward.default, backward)
    model = around(lambda x: torch.cudnn_batch_norm(x, *WEIGHT[:4].abs().to(x.device), True, 0.1, 1e-5)[0])
    assert statuses(swept(model), "batch_norm") == ["pass", "pass"]
    spoil("aten.cudnn_batch_norm_backward.default", lambda gradient: gradient * 1.05)
    assert swept(model).failures.operator.tolist() == ["aten.cudnn_batch_norm.default"]


def test_an_operator_with_no_reference_is_named():
    result = swept(nn.Sequential(Applying(npu.npu_mystery), nn.Linear(10, 2)))
    assert "npu.npu_mystery could not be judged" in repr(result) and not result.ok


def test_an_exact_gelu_fails_with_its_cause():
    for result in (swept(around(nn.GELU())), checked(around(nn.GELU()))):
        assert not result.ok and "GELU with tanh" in repr(result) and "npu_gelu" in repr(result)
    assert checked(around(nn.GELU("tanh"))).ok and swept(around(npu.npu_gelu)).ok


@pytest.fixture
def settings():
    matmul, conv = torch.npu.matmul, torch.npu.conv
    before = matmul.allow_hf32, matmul.cube_math_type, conv.allow_hf32
    yield
    matmul.allow_hf32, matmul.cube_math_type, conv.allow_hf32 = before


@pytest.mark.parametrize(
    ("switch_on", "formats"),
    [
        ("", ["hf32"]),
        ("torch.npu.matmul.allow_hf32 = True", ["hf32", "hf32"]),
        ("torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_HF32", ["hf32", "hf32"]),
        ("torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_FP16", ["float16", "hf32"]),
    ],
)
def test_hf32_is_allowed_for_and_named_with_the_line_that_switches_it_off(
    settings, tmp_path, switch_on, formats
):
    exec(switch_on)
    model = around(nn.Linear(8, 8))
    for result in (swept(model), checked(model)):
        saved = nbpkg.load(result.save(tmp_path / f"{type(result).__name__}.json"))
        found = saved.meta["reduced_precision"]
        assert saved.ok and [each["format"] for each in found] == formats
        assert all(each["switch_off"] in repr(saved) for each in found)
    for each in found:
        exec(each["switch_off"])
    for result in (swept(model), checked(model)):
        assert result.ok and result.meta["reduced_precision"] == [] and "HF32" not in repr(result)


@pytest.mark.parametrize(
    ("operator", "module"), [("aten.convolution.default", "0"), ("aten.matmul.default", "1")]
)
def test_hf32_where_the_settings_forbid_it_fails(settings, spoil, operator, module):
    torch.npu.conv.allow_hf32 = module != "0"
    spoil(operator, lambda y: y.half().float())
    model = around(nn.Linear(8, 8, bias=False))
    assert (
        swept(model).failures.operator.tolist() == [operator]
        and checked(model).first_failure.module == module
    )


def test_hf32_excuses_no_fault(spoil):
    spoil("aten.convolution.default", lambda y: y * 1.01)
    assert swept(around(nn.Identity())).failures.operator.tolist() == ["aten.convolution.default"]
    assert checked(around(nn.Identity())).first_failure.module == "0"


def test_hf32_matmuls_in_a_llama_with_its_rotary_angles(settings):
    torch.npu.matmul.allow_hf32 = True
    model, inputs = nbpkg.example("llama", num_hidden_layers=1, hidden_size=32, vocab_size=64, seq_length=128)
    assert nbpkg.sweep_model(model, inputs, device="npu", progress=False).ok
    assert nbpkg.precision(model, inputs, device="npu").failures.empty


@pytest.mark.parametrize("fault", [lambda y: y * 0.7, torch.zeros_like], ids=["no scale", "drops all"])
def test_dropout_is_judged_given_its_mask(spoil, fault):
    spoil("aten.native_dropout.default", lambda each: fault(each) if each.is_floating_point() else each)
    assert swept(around(nn.Dropout(0.3))).failures.iloc[0][["module", "direction"]].tolist() == [
        "1",
        "forward",
    ]


def test_attention_with_dropout_is_judged_without_it(spoil):
    model = around(lambda x: functional.scaled_dot_product_attention(x, x.cos(), x.sin(), dropout_p=0.2))
    result = swept(model)
    assert result.ok and "dropout_off" in [each.code for each in result.verdict.findings]
    spoil("npu.npu_fusion_attention_grad_v3.default", lambda gradient: gradient * 1.05)
    assert swept(model).failures.direction.tolist() == ["backward"]
