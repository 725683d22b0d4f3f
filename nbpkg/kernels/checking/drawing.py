# FORWARD: use nbpkg.kernels.inputs
# ruff: noqa
from nbpkg.kernels.inputs import LAYOUTS, PATTERNS
from nbpkg.kernels.inputs import copy_with_strides as laid_out_like
from nbpkg.kernels.inputs import random_indices as draw_indices
from nbpkg.kernels.inputs import random_tensor as draw
