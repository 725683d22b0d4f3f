"""Checked answers about model training on Ascend NPUs, from a notebook.

Each name is imported on first use, so that `import nbpkg` does not load torch.
"""

from importlib import import_module
from typing import Any

from nbpkg.runtime.cann import hide_unusable_torch_npu as _hide_unusable_torch_npu
from nbpkg.version import __version__ as __version__

_hide_unusable_torch_npu()

_HOMES = {
    "Error": "errors",
    "Unsupported": "errors",
    "Verdict": "results.verdict",
    "Finding": "results.verdict",
    "Profile": "profiling.result",
    "Precision": "model_check.precision.result",
    "Sweep": "kernels.result",
    "Timing": "kernels.timing_result",
    "Plan": "planning.result",
    "Audit": "optimizer.result",
    "BlockAdapter": "adapters.records",
    "MethodLocation": "adapters.records",
    "ParamSource": "adapters.records",
    "legacy_block_adapters": "adapters.legacy",
    "mcore_block_adapters": "adapters.mcore",
    "extract": "extraction.extract",
    "profile": "profiling.profile",
    "precision": "model_check.precision.check",
    "record": "model_check.precision.record",
    "plan": "planning.plan",
    "launch": "cli.launch",
    "group_points": "kernels.ops.group_points.operator",
    "AdsGroupPoints": "kernels.ops.group_points.operator",
    "scatter_max": "kernels.ops.scatter_max",
    "three_interpolate": "kernels.ops.three_interpolate",
    "ThreeInterpolateFunction": "kernels.ops.three_interpolate",
    "golden_data_cache": "kernels.golden.cache",
    "Kernel": "kernels.kernel",
    "sweep": "kernels.sweep",
    "sweep_model": "model_check.sweep.sweep",
    "sweep_tests": "kernels.testing",
    "time_kernel": "kernels.timing",
    "create_optimizer": "optimizer.groups",
    "create_lr_scheduler": "optimizer.schedule",
    "load_config": "optimizer.config",
    "audit": "optimizer.audit",
    "choose_device": "runtime.devices",
    "load": "loading",
    "report": "results.reports.report",
    "example": "examples.catalogue",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbpkg' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"nbpkg.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
