"""Normalize dtype names. This file imports no torch."""

_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def dtype_name(dtype: object) -> str:
    """Returns 'float16' for torch.float16, 'fp16' and 'float16' alike."""
    name = str(dtype).lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)
