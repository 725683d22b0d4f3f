"""Matmuls and convolutions, which run on the Cube unit, and the settings that lower their precision."""

from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import torch

from tests.ascend.simulator.registry import aten, by_name, derivative, kernel, on_device, unwritten

# torch_npu/npu/npu_config.py
CubeMathType = IntEnum(
    "CubeMathType", "KEEP_DTYPE ALLOW_FP32_DOWN_PRECISION USE_FP16 USE_HF32 USE_FP32_ADD", start=0
)
conv = SimpleNamespace(allow_hf32=True)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)


def hf32(x):
    """An A2 keeps 11 mantissa bits, and rounds ties away from zero (ops-nn, conv2d_v2/tests/assets/golden.py)."""
    rounded = ((x.view(torch.int32) + 0x800) & -0x1000).view(torch.float32)
    return torch.where(x.isfinite(), rounded, x)


def _operand(x, math_type):
    """What the Cube unit multiplies (aclnnMatmul.md, aclnnConvolution.md)."""
    if not x.is_floating_point():
        raise RuntimeError(f"The Cube unit is not implemented for {x.dtype}")
    if x.dtype == torch.float32 and math_type == CubeMathType.USE_FP16:
        return x.half().float()
    lowered = math_type in (CubeMathType.USE_HF32, CubeMathType.ALLOW_FP32_DOWN_PRECISION)
    return hf32(x) if x.dtype == torch.float32 and lowered else x.float()


def _matmul_type():
    """`cube_math_type` overrides `allow_hf32`, for matmuls only (op_plugin/utils/OpUtils.cpp)."""
    if matmul.cube_math_type is not None:
        return matmul.cube_math_type
    return CubeMathType.USE_HF32 if matmul.allow_hf32 else CubeMathType.KEEP_DTYPE


def _conv_type():
    return CubeMathType.USE_HF32 if conv.allow_hf32 else CubeMathType.KEEP_DTYPE


def _multiply(operator, *args, **kwargs):
    """The operands are the last two arguments. They may differ in dtype, and the result has the first argument's."""
    *added, left, right = args
    math_type = CubeMathType.KEEP_DTYPE if left.ndim == right.ndim == 1 else _matmul_type()
    operands = (_operand(x, math_type) for x in (left, right))
    return operator(*(x.float() for x in added), *operands, **kwargs).to(args[0].dtype)


def _multiply_into(operator, *args, out=None, **kwargs):
    result = _multiply(operator, *args, **kwargs)
    return args[0].copy_(result) if out is None else out.resize_(result.shape).copy_(result)


for _name in ("matmul", "mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "addbmm"):
    _operator = getattr(aten, _name)
    kernel(_operator.default)(partial(_multiply, _operator.default))
    _in_place = [getattr(aten, f"{_name}_").default] if "add" in _name else []
    kernel(_operator.out, *_in_place)(partial(_multiply_into, _operator.default))


@kernel(aten._grouped_mm.default)
def grouped_mm(left, right, *args, **kwargs):
    """torch_npu has no kernel, so torch calls `mm` for each group."""
    operands = (
        x.new_empty_strided(x.shape, x.stride()).copy_(_operand(x, _matmul_type())) for x in (left, right)
    )
    return aten._grouped_mm(*operands, *args, **kwargs)


# `matmul` arrives whole (derivatives.yaml), and so does a `linear` that torch does not turn into `addmm`.
on_device(aten.matmul.default)
on_device(aten.matmul_backward.default)
_product = partial(_multiply, aten.matmul.default)


@derivative(aten.matmul.default, "self other", saves="self other")
def _(call, grad):
    return aten.matmul_backward(grad, call.self, call.other, call.needs)


def _as_matrices(grad, left, right):
    if right.ndim == 1:
        right, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.ndim == 1:
        left, grad = left.unsqueeze(0), grad.unsqueeze(-2)
    return grad, left, right


def _is_matrix(x):
    return all(size == 1 for size in x.shape[:-2])


@kernel(aten.matmul_backward.default)
def matmul_backward(grad, self, other, mask):
    """A matrix's gradient is summed over the batch. Any other keeps the broadcast shape, and autograd sums it.

    MatmulBackward.cpp
    """
    grad, left, right = _as_matrices(grad, self, other)
    first = second = None
    if mask[0] and _is_matrix(left) and right.ndim > 2:
        first = _product(grad.movedim(-2, 0).flatten(1), right.mT.flatten(0, -2)).reshape(self.shape)
    elif mask[0]:
        first = _product(grad, right.mT)
    if mask[1] and _is_matrix(right) and left.ndim > 2:
        second = _product(left.flatten(0, -2).mT, grad.flatten(0, -2)).reshape(other.shape)
    elif mask[1]:
        second = _product(left.mT, grad)
        second = second.squeeze(-1) if other.ndim == 1 else second
    return first, second


@kernel(aten.convolution.default)
def convolution(x, weight, bias, *options):
    operands = (_operand(each, _conv_type()) for each in (x, weight))
    return aten.convolution(*operands, bias if bias is None else bias.float(), *options).to(x.dtype)


@kernel(aten.convolution_backward.default)
def convolution_backward(*args):
    """All three outputs are allocated whatever the mask, as before CANN 8.5.1 (ConvolutionBackward.cpp)."""
    call = SimpleNamespace(**by_name(aten.convolution_backward.default, args, {}))
    operands = (_operand(each, _conv_type()) for each in args[:3])
    found = aten.convolution_backward(*operands, *args[3:])[:2]
    bias = call.grad_output.float().transpose(0, 1).flatten(1).sum(1)  # no matmul, so no HF32
    shapes = (call.input.shape, call.weight.shape, bias.shape)
    return tuple(
        each.to(call.input.dtype) if wanted else unwritten(shape, call.input.dtype)
        for each, shape, wanted in zip((*found, bias), shapes, call.output_mask, strict=True)
    )
