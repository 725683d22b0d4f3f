"""The device, versions and seed that a result records in `meta`. Never a path or a host name."""

import platform
import sys
from typing import TYPE_CHECKING, TypedDict

from nbpkg.results.verdict import Finding
from nbpkg.version import __version__

if TYPE_CHECKING:
    import torch

_PACKAGES = ("torch", "torch_npu", "mx_driving", "megatron.core", "transformers", "triton", "numba")


class Origin(TypedDict):
    """The part of `meta` that all results have. Each kind of result adds keys of its own."""

    device: str
    device_name: str
    seed: int | None
    versions: dict[str, str]


class ReducedPrecision(TypedDict):
    """A setting that lets the device compute in less than float32."""

    operators: str  # "matmul" or "convolution"
    format: str  # such as "tf32" or "hf32"
    switch_off: str  # the line of Python that turns it off


class _DeviceSettings(TypedDict, total=False):  # a plan has none, since it runs on no device
    reduced_precision: list[ReducedPrecision]
    npu_unusable: bool  # whether the CPU was a fallback for an NPU


class Provenance(Origin, _DeviceSettings):
    """The origin of a result that nbpkg computed itself."""

    threads: int
    ranks: int


def provenance(device: "torch.device", seed: int | None) -> Provenance:
    """Returns the provenance of a result that is being computed now."""
    import torch

    from nbpkg.runtime import ranks, tf32
    from nbpkg.runtime.devices import CPU_IN_PLACE_OF_NPU, device_name

    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {
        "device": str(device),
        "device_name": device_name(device),
        "threads": torch.get_num_threads(),
        "ranks": ranks.world_size(),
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


def reduced_precision_findings(origin: Provenance) -> list[Finding]:
    """Returns a warning for each setting that widened the tolerance of float32 results."""
    return [
        Finding(
            "reduced_precision",
            "warning",
            f"float32 {each['operators']}s on {origin['device']} may use {each['format'].upper()}, "
            "and were judged at that precision.",
            f"For full float32, run `{each['switch_off']}`.",
        )
        for each in origin["reduced_precision"]
    ]
