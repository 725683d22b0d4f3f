# FORWARD: use checking.operators and runtime.dispatch
# ruff: noqa
from nbpkg.kernels.checking.operators import FACTORIES as FRESH
from nbpkg.kernels.checking.operators import canonical_name as name_of
from nbpkg.runtime.dispatch import is_view, tensors_in
from nbpkg.runtime.dispatch import map_arguments as mapped
from nbpkg.runtime.dispatch import written_tensors as written_by
