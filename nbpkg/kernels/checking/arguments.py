# FORWARD: use checking.sample and runtime.float64
# ruff: noqa
from nbpkg.kernels.checking.sample import Arguments, make_arguments, outputs_of
from nbpkg.runtime.float64 import is_inexact
