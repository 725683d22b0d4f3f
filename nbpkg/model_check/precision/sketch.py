"""A few numbers that stand for a tensor of any size, so that two tensors need not be held at once."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_LENGTH = 1021  # a prime, so that no row or column of a matrix falls into a single sum
_ROWS = 128  # how many are summed at a time


def sketch(tensor: Tensor) -> Tensor:
    """Returns sums of all the elements with random signs, which are the same on every machine.

    The distance between two sketches is that between their tensors, within a few percent. A short tensor is
    its own sketch.
    """
    flat = real(tensor).flatten()
    if len(flat) <= _LENGTH:
        return flat.cpu().to(torch.float64, copy=True)
    total, signs = torch.zeros(_LENGTH, dtype=torch.float64), _signs()
    for index, piece in enumerate(flat.split(_ROWS * _LENGTH)):
        rows = torch.nn.functional.pad(piece.cpu(), (0, -len(piece) % _LENGTH)).view(-1, _LENGTH)
        sums = rows.double().mul_(signs[: len(rows)]).sum(0)
        total += sums * signs[index % _ROWS].roll(1 + index // _ROWS)  # other signs for each piece
    return total


def real(tensor: Tensor) -> Tensor:
    """Returns a dense tensor with no graph, in which a complex number is two real ones."""
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@cache
def _signs() -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).randint(2, size=(_ROWS, _LENGTH)) * 2.0 - 1)
