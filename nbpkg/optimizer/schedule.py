"""`nbpkg.create_lr_scheduler`: a warm-up and a decay from a config."""

import math
import warnings
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from nbpkg.errors import Error, check_count
from nbpkg.optimizer.config import Config, ConfigError, Settings, schedule_settings
from nbpkg.optimizer.curves import Curve


class Schedule(LambdaLR):
    """The scheduler that `create_lr_scheduler` returns."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes at the saved step, on the curve that this scheduler was created with.

        It sets the learning rates too, so that it does not matter whether the optimizer was loaded first.
        """
        curve, peaks = curve_of(self), list(self.base_lrs)
        saved = state_dict["lr_lambdas"][0]
        if len(state_dict["base_lrs"]) != len(peaks):
            raise Error(
                f"The checkpoint has {len(state_dict['base_lrs'])} groups, and this optimizer {len(peaks)}. "
                "Create it with the same layers frozen, or with `include_frozen: true` in both runs."
            )
        super().load_state_dict(state_dict | {"lr_lambdas": [None] * len(peaks)})
        if curve and saved and saved != (ours := asdict(curve)):
            changes = [f"{key} {saved.get(key)} → {ours[key]}" for key in ours if saved.get(key) != ours[key]]
            warnings.warn(
                f"The config's schedule differs from the checkpoint's ({', '.join(changes)}). "
                f"The config's is followed from step {self.last_epoch:,}.",
                stacklevel=2,
            )
        if peaks != self.base_lrs:
            warnings.warn(
                "The learning rates differ from the config's, and the checkpoint's are kept.", stacklevel=2
            )
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        self._last_lr = [peak * factor(self.last_epoch) for peak, factor in pairs]
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


def create_lr_scheduler(optimizer: Optimizer, config: Config, steps_per_epoch: int | None = None) -> LambdaLR:
    """Creates a warm-up and a decay that scale every group alike, so that the layers keep their ratios.

    Args:
        optimizer: Any torch optimizer.
        config: A mapping or a file. docs/optimizer.md lists its keys.
        steps_per_epoch: Optimizer updates, not batches. Call `step()` once after each.
            It is not needed if the config gives the schedule in steps.

    Returns:
        A `LambdaLR`, whose state opens with a default `torch.load`.

    Example:
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(4, 2).parameters(), lr=1.0)
        >>> training = {"lr_scheduler": "constant", "learning_rate": 1.0, "epochs": 3, "warmup_epochs": 1}
        >>> scheduler = nbpkg.create_lr_scheduler(optimizer, {"training": training}, steps_per_epoch=4)
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.25]
    """
    if steps_per_epoch is not None:
        is_integer = isinstance(steps_per_epoch, float) and steps_per_epoch % 1 == 0
        check_count("steps_per_epoch", int(steps_per_epoch) if is_integer else steps_per_epoch)
    values = schedule_settings(config)
    if (batches := values.get("accum_iter", 1)) > 1:
        text = f"accum_iter is {batches:g}, and the steps count optimizer updates, not batches."
        if steps_per_epoch is not None:
            text += (
                f" If steps_per_epoch ({steps_per_epoch}) is your number of batches, divide it by {batches:g}, "
                f"or the run ends 1/{batches:g} of the way through the schedule."
            )
        warnings.warn(text, stacklevel=2)
    total = _in_steps(values, {"max_steps": 1, "epochs": steps_per_epoch})
    warmup = _in_steps(values, {"warmup_steps": 1, "warmup_ratio": total, "warmup_epochs": steps_per_epoch})
    if warmup > total:
        raise ConfigError(f"The warm-up of {warmup:,.0f} steps is longer than the run of {total:,.0f}.")
    floor = values.get("min_lr", 0) / values["learning_rate"]
    return Schedule(optimizer, Curve(values["lr_scheduler"], warmup, total, floor))


def _in_steps(values: Settings, units: dict[str, float | None]) -> float:
    """Returns the length that the first key above 0 gives. `units` has each key's unit, in steps."""
    given = [key for key in units if values.get(key, 0) > 0]
    if not given:
        return 0.0
    first, *others = given
    if (unit := units[first]) is None:
        raise ConfigError(f"`{first}` needs `steps_per_epoch`. Pass it, or give `{next(iter(units))}`.")
    steps = float(values[first] * unit)
    for key in others:
        if not math.isclose(values[key] * (units[key] or 0), steps):
            warnings.warn(f"Not applied: `{key}`, since `{first}` gives {steps:,.0f} steps.", stacklevel=3)
    return steps


def curve_of(scheduler: Any) -> Curve | None:
    first = next(iter(getattr(scheduler, "lr_lambdas", [])), None)
    return first if isinstance(first, Curve) else None
