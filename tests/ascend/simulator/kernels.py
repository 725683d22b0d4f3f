"""torch's operators that return something else on an A2 than on the CPU, or keep something else for backward."""

import math

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from tests.ascend import simulator
from tests.ascend.simulator.registry import aten, composite, kernel, on_device, unwritten, widened


@kernel(aten.gelu.default)
def gelu(x, approximate="none"):
    """tanh, whatever `approximate` says (GeluOut.cpp, aclnnGelu.md)."""
    return aten.gelu(x, approximate="tanh")


@kernel(aten.gelu_backward.default)
def gelu_backward(grad, x, approximate="none"):
    """GeluBackward.cpp"""
    return aten.gelu_backward(grad, x, approximate="tanh")


@kernel(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(x):
    """The buffer is empty (LogSigmoid.cpp)."""
    return functional.logsigmoid(x), x.new_empty(0)


@kernel(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(grad, x, buffer):
    return (grad.float() * torch.sigmoid(-x.float())).to(x.dtype)


@kernel(aten.max_pool2d_with_indices.default)
def max_pool2d_with_indices(x, *options):
    """In place of indices, an int8 mask with a row for each place in the window (MaxPool2dWithIndices.cpp).

    Unknown: what the mask's bytes mean. Here they are the indices as int32, and the rest is zero.
    """
    output, indices = aten.max_pool2d_with_indices(x, *options)
    window, blocks = options[0][0] * options[0][-1], math.ceil(math.prod(output.shape[-2:]) / 16) + 1
    mask = torch.zeros(*x.shape[:-2], window, 32 * blocks, dtype=torch.int8)
    if window > 1:  # or there is only one place to choose
        packed = indices.flatten(-2).int().contiguous().view(torch.int8)
        mask.flatten(-2)[..., : packed.shape[-1]] = packed
    return output, mask


@kernel(aten.max_pool2d_with_indices_backward.default)
def max_pool2d_with_indices_backward(grad, x, *options):
    *options, mask = options
    if mask.dtype != torch.int8:
        raise RuntimeError(f"call aclnnMaxPool2dWithMaskBackward failed: the mask is {mask.dtype}, not int8")
    if mask.shape[-2] == 1:
        indices = aten.max_pool2d_with_indices(x, *options)[1]
    else:
        packed = mask.flatten(-2)[..., : 4 * math.prod(grad.shape[-2:])]
        indices = packed.contiguous().view(torch.int32).long().view(grad.shape)
    return aten.max_pool2d_with_indices_backward(grad, x, *options, indices)


@kernel(aten.native_batch_norm.default)
def native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    """It keeps the variance where torch keeps 1/std (aclnnBatchNorm.md).

    The statistics are float32 in training. Otherwise they have a channel's length, and are not written
    (op_plugin_functions.yaml).
    """
    wide = widened(x, weight, bias, running_mean, running_var)
    output, mean, _ = aten.native_batch_norm(*wide, training, momentum, eps)
    if not training:
        return output.to(x.dtype), unwritten(x.shape[1:2], x.dtype), unwritten(x.shape[1:2], x.dtype)
    for running, updated in zip((running_mean, running_var), wide[3:], strict=True):
        if running is not updated:
            running.copy_(updated)
    return output.to(x.dtype), mean, wide[0].transpose(0, 1).flatten(1).var(1, correction=0)


@kernel(aten.native_batch_norm_backward.default)
def native_batch_norm_backward(grad, x, weight, running_mean, running_var, mean, variance, train, eps, mask):
    """The parameters' gradients are float32 (BatchNormBackward.cpp)."""
    kept = (mean, (variance + eps).rsqrt()) if train else (None, None)
    wide = widened(grad, x, weight, running_mean, running_var, *kept)
    return _first_like(x, aten.native_batch_norm_backward(*wide, train, eps, mask))


def _first_like(x, outputs):
    return outputs[0] if outputs[0] is None else outputs[0].to(x.dtype), *outputs[1:]


@kernel(aten.native_layer_norm.default)
def native_layer_norm(x, shape, weight, bias, eps):
    """The statistics are float32 (LayerNorm.cpp)."""
    return _first_like(x, aten.native_layer_norm(x.float(), shape, *widened(weight, bias), eps))


@kernel(aten.native_layer_norm_backward.default)
def native_layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, mask):
    """The parameters' gradients are float32 (LayerNormBackward.cpp)."""
    rest = widened(mean, rstd, weight, bias)
    return _first_like(x, aten.native_layer_norm_backward(*widened(grad, x), shape, *rest, mask))


@kernel(aten.native_group_norm.default)
def native_group_norm(x, weight, bias, *options):
    """The statistics have the input's dtype, whatever the weight's is (op_plugin_functions.yaml)."""
    outputs = aten.native_group_norm(*widened(x.contiguous(), weight, bias), *options)
    return tuple(each.to(x.dtype) for each in outputs)


@kernel(aten.native_group_norm_backward.default)
def native_group_norm_backward(grad, x, mean, rstd, weight, *options):
    """GroupNormBackward.cpp"""
    wide = widened(grad.contiguous(), x.contiguous(), mean, rstd, weight)
    outputs = zip(aten.native_group_norm_backward(*wide, *options), (x, weight, weight), strict=True)
    return tuple(each if each is None else each.to(like.dtype) for each, like in outputs)


def pack_bits(kept):
    """One bit for an element, in whole blocks of 128. Unknown: the order of the bits."""
    bits = functional.pad(kept.flatten(), (0, -kept.numel() % 128)).view(-1, 8)
    return (bits.long() << torch.arange(8)).sum(1).to(torch.uint8)


def _masked(x, mask, scale):
    kept = (mask[:, None] >> torch.arange(8, dtype=torch.uint8)) & 1
    return (x.float() * kept.flatten()[: x.numel()].view(x.shape) * scale).to(x.dtype)


@kernel(aten.native_dropout.default)
def native_dropout(x, p, train):
    """`dropout` comes here, as on CUDA. The mask is uint8, with a bit for each element (NativeDropout.cpp)."""
    if p in (0, 1) or train is False:
        return aten.native_dropout(x, p, train)
    mask = pack_bits(torch.rand(x.shape) >= p)
    return _masked(x, mask, 1 / (1 - p)), mask


@kernel(aten.native_dropout_backward.default)
def native_dropout_backward(grad, mask, scale):
    if scale in (0, 1):
        return grad * scale
    if mask.dtype != torch.uint8:
        raise RuntimeError(f"call aclnnDropoutDoMask failed: the mask is {mask.dtype}, not uint8")
    return _masked(grad, mask, scale)


def _softmaxes(forward, backward, has_input_dtype):
    """`half_to_float` works, as on CUDA. log_softmax's gradient then stays float32 (op_plugin_functions.yaml)."""

    @kernel(forward)
    def _(x, dim, half_to_float):
        return forward(x.float() if half_to_float else x, dim, False)

    @kernel(backward)
    def _(grad, output, dim, input_dtype):
        return backward(grad, output, dim, grad.dtype).to(input_dtype if has_input_dtype else grad.dtype)


_softmaxes(aten._softmax.default, aten._softmax_backward_data.default, True)
_softmaxes(aten._log_softmax.default, aten._log_softmax_backward_data.default, False)


@kernel(aten.nll_loss_forward.default)
def nll_loss_forward(x, target, weight, reduction, ignore_index):
    """Without a reduction, `total_weight` is not valid (aclnnNLLLoss.md). Unknown: the dtype of its sums."""
    loss, total = aten.nll_loss_forward(x.float(), target, *widened(weight), reduction, ignore_index)
    return loss.to(x.dtype), total.to(x.dtype) if reduction else unwritten((), x.dtype)


@kernel(aten.histc.default)
def histc(x, *options):
    """It takes integers too, as on CUDA (Histc.cpp, aclnnHistc.md)."""
    return aten.histc(x.double(), *options).to(x.dtype)


@composite(aten.contiguous.default)
def contiguous(x, memory_format=torch.contiguous_format):
    """There is no channels-last (torch_npu/csrc/aten/common/TensorProperties.cpp)."""
    if x.is_contiguous(memory_format=memory_format):
        return x
    if memory_format != torch.contiguous_format:
        raise RuntimeError("NPU contiguous operator only supported contiguous memory format.")
    return x.clone(memory_format=memory_format)


@composite(aten.one_hot.default)
def one_hot(x, num_classes=-1):
    """Its kernel is launched above autograd, so no dispatch mode sees it. It keeps the dtype (OneHot.cpp)."""
    with _disable_current_modes():
        return simulator.run(aten.one_hot.default, (x, num_classes), {})


kernel(aten.one_hot.default)(lambda x, num_classes: aten.one_hot(x.long(), num_classes).to(x.dtype))

# torch decomposes these unless the device has a kernel (op_plugin_functions.yaml, torchnpugen/utils.py).
for _operator in (aten.silu_backward, aten.mish_backward, aten.isfinite, aten.isclose):
    on_device(_operator.default)
