"""Noting the device and the versions that a result is being made with."""

import platform
import sys

import torch

from nbpkg.results.origin import Provenance
from nbpkg.runtime import ranks, tf32
from nbpkg.runtime.devices import CPU_IN_PLACE_OF_NPU, device_name
from nbpkg.version import __version__

_WORTH_NOTING = ("torch", "torch_npu", "mx_driving", "megatron.core", "transformers", "triton", "numba")


def provenance(device: torch.device, seed: int | None) -> Provenance:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _WORTH_NOTING}
    return {
        "device": str(device),
        "device_name": device_name(device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "seed": seed,
        "npu_unusable": device is CPU_IN_PLACE_OF_NPU,
        "reduced_precision": [
            {"operators": kind, "format": name, "switch_off": tf32.switching_off(device, kind)}
            for kind, name in tf32.allowed_formats(device).items()
        ],
        "versions": {
            "nbpkg": __version__,
            "python": platform.python_version(),
            **{name: str(version) for name, version in loaded.items() if version},
        },
    }
