# FORWARD: use nbpkg.kernels.columns
from nbpkg.kernels.columns import SweepMeta  # noqa: F401
