"""Moved."""

from nbpkg.runtime.dispatch import (
    RANDOM_LAYERS as RANDOM_LAYERS,  # FORWARD: use nbpkg.runtime.dispatch.RANDOM_LAYERS
)
from nbpkg.runtime.dispatch import (
    OperatorMode as OperatorMode,  # FORWARD: use nbpkg.runtime.dispatch.OperatorMode
)
from nbpkg.runtime.dispatch import (
    is_higher_order as is_higher_order,  # FORWARD: use nbpkg.runtime.dispatch.is_higher_order
)
from nbpkg.runtime.dispatch import (
    public_outputs as public_outputs,  # FORWARD: use nbpkg.runtime.dispatch.public_outputs
)
