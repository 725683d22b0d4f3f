"""torch_npu's fused operators, other than attention. Their backwards are those of derivatives.yaml."""

import torch
from torch.nn import functional

from tests.ascend.simulator.registry import aten, derivative, kernel, npu, widened


@kernel("npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
def _(x, approximate="none"):
    """Unlike `gelu`, it obeys `approximate` (op_plugin_functions.yaml)."""
    return aten.gelu(x, approximate=approximate)


kernel("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")(
    aten.gelu_backward
)


@derivative(npu.npu_gelu.default, "self", saves="self")
def _(call, grad):
    return npu.npu_gelu_backward(grad, call.self, approximate=call.approximate)


@kernel("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def _(x, gamma, epsilon=1e-6):
    """It also returns 1/RMS, in float32 (RmsNorm.cpp)."""
    rstd = (x.float().square().mean(list(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


@kernel("npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def _(grad, x, gamma, rstd):
    """The weight's gradient is float32 (RmsNormBackward.cpp)."""
    normed, scaled = x * rstd, grad.float() * gamma
    along = (scaled * normed).mean(list(range(-gamma.ndim, 0)), keepdim=True)
    return ((scaled - normed * along) * rstd).to(x.dtype), (grad * normed).sum_to_size(gamma.shape)


@derivative(npu.npu_rms_norm.default, "self gamma", saves="self gamma result1")
def _(call, grad):
    return npu.npu_rms_norm_backward(grad, call.self, call.gamma, call.result1)


@kernel("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def _(x, dim=-1):
    gate, up = x.float().chunk(2, dim)
    return (functional.silu(gate) * up).to(x.dtype)


@kernel("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def _(grad, x, dim=-1):
    gate, up = x.float().chunk(2, dim)
    return torch.cat([aten.silu_backward(grad * up, gate), grad * functional.silu(gate)], dim).to(x.dtype)


@derivative(npu.npu_swiglu.default, "self", saves="self")
def _(call, grad):
    return npu.npu_swiglu_backward(grad, call.self, call.dim)


def _turned(x, mode):
    shape, dim = {"half": ((2, -1), -2), "interleave": ((-1, 2), -1)}[mode]
    first, second = x.unflatten(-1, shape).unbind(dim)
    return torch.stack([-second, first], dim).flatten(-2)


@kernel(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor"
)
def _(x, cos, sin, mode="half"):
    """The tables are first cast to the input's dtype (RotaryMul.cpp)."""
    wide, cos, sin = widened(x, cos.to(x.dtype), sin.to(x.dtype))
    return (wide * cos + _turned(wide, mode) * sin).to(x.dtype)


@kernel(
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') "
    "-> (Tensor, Tensor, Tensor)"
)
def _(grad, x, cos, sin, mode="half"):
    """RotaryMulBackward.cpp. Not simulated: it leaves the tables' gradients unwritten if neither needs one."""
    grad, wide, cos, sin = widened(grad, x, cos.to(x.dtype), sin.to(x.dtype))
    tables = (grad * wide).sum_to_size(cos.shape), (grad * _turned(wide, mode)).sum_to_size(sin.shape)
    return tuple(each.to(x.dtype) for each in (grad * cos - _turned(grad * sin, mode), *tables))


@derivative(npu.npu_rotary_mul.default, "self r1 r2", saves="self r1 r2")
def _(call, grad):
    return npu.npu_rotary_mul_backward(grad, call.self, call.r1, call.r2, call.rotary_mode)


_OPTIONS = (
    "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
    "float lse_square_scale_for_zloss=0.0"
)


@kernel(
    f"npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, {_OPTIONS}, bool return_zloss=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def _(x, target, weight=None, reduction="mean", ignore_index=-100, smoothing=0.0):
    """A reduced loss has the shape [1]. Log-probabilities are kept in the input's dtype (op_plugin_functions.yaml)."""
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    loss = functional.cross_entropy(x.float(), target, weight, **options)
    return loss.reshape(-1).to(x.dtype), x.log_softmax(-1), x.new_empty(0), x.new_empty(0)


@kernel(
    "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, Tensor? weight=None, "
    f"Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, {_OPTIONS}) -> Tensor"
)
def _(
    grad, log_prob, target, weight=None, _=None, __=None, reduction="mean", ignore_index=-100, smoothing=0.0
):
    classes, counted = log_prob.shape[1], target != ignore_index
    hits = functional.one_hot(target * counted, classes) * counted[:, None]
    weight = torch.ones(classes) if weight is None else weight
    wanted = (hits * (1 - smoothing) + counted[:, None] * smoothing / classes) * weight
    slope = log_prob.float().exp() * wanted.sum(1, keepdim=True) - wanted
    total = (hits * weight).sum() if reduction == "mean" else 1
    return torch.where(counted[:, None], slope * grad.float().view(-1, 1) / total, 0).to(grad.dtype)


@derivative(npu.npu_cross_entropy_loss.default, "input", saves="target weight result1 result3")
def _(call, grad):
    options = (call.reduction, call.ignore_index, call.label_smoothing)
    return npu.npu_cross_entropy_loss_backward(
        grad, call.result1, call.target, call.weight, None, call.result3, *options
    )
