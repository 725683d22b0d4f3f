# FORWARD: use nbpkg.model_check.precision.result
from nbpkg.model_check.precision.result import PrecisionMeta, Recorded  # noqa: F401
