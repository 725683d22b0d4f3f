"""Read and set TF32, HF32 and similar settings, which round the float32 operands of matmuls and convolutions."""

import re
from typing import Any

import torch

from nbpkg.runtime import private
from nbpkg.runtime.devices import backend

# The largest relative error of rounding an operand to nearest. TF32 and HF32 keep at least 10 bits of the mantissa.
ROUNDOFF = {"tf32": 2**-11, "hf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}
Formats = dict[str, str]  # for "matmul" and "convolution", if it may compute in less than float32

_OPERATORS = {
    "matmul": re.compile(r"((add|badd)?b?mm|(add)?mv|matmul|linear|_grouped_mm)(_backward)?"),
    # cuDNN's recurrent layers follow the setting of its convolutions.
    "convolution": re.compile(r"_?(cudnn_)?(convolution|conv_tbc|rnn)(_backward)?"),
}
_CUBE_MATH_TYPES = {1: "hf32", 2: "float16", 3: "hf32"}  # torch_npu's CubeMathType, as an A2 or A3 takes it


def format_of(operator: str, formats: Formats) -> str | None:
    """Returns what an operator such as "addmm" may round its float32 operands to, if anything."""
    return next((name for kind, name in formats.items() if _OPERATORS[kind].fullmatch(operator)), None)


def allowed_formats(device: torch.device) -> Formats:
    """Returns what the device's settings allow now."""
    if device.type == "npu":
        npu = backend(device)
        found = {"matmul": npu.matmul.allow_hf32 and "hf32", "convolution": npu.conv.allow_hf32 and "hf32"}
        if npu.matmul.cube_math_type is not None:  # it overrides `allow_hf32`
            found["matmul"] = _CUBE_MATH_TYPES.get(npu.matmul.cube_math_type)
    elif device.type == "cuda":
        if backend(device).get_device_capability(device) < (8, 0):
            return {}
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        found = {
            "matmul": _allows_tf32(matmul, matmul) and "tf32",
            "convolution": _allows_tf32(getattr(cudnn, "conv", None), cudnn) and "tf32",
        }
    else:
        found = {"matmul": private.cpu_matmul_format()}
    return {kind: name for kind, name in found.items() if name}


def _allows_tf32(new: Any, old: Any) -> bool:
    """From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set."""
    precision = getattr(new, "fp32_precision", None)
    return old.allow_tf32 if precision is None else precision == "tf32"


def allow_formats(device: torch.device, formats: Formats) -> None:
    """Gives a new process the settings that `allowed_formats` read in another."""
    matmul, convolution = formats.get("matmul"), "convolution" in formats
    if device.type == "npu":
        npu = backend(device)
        npu.matmul.allow_hf32, npu.conv.allow_hf32 = matmul == "hf32", convolution
        if matmul == "float16":
            npu.matmul.cube_math_type = npu.CubeMathType.USE_FP16
    else:
        precision = {"tf32": "high", "bfloat16": "medium"}.get(matmul or "", "highest")
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = convolution


def switching_off(device: torch.device, kind: str) -> str:
    """Returns the line of code that makes the device compute one kind of operator in full float32."""
    if device.type != "npu":
        if kind == "matmul":
            return 'torch.set_float32_matmul_precision("highest")'
        return "torch.backends.cudnn.allow_tf32 = False"
    if kind == "convolution":
        return "torch.npu.conv.allow_hf32 = False"
    if backend(device).matmul.cube_math_type is None:
        return "torch.npu.matmul.allow_hf32 = False"
    return "torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.KEEP_DTYPE"
