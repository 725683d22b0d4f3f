"""Checks that operators share."""

from types import ModuleType

import torch

from nbpkg.errors import Error, Unsupported, require
from nbpkg.runtime.devices import dtype_name

HALF_OR_SINGLE = (torch.float16, torch.float32)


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
    limits = {
        "tensors on an NPU": floats.device.type == "npu",
        " or ".join(map(dtype_name, dtypes)): floats.dtype in dtypes,
        "int32 indices": indices.dtype == torch.int32,
        "tensors that are not empty": bool(floats.numel() and indices.numel()),
        **limits,
    }
    if broken := [limit for limit, holds in limits.items() if not holds]:
        raise Unsupported(f"mx_driving needs {broken[0]}.")
    return require("mx_driving", "mx-driving")  # late, since importing it redirects torch.cuda
