import torch

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, by_hand, rounded
from tests.kernels.suspects import as_if_dense


def pair_channels(size, interleaved):
    """Returns the first channel of each pair, and the second."""
    channels = torch.arange(size)
    return (channels[::2], channels[1::2]) if interleaved else channels.chunk(2)


def fused(x, cos, sin, interleaved, fault=None):
    first, second = pair_channels(x.shape[-1], interleaved and fault != "ignores interleaved")
    positions = torch.arange(x.shape[2])
    if fault == "wraps positions at 4,096":
        positions = positions % 4096
    if fault == "counts positions in float16":
        positions = positions.half().long().clamp(max=len(positions) - 1)
    if fault == "is one position late":
        positions = (positions - 1).clamp(min=0)
    cos, sin = (each[:, :, positions][..., first].float() for each in (cos, sin))
    if fault == "reads the first sample's tables":
        cos, sin = cos[:1], sin[:1]
    if fault == "keeps its tables in bfloat16":
        cos, sin = rounded(cos, torch.bfloat16), rounded(sin, torch.bfloat16)

    def rotate(vectors, sin):
        rotated = torch.empty(vectors.shape)
        rotated[..., first] = vectors[..., first] * cos - vectors[..., second] * sin
        source = rotated if fault == "reads what it has just written" else vectors
        rotated[..., second] = vectors[..., second] * cos + source[..., first] * sin
        if fault == "rotates 32 heads at most":
            rotated[:, 32:] = vectors[:, 32:]
        return rotated

    def kernel(wide):
        if fault == "ignores strides":
            wide = as_if_dense(x).float()
        output = rotate(wide, -sin if fault == "rotates the other way" else sin)
        back = sin if fault == "rotates the gradient forwards" else -sin
        return output * (1.01 if fault == "is 1% too large" else 1), lambda gradient: [rotate(gradient, back)]

    return by_hand(kernel, x)


def by_complex_numbers(x, cos, sin, interleaved):
    first, second = pair_channels(x.shape[-1], interleaved)
    numbers = torch.complex(x[..., first].float(), x[..., second].float())
    rotated = numbers * torch.complex(cos[..., first].float(), sin[..., first].float())
    return torch.cat([rotated.real, rotated.imag], -1)[..., torch.cat([first, second]).argsort()].to(x.dtype)


def by_a_matrix(x, cos, sin, interleaved):
    """Rotates by a matmul, which is exact, and rounds every other step."""
    first, second = pair_channels(x.shape[-1], interleaved)
    matrix = torch.zeros(x.shape[-1], x.shape[-1])
    matrix[first, second], matrix[second, first] = 1, -1
    return x * cos + (x.float() @ matrix).to(x.dtype) * sin


CORRECT = {"fused": fused, "by complex numbers": by_complex_numbers, "by a matrix": by_a_matrix}
BROKEN = parts.faults(
    fused,
    {
        "ignores interleaved": {"pairs": "interleaved"},
        "wraps positions at 4,096": {"tokens": 8195},
        "counts positions in float16": {"tokens": 8195},
        "is one position late": {},
        "reads the first sample's tables": {"positions": "per_sample"},
        "keeps its tables in bfloat16": {},
        "reads what it has just written": {},
        "rotates 32 heads at most": {"heads": 40},
        "ignores strides": {"layout": "channels_last"},
        "rotates the other way": {},
        "is 1% too large": {},
        "rotates the gradient forwards": BACKWARD,
    },
    {"keeps its tables in bfloat16": ("float32", "float16")},
)
