"""Checks that operators share."""

from types import ModuleType

import torch

from nbpkg.errors import Error, Unsupported, require
from nbpkg.runtime.dtypes import dtype_name

HALF_OR_SINGLE = (torch.float16, torch.float32)
TRAINING_DTYPES = ("float32", "float16", "bfloat16")
_VENDORS_DEVICE = "npu"


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_range(indices: torch.Tensor, size: int) -> None:
    """Refuses indices outside [0, size). On a card this waits for them, the price of never reading astray."""
    if indices.numel():
        low, high = torch.aminmax(indices)
        if low.item() < 0 or high.item() >= size:
            values = indices.cpu().long()
            position = ((values < 0) | (values >= size)).nonzero()[0].tolist()
            raise Error(
                f"indices{position} is {values[tuple(position)].item()}, outside the range [0, {size})."
            )


def vendor(
    floats: torch.Tensor, dtypes: tuple[torch.dtype, ...], indices: torch.Tensor, limits: dict[str, bool]
) -> ModuleType:
    """Returns mx_driving if the inputs are within its contract, much of which it does not check itself."""
    own = {
        "int32 indices": indices.dtype == torch.int32,
        "tensors that are not empty": bool(floats.numel() and indices.numel()),
    }
    return vendors_package("mx_driving", floats, own | limits, dtypes)


def vendors_package(
    name: str,
    floats: torch.Tensor,
    limits: dict[str, bool],
    dtypes: tuple[torch.dtype, ...] = (*HALF_OR_SINGLE, torch.bfloat16),
) -> ModuleType:
    """Returns torch_npu or mx_driving, or raises Unsupported with the first limit that does not hold."""
    limits = {
        "tensors on an NPU": floats.device.type == _VENDORS_DEVICE,
        " or ".join(map(dtype_name, dtypes)): floats.dtype in dtypes,
        "tensors that are not empty": bool(floats.numel()),
        **limits,
    }
    if broken := [limit for limit, holds in limits.items() if not holds]:
        raise Unsupported(f"{name} needs {broken[0]}.")
    return require(name, name.replace("_", "-"))  # late, since importing mx_driving redirects torch.cuda
