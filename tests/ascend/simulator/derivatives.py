"""torch's operators whose backward is torch_npu's own. Each is an entry of derivatives.yaml."""

import torch

from tests.ascend.simulator.registry import aten, composite, derivative, kernel, npu, on_device, widened

_MEAN = 1
# torch would decompose these.
for _operator in (
    aten.kl_div.default,
    aten.l1_loss.default,
    aten.repeat_interleave.self_int,
    aten.repeat_interleave.self_Tensor,
    aten.inverse.default,
    aten.linalg_cholesky.default,
    aten.cdist.default,
):
    on_device(_operator)


@kernel("_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor")
@kernel("_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor")
def _(x, dtype):
    """Cast.cpp. In torch_npu 2.7.1 every `.to(dtype)` comes here. In 2.13 that is `_to_copy`, as on the CPU."""
    return x.to(dtype, copy=True)


@derivative(npu._npu_dtype_cast.default, "self", saves="")
def _(call, grad):
    return npu._npu_dtype_cast_backward(grad, call.input_dtype)


@composite(aten.softmax.int)
def softmax(x, dim, dtype=None):
    """Softmax.cpp"""
    return aten._softmax(x if dtype in (None, x.dtype) else npu._npu_dtype_cast(x, dtype), dim, False)


@kernel(
    "npu_gather_backward(Tensor grad, SymInt[] self_size, int dim, Tensor index, bool sparse_grad) -> Tensor"
)
def _(grad, shape, dim, index, sparse_grad):
    """GatherBackward.cpp"""
    return grad.new_zeros(shape).scatter_add_(dim, index, grad)


@derivative(aten.gather.default, "self", saves="index")
def _(call, grad):
    return npu.npu_gather_backward(grad, call.input_shape, call.dim, call.index, call.sparse_grad)


@kernel(
    "repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, int? dim=None) -> Tensor",
    "repeat_interleave_backward_tensor(Tensor grad, Tensor self, Tensor repeats, int? dim=None) -> Tensor",
)
def _(grad, x, repeats, dim=None):
    """RepeatInterleaveBackward.cpp"""
    shape, dim = ([x.numel()], 0) if dim is None else (x.shape, dim)
    sources = torch.arange(shape[dim]).repeat_interleave(repeats)
    return torch.zeros(shape).index_add_(dim, sources, grad.float()).view(x.shape).to(grad.dtype)


@derivative(aten.repeat_interleave.self_int, "self", saves="self")
def _(call, grad):
    return npu.repeat_interleave_backward_int(grad, call.self, call.repeats, call.dim)


@derivative(aten.repeat_interleave.self_Tensor, "self", saves="self repeats")
def _(call, grad):
    return npu.repeat_interleave_backward_tensor(grad, call.self, call.repeats, call.dim)


def _loss_gradient(slope, grad, reduction):
    return slope * grad.float() / (slope.numel() if reduction == _MEAN else 1)


@kernel("l1_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor")
def _(grad, x, target, reduction):
    return _loss_gradient((x - target).sign(), grad, reduction).to(torch.result_type(x, target))


@derivative(aten.l1_loss.default, "self target", saves="self target")
def _(call, grad):
    arguments = (grad, call.self, call.target, call.reduction)
    return (
        npu.l1_loss_backward(*arguments) if call.needs[0] else None,
        npu.l1_loss_backward(*arguments) * -1 if call.needs[1] else None,
    )


_KL = (
    "(Tensor grad_output, Tensor self, Tensor target, int reduction=Mean, *, bool log_target=False) -> Tensor"
)


@kernel(f"kl_div_backward{_KL}")
def _(grad, x, target, reduction=_MEAN, log_target=False):
    _, wide = torch.broadcast_tensors(x, target.float())
    slope = -wide.exp() if log_target else -wide
    return _loss_gradient(slope, grad, reduction).sum_to_size(x.shape).to(x.dtype)


@kernel(f"kl_div_target_backward{_KL}")
def _(grad, x, target, reduction=_MEAN, log_target=False):
    x, wide = widened(x, target)
    slope = wide.exp() * (wide + 1 - x) if log_target else wide.log() + 1 - x
    return _loss_gradient(slope, grad, reduction).sum_to_size(target.shape).to(target.dtype)


@derivative(aten.kl_div.default, "self target", saves="self target")
def _(call, grad):
    return [
        backward(grad, call.self, call.target, call.reduction, log_target=call.log_target) if needed else None
        for backward, needed in zip(
            (npu.kl_div_backward, npu.kl_div_target_backward), call.needs, strict=True
        )
    ]


@kernel(
    "npu_binary_cross_entropy_with_logits_backward(Tensor grad_output, Tensor self, Tensor target, "
    "Tensor? weight_opt, Tensor? pos_weight_opt, int reduction) -> Tensor"
)
def _(grad, x, target, weight, pos_weight, reduction):
    positive = target.float() * (1 if pos_weight is None else pos_weight)
    slope = ((positive + 1 - target.float()) * x.float().sigmoid() - positive) * (
        1 if weight is None else weight
    )
    return _loss_gradient(slope, grad, reduction).to(target.dtype)


# The target gets no gradient, though on the CPU it does.
@derivative(aten.binary_cross_entropy_with_logits.default, "self", saves="self target weight pos_weight")
def _(call, grad):
    return npu.npu_binary_cross_entropy_with_logits_backward(
        grad, call.self, call.target, call.weight, call.pos_weight, call.reduction
    )


@derivative(aten.inverse.default, "self", saves="result0")
def _(call, grad):
    return -(call.result0.mH @ (grad @ call.result0.mH))


@derivative(aten.linalg_cholesky.default, "self", saves="result0")
def _(call, grad):
    lower, grad = (call.result0.mH, grad.mH) if call.upper else (call.result0, grad)
    middle = (lower.mH @ grad).tril()
    middle = (middle + middle.tril(-1).mH) / 2
    middle = torch.linalg.solve_triangular(lower.mH, middle, upper=True)
    return torch.linalg.solve_triangular(lower, middle, upper=False, left=False)


@derivative(aten.cdist.default, "x1 x2", saves="x1 x2 result0")
def _(call, grad):
    transposed = (grad.mT.contiguous(), call.x2, call.x1, call.p, call.result0.mT.contiguous())
    return (
        aten._cdist_backward(grad, call.x1, call.x2, call.p, call.result0) if call.needs[0] else None,
        aten._cdist_backward(*transposed) if call.needs[1] else None,
    )
