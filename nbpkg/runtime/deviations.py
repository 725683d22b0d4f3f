"""Operator calls on which an Ascend A2 or A3 deviates from torch. Taken from its sources, not from runs."""

import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from nbpkg.runtime.dispatch import arguments_by_name

DIFFERENT, UNSUPPORTED, FALLBACK, UNKNOWN = "different result", "unsupported", "cpu fallback", "unknown"
Named = Mapping[Any, Any]  # a call's arguments by name, with the defaults


@dataclass(frozen=True)
class Deviation:
    code: str
    kind: str
    operators: str  # a pattern for their names in `aten`, without an overload or the `_` of in-place forms
    applies: Callable[[Named], bool] | None  # None for every call
    text: str
    remedy: str


def _dtypes(call: Named) -> set[torch.dtype]:
    values = [
        each for value in call.values() for each in (value if type(value) in (list, tuple) else [value])
    ]
    found = (each.dtype if isinstance(each, torch.Tensor) else each for each in values)
    return {each for each in found if isinstance(each, torch.dtype)}


def _gelu_is_replaced(call: Named) -> bool:
    is_compatible = getattr(getattr(torch, "npu", None), "are_compatible_impl_enabled", None)
    return call["approximate"] == "none" and not (is_compatible and is_compatible())


def _scales(call: Named, size: Sequence[int]) -> list[float]:
    """Returns the input's size over the output's, for height and width."""
    given = zip((call["scales_h"], call["scales_w"]), size[-2:], call["output_size"], strict=True)
    return [1 / scale if scale else before / after for scale, before, after in given]


_RESIZE = "Resize in two steps, or pass `antialias=False`."
# A call gets the first that applies. Sources: .cpp files are op-plugin's, and aclnn… pages are CANN's.
DEVIATIONS = (
    Deviation(  # GeluOutKernelNpuOpApi.cpp, GeluBackwardKernelNpuOpApi.cpp, aclnnGelu
        "gelu_tanh", DIFFERENT, "gelu|gelu_backward", _gelu_is_replaced,
        "An NPU computes GELU with tanh whatever `approximate` says, which is off by up to 5e-4.",
        "Call `torch_npu.npu_gelu`, or set TORCH_NPU_USE_COMPATIBLE_IMPL=1 (torch_npu 2.7.1.post2 ignores it).",
    ),
    Deviation(  # aclnnMm, aclnnMatmul, aclnnBatchMatMul, aclnnAddmm, aclnnBaddbmm, aclnnMv, aclnnConvolution
        "integer_matmul", UNSUPPORTED, "mm|matmul|bmm|addmm|baddbmm|mv|convolution",
        lambda call: not any(each.is_floating_point or each.is_complex for each in _dtypes(call)),
        "An NPU has no integer matmul or convolution.",
        "Cast to float32, which holds integers up to 2**24.",
    ),
    Deviation(  # the same pages, and those of these operators. Arithmetic, `polar` and `sum` do take complex
        "complex", UNSUPPORTED,
        "mm|matmul|bmm|addmm|baddbmm|mv|dot|convolution(_backward)?|tanh|linalg_vector_norm|gather|index_add"
        "|index_put|masked_fill",
        lambda call: any(each.is_complex for each in _dtypes(call)),
        "An NPU has no complex kernel for this.",
        "Compute on the real and imaginary parts, from `torch.view_as_real`.",
    ),
    Deviation(  # aclnnCast, and torch_npu's CopyKernelOpApi.cpp
        "float8_cast", UNSUPPORTED, "_to_copy|copy",
        lambda call: len(_dtypes(call)) > 1 and any("float8" in str(each) for each in _dtypes(call)),
        "An A2 or A3 cannot cast to or from float8.",
        "Use bfloat16, and convert float8 weights on the CPU.",
    ),
    Deviation(  # UpsampleBicubic2dAAKernelNpuOpApi.cpp, its bilinear form, and UpsampleConstants.h
        "antialias_scale", FALLBACK, "_upsample_bi(cubic|linear)2d_aa",
        lambda call: max(_scales(call, call["self"].shape)) > 50,
        "An NPU falls back to the CPU for antialiased downscaling by more than 50 times.", _RESIZE,
    ),
    Deviation(  # UpsampleBilinear2dAABackwardKernelNpuOpApi.cpp
        "bilinear_backward_scale", FALLBACK, "_upsample_bilinear2d_aa_backward",
        lambda call: min(_scales(call, call["input_size"])) < 0.02,
        "An NPU runs this backward on the CPU when upscaling by more than 50 times.", _RESIZE,
    ),
    Deviation(  # UpsampleBicubic2dAABackwardKernelNpuOpApi.cpp
        "bicubic_backward_scale", FALLBACK, "_upsample_bicubic2d_aa_backward",
        lambda call: min(_scales(call, call["input_size"])) < 0.03 or max(call["output_size"]) > 8192,
        "An NPU runs this backward on the CPU when upscaling by more than 33 times, or for a side over 8,192.",
        _RESIZE,
    ),
    Deviation(  # StdVarCorrectionUtils.h
        "fractional_correction", FALLBACK, "(std|var)(_mean)?",
        lambda call: (call.get("correction") or 0) % 1 != 0,
        "An NPU falls back to the CPU for a fractional `correction`.",
        "Pass `correction=0`, and scale the result.",
    ),
    Deviation(  # ScatterReduceKernelNpuOpApi.cpp
        "scatter_reduce", FALLBACK, "scatter_reduce",
        lambda call: (call["self"].dtype, call["reduce"], call["include_self"]) != (torch.float32, "sum", True),
        "An NPU runs `scatter_reduce` on the CPU, unless it is a float32 sum that includes `self`.",
        "Use `scatter_add` or `index_add` for sums and means, and mx_driving's `scatter_max` for maxima.",
    ),
    Deviation(  # EmbeddingBagPerSampleWeightsBackwardKernelNpuOpApi.cpp
        "per_sample_weights", FALLBACK, "_embedding_bag_per_sample_weights_backward", None,
        "An NPU computes the gradient of `per_sample_weights` on the CPU.",
        "Use `embedding`, then multiply and sum.",
    ),
    Deviation(  # LogitKernelNpuOpApi.cpp, UnfoldBackwardLernelNpuOpApi.cpp, MaskedSoftMaxKernelNpuOpApi.cpp
        "conditional_kernel", UNKNOWN, "logit(_backward)?|unfold_backward|_masked_softmax|_fused_adam|scatter_reduce",
        None,
        "An NPU may fall back to the CPU here, depending on its chip, its CANN and the arguments.",
        "Use a recent CANN, and look for torch_npu's fallback warning.",
    ),
    Deviation(  # torch_npu's ToKernelNpu.cpp
        "float64", DIFFERENT, ".*",
        lambda call: bool(_dtypes(call) & {torch.float64, torch.complex128}),
        "An NPU has no float64, and would compute in float32.",
        "Check that float32 is enough, or move this part to the CPU.",
    ),
)  # fmt: skip


def deviation_of(operator: Any, args: Sequence[Any] = (), kwargs: Named | None = None) -> Deviation | None:
    """Returns a call's known deviation. Without arguments, only one that applies to every call of the operator.

    Args:
        operator: An overload, or its name, such as "aten.gelu.default". For any other name only dtypes count.
        args: As a dispatch mode gets them. Of tensors, only shapes and dtypes are read.
        kwargs: Likewise.
    """
    name, call = "", dict[Any, Any](enumerate(args))
    if str(operator).startswith("aten."):
        with suppress(AttributeError):
            call = arguments_by_name(pkgutil.resolve_name(f"torch:ops.{operator}"), args, {})
            name = str(operator).split(".")[1].removesuffix("_")
    call |= kwargs or {}
    for each in DEVIATIONS:
        if re.fullmatch(each.operators, name) and (not each.applies or (args and each.applies(call))):
            return each
    return None
