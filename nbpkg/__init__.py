"""Checked answers about model training on Ascend NPUs, from a notebook.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import nbpkg` does not load torch.
"""

import lazy_loader as _lazy_loader

from nbpkg.runtime.cann import hide_unusable_torch_npu as _hide_unusable_torch_npu

_hide_unusable_torch_npu()

__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]
