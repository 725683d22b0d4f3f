"""What the CPU computes and an A2 refuses. Each row is from the list of dtypes on CANN's page for the kernel."""

import torch

from tests.ascend.simulator.registry import aten

_COMPLEX = {torch.complex64, torch.complex128}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MATMULS = "matmul mm bmm addmm baddbmm"
# The operators, their page, and the dtypes of the first argument that it does not list for an A2.
_ROWS = [
    (_MATMULS, "aclnnMatmul.md", _INTEGERS | _COMPLEX | _FLOAT8),
    ("convolution", "aclnnConvolution.md", _INTEGERS | _COMPLEX),
    ("dot", "aclnnDot.md", {torch.int16, torch.int64} | _COMPLEX),
    ("max_pool2d_with_indices", "aclnnMaxPool2dWithMask.md", _INTEGERS),
    ("gather", "aclnnGather.md", _COMPLEX),
    ("index", "aclnnIndex.md", _COMPLEX),
    ("index_put index_put_", "aclnnIndexPutImpl.md", _COMPLEX),
    ("masked_fill masked_fill_", "aclnnInplaceMaskedFillScalar.md", _COMPLEX),
    ("tanh", "aclnnTanh.md", _COMPLEX),
    ("cat", "aclnnCat.md", _FLOAT8),
]
_REFUSED = {getattr(aten, name): (page, dtypes) for names, page, dtypes in _ROWS for name in names.split()}


def check(func, tensors, kwargs):
    page, dtypes = _REFUSED.get(func._overloadpacket, (None, ()))
    if page and tensors[0].dtype in dtypes:
        raise RuntimeError(f"call {page.removesuffix('.md')} failed: not implemented for {tensors[0].dtype}")
    if func in (aten._to_copy.default, aten.copy_.default):
        ends = {x.dtype for x in tensors} | {kwargs.get("dtype") or tensors[0].dtype}
        if len(ends) > 1 and ends & _FLOAT8:
            raise RuntimeError("call aclnnCast failed: not implemented for float8")
        # torch_npu/csrc/aten/common/ToKernelNpu.cpp
        if kwargs.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
            raise RuntimeError("Only contiguous_format or preserve_format is supported.")
