# FORWARD: use nbpkg.kernels.ops.common.vendor_module
from nbpkg.kernels.ops.common import vendor_module as vendors_package

__all__ = ["vendors_package"]
