"""Detect CANN, and hide a torch_npu that cannot load without it. This runs before torch is imported."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
NO_CANN = (
    "torch_npu is installed, but CANN's libhccl.so cannot be loaded. Install CANN's toolkit and kernels, and run "
    "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` before starting Python."
)


def cann_is_loadable() -> bool:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(Path(folder, "libhccl.so").exists() for folder in folders):
        return True
    try:
        ctypes.CDLL("libhccl.so")
    except OSError:
        return False
    return True


def hide_unusable_torch_npu() -> None:
    """Hides a torch_npu that has no CANN.

    Otherwise `import torch` fails, because it autoloads torch_npu, and so do transformers' imports.
    """
    if "torch_npu" not in sys.modules and find_spec("torch_npu") and not cann_is_loadable():
        os.environ[AUTOLOAD] = "0"
        sys.modules["torch_npu"] = None  # type: ignore[assignment]


def torch_npu_is_hidden() -> bool:
    return "torch_npu" in sys.modules and sys.modules["torch_npu"] is None
