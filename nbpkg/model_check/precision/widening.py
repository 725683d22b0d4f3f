# FORWARD: use nbpkg.runtime.float64 and nbpkg.model_check.precision.upcasting
from typing import Any

from nbpkg.model_check.precision.upcasting import Float32Fallback, LazyFloat64, ReferenceMode
from nbpkg.model_check.precision.upcasting import Float64Constants as ExactConstants  # noqa: F401
from nbpkg.runtime.float64 import perturb as shaken  # noqa: F401
from nbpkg.runtime.float64 import to_cpu as on_the_host  # noqa: F401
from nbpkg.runtime.float64 import to_float64 as wide  # noqa: F401
from nbpkg.runtime.float64 import unit_roundoff


def Underlying(*args: Any) -> Any:
    return args


def Widened(args: Any) -> Any:
    return LazyFloat64(*args)


def InFloat64(dtype: Any, sign: int) -> Any:
    return ReferenceMode(dtype, lambda each: unit_roundoff(each) + 2**-19, sign)


class FillingGaps(Float32Fallback):
    gaps = property(lambda self: self.fallbacks)
