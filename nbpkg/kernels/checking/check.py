# FORWARD: use checking.checker
# ruff: noqa
from nbpkg.kernels.checking.checker import Checker
