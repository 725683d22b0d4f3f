"""Other values for the weights of a new model, whose zeros, ones and tiny matrices can hide a wrong kernel.

Saved recordings hold a step with these values, so they must never change.
"""

import math
import statistics
import zlib
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbpkg.runtime.private import unobserved


class NewWeights(NamedTuple):
    """How to change a model's weights. It gives the same values on every machine, and in every dtype."""

    random: Collection[str]  # the keys of the parameters that get random values
    gain: float  # multiplies all small matrices
    # The keys that both sides have, if that is known. In other parameters, each 0 and each 1 is replaced.
    shared: Collection[str] | None = None

    @unobserved()
    def apply(self, model: nn.Module) -> None:
        for key, parameter in parameters_by_key(model).items():
            if key in self.random:
                parameter.data = _random_values(key, parameter.detach())
                continue
            if self.gain > 1 and parameter.ndim > 1 and _rms(parameter) < 0.1:
                parameter.data = parameter.detach() * self.gain
            if self.shared is not None and key not in self.shared:
                values = parameter.detach()
                parameter.data = values.masked_fill(values == 0, 0.125).masked_fill(
                    values.bfloat16() == 1, 0.75
                )


@unobserved()
def parameters_by_key(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the floating-point parameters under keys that do not depend on their own names."""
    found, seen = {}, Counter[str]()
    for name, each in model.named_parameters():
        if each.is_floating_point() and each.layout == torch.strided and each.numel():
            key = f"{name.rpartition('.')[0]} {tuple(each.shape)}{' of ones' * _is_ones(each)}"
            seen[key] += 1
            found[f"{key} {seen[key]}"] = each
    return found


@unobserved()
def choose_new_weights(model: nn.Module) -> NewWeights | None:
    """Returns None if the weights need no change, as a trained model's do not."""
    parameters = parameters_by_key(model)
    random = [
        key for key, each in parameters.items() if each.requires_grad and (_is_ones(each) or has_zeros(each))
    ]
    # In a narrow model, the usual initial weights are so small that attention is uniform, whatever its scores.
    sizes = [
        _rms(x) * math.sqrt(x[0].numel()) for x in parameters.values() if x.ndim > 1 and not has_zeros(x)
    ]
    size = statistics.median(sizes or [1])
    gain = 2.0 ** min(4, round(-math.log2(size))) if 0 < size < 0.25 else 1.0
    return NewWeights(random, gain) if random or gain > 1 else None


def has_zeros(weight: Tensor) -> bool:
    """Returns whether a quarter or more of its elements are zero."""
    return bool(weight.count_nonzero() <= 0.75 * weight.numel())


def _is_ones(weight: Tensor) -> bool:
    values = weight.detach().flatten()
    return all(bool((part.bfloat16() == 1).all()) for part in (values[:16], values))


def _rms(weight: Tensor) -> float:
    return float(weight.detach().flatten()[: 2**16].float().square().mean().sqrt())


def _random_values(key: str, weight: Tensor) -> Tensor:
    """Only a matrix gets negative ones, since a vector may be a variance or a probability."""
    steps = np.random.RandomState(zlib.crc32(key.encode())).randint(1, 65, weight.shape, np.int8)
    values = torch.as_tensor(steps).to(torch.float32) / 128
    if _is_ones(weight):
        values = 1 - values
    elif weight.ndim > 1:
        values = (values - 0.25) * 2.0 ** round(2 - math.log2(weight[0].numel()) / 2)
    return torch.empty_like(weight).copy_(values)
