"""What a result records of where it came from: never a path or a host name."""

import platform
import sys
from typing import Any

import torch

from nbpkg import __version__
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import device_name

_WORTH_NOTING = ("torch", "torch_npu", "mx_driving", "megatron.core", "transformers", "triton", "numba")


def provenance(device: torch.device, seed: int | None) -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _WORTH_NOTING}
    return {
        "device": str(device),
        "device_name": device_name(device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "seed": seed,
        "versions": {
            "nbpkg": __version__,
            "python": platform.python_version(),
            **{name: str(version) for name, version in loaded.items() if version},
        },
    }
