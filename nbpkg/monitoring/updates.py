"""Checks an optimizer's update against the one that its settings should give, in float64 on sampled elements."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbpkg.monitoring.run_file import Statistics
from nbpkg.monitoring.sampling import Named, Pending, can_sample, keys_of, samples

_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_NOT_HYPERPARAMETERS = re.compile(  # these change from step to step, or only choose between equivalent kernels
    r"params|param_names|name|step|(initial_)?lr|foreach|fused|capturable|differentiable|decoupled_weight_decay"
)
# The keys of optimizers that have a known name and another formula.
_VARIANTS = {"correct_bias", "caution", "kahan_sum"}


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


@dataclass(eq=False)
class _Group:
    """The parameters of one group that have one dtype and the same tensors in their state."""

    algorithm: str | None  # None if their updates cannot be checked
    settings: dict[str, Any]
    dtype: torch.dtype
    parameters: list[Named]


class UpdateRecorder:
    """Samples one update. Its `values` stay on the device until the next step fetches them."""

    def __init__(self, recorded: dict[str, Statistics]) -> None:
        # The step's "weights" and "gradient", if those are the very tensors that the optimizer uses.
        self._recorded = recorded
        self.values = Pending()
        self._groups: list[_Group] = []
        self._finished = 0  # how many of those have been sampled after their update
        self._known: dict[Any, np.ndarray] = {}

    def sample_before(self, optimizer: Any, tensors: dict[int, Named], width: int) -> None:
        """Samples the parameters that an optimizer is about to update, their gradients and its state."""
        algorithm = algorithm_of(optimizer)
        for name in ("found_inf", "grad_scale"):  # a fused optimizer unscales, and skips, by itself
            self.values.add_numbers((name, "update"), getattr(optimizer, name, None))
        for group in optimizer.param_groups:
            alike = defaultdict(list)
            for tensor in group["params"]:
                if id(tensor) in tensors and tensor.grad is not None and can_sample(tensor):
                    state = optimizer.state.get(tensor, {})
                    names = tuple(name for name, value in state.items() if value is not None)
                    alike[tensor.dtype, can_sample(tensor.grad), names].append((tensors[id(tensor)], state))
            for (dtype, is_dense, _), pairs in alike.items():
                is_known = is_dense and _has_known_state(algorithm, group, pairs[0][1])
                parameters = [parameter for parameter, _ in pairs]
                part = _Group(algorithm if is_known else None, hyperparameters(group), dtype, parameters)
                self._groups.append(part)
                self._sample(part, "weights", parameters, width)
                if is_known:
                    self._sample_state(part, group, [state for _, state in pairs], width)

    def _sample_state(self, part: _Group, group: dict[str, Any], states: list[Any], width: int) -> None:
        self._sample(part, "gradient", [each.holding(each.tensor.grad) for each in part.parameters], width)
        for name in (name for name in _STATE if can_sample(states[0].get(name))):
            pairs = zip(part.parameters, states, strict=True)
            self._sample(part, name, [each.holding(state[name]) for each, state in pairs], width)
        usual = group.get("step", states[0].get("momentum_buffer") is not None) if states[0] else 0
        self.values.add_numbers((part, "step"), *(state.get("step", usual) for state in states))
        self.values.add_numbers((part, "lr"), group.get("lr"))

    def _sample(self, part: _Group, what: str, tensors: list[Named], width: int) -> None:
        names = [each.name for each in tensors]
        if what in self._recorded and set(names) <= set(self._recorded[what].names):
            self._known[part, what] = self._recorded[what].select(names).samples
        else:
            self.values.add((part, what), samples(tensors, width))

    def sample_after(self, width: int) -> None:
        for part in self._groups[self._finished :]:
            self._sample(part, "after", part.parameters, width)
        self._finished = len(self._groups)

    def leave_unchecked(self) -> None:
        for group in self._groups:
            group.algorithm = None

    def statistics(self, found: dict[Any, np.ndarray], width: int) -> Statistics:
        """Returns each parameter's step count, error and change, from the fetched `values`."""
        keys, blocks = [], [np.empty((0, 2 + width))]
        for part in [] if found.get(("found_inf", "update"), [0])[0] else self._groups:
            if (part, "after") not in found:  # the optimizer raised
                continue
            zeros = np.zeros_like(found[part, "after"])
            values = {
                what: found.get((part, what), zeros) for what in ("weights", "after", "gradient", *_STATE)
            }
            values["gradient"] = values["gradient"] / found.get(("grad_scale", "update"), 1)
            values |= {what: self._known[part, what] for what in values if (part, what) in self._known}
            values["step"] = found.get((part, "step"), zeros[:, 0])[:, None]
            errors = np.full(len(zeros), -1.0)
            if part.algorithm and (part, "lr") in found:
                errors = _update_error(
                    part.algorithm, part.settings, found[part, "lr"][0], part.dtype, values
                )
            keys += keys_of("update", part.parameters)
            blocks.append(np.column_stack([values["step"], errors, values["after"] - values["weights"]]))
        array = np.concatenate(blocks)
        return Statistics(keys, array[:, 0], array[:, 1], array[:, 2:])


def _update_error(
    algorithm: str, group: dict[str, Any], lr: float, dtype: torch.dtype, values: dict[str, np.ndarray]
) -> np.ndarray:
    """Returns each parameter's largest error, as a multiple of what rounding explains.

    `values` has a row for each parameter: `after`, and the `weights`, `gradient`, `step` and state before the update.
    """
    before, decay = values["weights"], group.get("weight_decay", 0)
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
