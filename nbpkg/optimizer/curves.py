"""The shapes of learning rate schedules: the factor on the learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# Each gives the factor, from the progress after warm-up and the floor.
SHAPES: dict[str, Callable[[float, float], float]] = {
    "cosine": lambda progress, floor: max(floor, _cosine(progress)),
    "cosine_rescaled": lambda progress, floor: floor + (1 - floor) * _cosine(progress),
    "linear": lambda progress, floor: floor + (1 - floor) * (1 - progress),
    "constant": lambda progress, floor: 1.0,
}


@dataclass
class Curve:
    """A linear warm-up from 0, and then a shape. Its fields are plain values, so a checkpoint can hold them."""

    shape: str
    warmup: float
    total: float
    floor: float

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return step / max(1, self.warmup)
        progress = 1 if step > self.total else (step - self.warmup) / max(1, self.total - self.warmup)
        return SHAPES[self.shape](progress, self.floor)
