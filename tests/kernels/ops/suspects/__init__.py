"""For each operator, `CORRECT` kernels in other styles than the reference's, and plausible `BROKEN` ones."""

from tests.kernels.ops.suspects import (
    attention,
    cross_entropy,
    multi_scale_deformable_attn,
    rms_norm,
    rotary,
    swiglu,
)

OPERATORS = {
    module.__name__.rpartition(".")[2]: module
    for module in (rms_norm, swiglu, rotary, attention, cross_entropy, multi_scale_deformable_attn)
}
