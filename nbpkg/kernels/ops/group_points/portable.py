# FORWARD: use nbpkg.kernels.ops.group_points.backends.gather and scatter_add
from nbpkg.kernels.ops.group_points.backends import gather as forward
from nbpkg.kernels.ops.group_points.backends import scatter_add as backward

__all__ = ["backward", "forward"]
