# FORWARD: use kernels.kernel.{BUILT_IN,find_kernel}, checking.checker.{Checker,make_checker,check_settings}
# ruff: noqa
from dataclasses import replace
from typing import Any

from nbpkg.kernels.checking.checker import Checker, check_settings
from nbpkg.kernels.kernel import BUILT_IN, find_kernel

SweepRequest: Any = lambda checker, backend, timeout: replace(checker, backend=backend, timeout=timeout)
