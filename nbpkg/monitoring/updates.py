"""Checks an optimizer's update against the one that its settings should give, in float64 on sampled elements."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbpkg.monitoring.parameters import Named
from nbpkg.monitoring.run_file import Key
from nbpkg.monitoring.sampling import Pending, can_sample, sample
from nbpkg.runtime.dtypes import dtype_name

_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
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
    return f"{'.'.join(type(optimizer).__module__.split('.')[:2])}.{type(optimizer).__name__}"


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


def _has_known_state(algorithm: str, group: dict[str, Any], state: dict[str, Any]) -> bool:
    """Returns whether a parameter's state is what `_update_error` needs. It is empty before the first step."""
    if algorithm == "SGD":
        return "momentum" in group and state.keys() <= {"momentum_buffer"}
    has_moments = not state or (
        isinstance(state.get("exp_avg"), Tensor) and ("step" in state or "step" in group)
    )
    return algorithm in ("Adam", "AdamW") and has_moments and {"betas", "eps"} <= group.keys()


@dataclass
class _Group:
    """The parameters of one group that have one dtype, and whose updates can all be checked or all cannot."""

    algorithm: str | None  # None if they cannot
    settings: dict[str, Any]
    dtype: torch.dtype
    keys: list[Key] = field(default_factory=list)


class UpdateRecorder:
    """Samples one update. Its `values` stay on the device until the next step fetches them."""

    def __init__(self, sampled: dict[int, Tensor]) -> None:
        self._sampled = sampled  # of the weights and gradients that were just recorded, by `id`
        self.values = Pending()
        self._groups: list[_Group] = []
        self._updated: list[Named] = []

    def sample_before(self, optimizer: Any, tensors: dict[int, Named], width: int) -> None:
        """Samples the parameters that an optimizer is about to update, their gradients and its state."""
        algorithm = algorithm_of(optimizer)
        for name in ("found_inf", "grad_scale"):  # a fused optimizer unscales, and skips, by itself
            self.values.add_scalar((name, "update"), getattr(optimizer, name, None))
        for group in optimizer.param_groups:
            parts: dict[Any, _Group] = {}
            for tensor in group["params"]:
                if id(tensor) not in tensors or tensor.grad is None or not can_sample(tensor):
                    continue
                name, _, shard = named = tensors[id(tensor)]
                state = optimizer.state.get(tensor, {})
                is_known = can_sample(tensor.grad) and _has_known_state(algorithm, group, state)
                if not (part := parts.get((is_known, tensor.dtype))):
                    part = _Group(algorithm if is_known else None, hyperparameters(group), tensor.dtype)
                    parts[is_known, tensor.dtype] = part
                    self.values.add_scalar(("lr", id(part), "update"), group.get("lr"))
                part.keys.append(Key("update", name, shard.offset, dtype_name(tensor.dtype)))
                sources = {"before": tensor}
                if is_known:
                    sources |= {"gradient": tensor.grad, **{key: state.get(key) for key in _STATE}}
                    step = state.get("step", group.get("step", sources["momentum_buffer"] is not None))
                    self.values.add_scalar(("step", name, "update"), step if state else 0)
                for key, source in sources.items():
                    if id(source) in self._sampled:
                        self.values.add((key, name, "update"), self._sampled[id(source)])
                    elif can_sample(source):
                        self.values.add((key, name, "update"), sample(source, width, shard))
                self._updated.append(named)
            self._groups += parts.values()
        self._sampled = {}

    def sample_after(self, width: int) -> None:
        for name, tensor, shard in self._updated:
            self.values.add(("after", name, "update"), sample(tensor, width, shard))
        self._updated = []

    def leave_unchecked(self) -> None:
        for group in self._groups:
            group.algorithm = None

    def rows(self, found: dict[Any, np.ndarray], width: int) -> dict[Key, np.ndarray]:
        """Returns each parameter's step count, error and change, from the fetched `values`."""
        rows, zeros = {}, np.zeros(width)
        for group in [] if found.get(("found_inf", "update"), [0])[0] else self._groups:
            keys = [key for key in group.keys if ("after", key.name, "update") in found]
            values = {
                what: np.array([found.get((what, key.name, "update"), zeros) for key in keys])
                for what in ("before", "after", "gradient", "step", *_STATE)
            }
            errors = np.full(len(keys), -1.0)
            if keys and group.algorithm and (lr := found.get(("lr", id(group), "update"))) is not None:
                values["gradient"] /= found.get(("grad_scale", "update"), 1)
                errors = _update_error(group.algorithm, group.settings, lr[0], group.dtype, values)
            changes = values["after"] - values["before"]
            for key, step, error, change in zip(keys, values["step"], errors, changes, strict=True):
                rows[key] = np.concatenate([[step[0], error], change])
        return rows


def _update_error(
    algorithm: str, group: dict[str, Any], lr: float, dtype: torch.dtype, values: dict[str, np.ndarray]
) -> np.ndarray:
    """Returns each parameter's largest error, as a multiple of what rounding explains.

    `values` has a row for each parameter: `before`, `after` and `gradient`, and `step` and the state before the update.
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
