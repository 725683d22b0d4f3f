"""The update that an optimizer's settings should give, computed in float64 on sampled elements."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_NOT_HYPERPARAMETERS = re.compile(  # these change from step to step, or only choose between equivalent kernels
    r"params|param_names|name|step|(initial_)?lr|foreach|fused|capturable|differentiable|decoupled_weight_decay"
)
_VARIANTS = {
    "correct_bias",
    "caution",
    "kahan_sum",
}  # keys of optimizers with a known name and another formula


def algorithm_of(optimizer: Any) -> str:
    """Returns "AdamW", "Adam" or "SGD" for those and their fused forms, and otherwise the class's name."""
    group = optimizer.param_groups[0]
    for cls in type(optimizer).__mro__ if _VARIANTS.isdisjoint(group) else ():
        if found := re.fullmatch(r"(?:Npu)?(?:Fused)?(AdamW?|SGD)", cls.__name__):
            is_decoupled = group.get("decoupled_weight_decay") or getattr(optimizer, "adam_w_mode", False)
            return "AdamW" if found[1] == "Adam" and is_decoupled else found[1]
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's numbers and switches, other than its learning rate."""
    found = {}
    for key, value in group.items():
        parts = value if isinstance(value, tuple | list) else [value]
        if not _NOT_HYPERPARAMETERS.fullmatch(str(key)) and all(
            isinstance(part, int | float) for part in parts
        ):
            found[str(key)] = list(value) if isinstance(value, tuple | list) else value
    return found


def has_known_state(algorithm: str, group: dict[str, Any], state: dict[str, Any]) -> bool:
    """Returns whether a parameter's state is what `update_error` needs. It is empty before the first step."""
    if algorithm == "SGD":
        return "momentum" in group and state.keys() <= {"momentum_buffer"}
    has_moments = not state or (
        isinstance(state.get("exp_avg"), Tensor) and ("step" in state or "step" in group)
    )
    return algorithm in ("Adam", "AdamW") and has_moments and {"betas", "eps"} <= group.keys()


def update_error(
    algorithm: str, group: dict[str, Any], lr: float, dtype: torch.dtype, values: dict[str, np.ndarray]
) -> np.ndarray:
    """Returns each parameter's largest error, as a multiple of what rounding explains.

    `values` has a row for each parameter: `before`, `after` and `gradient`, and `step` and `STATE` before the update.
    """
    before, decay = values["before"], group.get("weight_decay", 0)
    gradient = -values["gradient"] if group.get("maximize") else values["gradient"]
    size = np.abs(gradient)  # `size` follows `gradient` without cancellation, and scales the tolerance
    if algorithm != "AdamW":
        gradient, size = gradient + decay * before, size + np.abs(decay * before)
    direction, size = (_sgd if algorithm == "SGD" else _adam)(group, values, gradient, size)
    expected = before * (1 - lr * decay if algorithm == "AdamW" else 1) - lr * direction
    info = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)  # samples are fetched as float32
    allowed = (
        2 * info.eps * np.abs(before) + max(1e-3, 8 * info.eps) * lr * size + info.eps * info.smallest_normal
    )
    return np.nan_to_num(np.abs(values["after"] - expected) / allowed, posinf=0).max(1)


def _sgd(group: dict[str, Any], values: dict[str, np.ndarray], gradient: np.ndarray, size: np.ndarray) -> Any:
    momentum, old = group["momentum"], values["momentum_buffer"]
    kept = 1 - group.get("dampening", 0) * (values["step"] > 0)  # the first step copies the gradient
    buffer = momentum * old + kept * gradient if momentum else gradient
    return gradient + momentum * buffer if group.get("nesterov") else buffer, 2 * size + np.abs(old)


def _adam(
    group: dict[str, Any], values: dict[str, np.ndarray], gradient: np.ndarray, size: np.ndarray
) -> Any:
    (beta1, beta2), step = group["betas"], values["step"] + 1
    first, second = (1 - beta**step if group.get("bias_correction", True) else 1 for beta in (beta1, beta2))
    mean = beta1 * values["exp_avg"] + (1 - beta1) * gradient
    square = beta2 * values["exp_avg_sq"] + (1 - beta2) * gradient**2
    if group.get("amsgrad"):
        square = np.maximum(square, values["max_exp_avg_sq"])
    denominator = first * (np.sqrt(square / second) + group["eps"])
    return mean / denominator, (beta1 * np.abs(values["exp_avg"]) + (1 - beta1) * size) / denominator
