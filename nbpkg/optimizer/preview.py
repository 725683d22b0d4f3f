"""The learning rates that any scheduler will give, found by stepping a copy of it."""

import copy
import inspect
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LambdaLR

from nbpkg.errors import describe
from nbpkg.optimizer.curves import Curve
from nbpkg.results.verdict import Finding, Level

_POINTS, _MAX_STEPS = 200, 2_000_000
_ROUNDED_TO_ZERO = 1e-15
_PERIODS = ("step_size", "total_iters", "T_i", "total_size", "anneal_epochs", "num_warmup_steps")


class Preview:
    """Follows a scheduler for a run of `steps`, or else to its own end. Only copies of it are stepped."""

    def __init__(self, scheduler: Any, steps: int | None) -> None:
        self.lrs: dict[int, list[float]] = {}  # of the groups that it drives, at some of the steps
        self.findings: list[Finding] = []
        self.whole = False  # whether `lrs` covers the run from its first step to its last
        self.driven = sys.maxsize  # how many groups it drives
        self._now = 0
        self._ticks = 1  # Accelerate's wrapper steps its scheduler once for each process
        if getattr(scheduler, "step_with_optimizer", False) and not scheduler.split_batches:
            self._ticks = sys.modules["accelerate"].PartialState().num_processes
        while not hasattr(scheduler, "optimizer") and hasattr(scheduler, "scheduler"):
            scheduler = scheduler.scheduler
        self.scheduler, self._steps = scheduler, steps

    def run(self) -> None:
        self.driven = min(map(_driven_groups, _leaves(self.scheduler)))
        arguments = inspect.signature(self.scheduler.step).parameters
        if "metrics" in arguments or type(self.scheduler).__name__ == "AdafactorSchedule":
            return self._add("schedule_not_followed", "note", "depends on the training, so it has no curve.")
        if any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in arguments.values()):
            text = "takes arguments in `step`, so it could not be followed."
            return self._add("schedule_not_followed", "inconclusive", text, "Audit without it.")
        now, (length, is_end) = _current_step(self.scheduler) // self._ticks, _length(self.scheduler)
        length = math.ceil(length / self._ticks)
        end = max(self._steps or (length if is_end or not length else max(length, 2 * now)), now)
        if not self._steps and not is_end:
            text = f"does not say how long the run is, so it was followed only to step {end:,}."
            level: Level = "note" if length else "inconclusive"
            self._add("unknown_length", level, text, "Pass `steps=`, the length of the run.")
        if past_end := is_end and end > length:
            text = f"was made for {length:,} steps, and the run has at least {end:,}."
            self._add("past_its_end", "warning", text, "Check its length, and how often it is stepped.")
        if end - now > _MAX_STEPS and not _is_lambda(self.scheduler):
            text = f"is too long to follow, beyond step {(end := now + _MAX_STEPS):,}."
            self._add("schedule_not_followed", "inconclusive", text, "Pass fewer `steps=`.")
        self._now = now
        self._check_in_step()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._sample(now, end)
            self.whole = bool(self._steps or length) and 0 in self.lrs
            if self._steps and end in self.lrs:
                self._check_length(end)
        except Exception as error:  # the user's own code. At the first step, the copy may be to blame.
            level = "fail" if past_end or len(self.lrs) > 1 else "inconclusive"
            text = f"raises after step {max(self.lrs, default=now):,}: {describe(error).rstrip('.')}."
            self._add("scheduler_raises", level, text, "Check its length, or audit without it.")

    def peak_to_come(self, index: int, group: dict[str, Any], peak: float) -> float:
        """Returns a group's highest learning rate from now on, or else the run's `peak`, if that is not known."""
        later = [lrs[index] for step, lrs in self.lrs.items() if step > self._now and index < len(lrs)]
        return min(max([real_lr(group["lr"]), *later]), peak) if later else peak

    def _check_in_step(self) -> None:
        """Most of torch's schedulers multiply the group's `lr`, so they carry a wrong one through the whole run."""
        last = getattr(self.scheduler, "_last_lr", []) if not _is_lambda(self.scheduler) else []
        for was, group in zip(map(real_lr, last), self.scheduler.optimizer.param_groups, strict=False):
            if abs(was - (lr := real_lr(group["lr"]))) > 1e-3 * was:
                text = f"last set a learning rate of {was:.3g}, but the optimizer has {lr:.3g}."
                advice = "To resume, create both, and only then load both their states."
                self._add("out_of_step", "inconclusive", text, advice)
                break

    def _check_length(self, end: int) -> None:
        """Finds a schedule that is over long before the run is, or still warming up when the run ends."""
        curve = {step: max(lrs) for step, lrs in self.lrs.items()}
        values, peak = list(curve.values()), max(curve.values(), default=0)
        last = max((step for step, lr in curve.items() if not lr <= 1e-8 * peak), default=end)
        if end - last > max(end / 10, 2):
            level: Level = "fail" if last < end / 2 else "warning"
            text = f"leaves the learning rate at about 0 after step {last:,}, of {end:,}."
            self._add("ends_early", level, text, "Check its length, and how often it is stepped.")
        elif len(values) > 2 and all(a < b for a, b in pairwise(values)):
            self._add("still_warming_up", "warning", f"still rises at step {end:,}.", "Shorten the warm-up.")

    def _add(self, code: str, level: Level, text: str, advice: str = "") -> None:
        self.findings.append(Finding(code, level, f"{type(self.scheduler).__name__} {text}", advice))

    def _sample(self, now: int, end: int) -> None:
        """Keeps about 200 steps, and each group's extremes between them. It stops at a bad learning rate."""
        marks, pending = set(np.linspace(0, end, _POINTS + 1).astype(int).tolist()), {}
        try:
            for step, lrs in self._every_step(now, end):
                if not all(not isinstance(lr, complex) and -_ROUNDED_TO_ZERO < lr < math.inf for lr in lrs):
                    if step < end or step == now:  # no update uses the learning rate after the last step
                        self.lrs[step] = list(map(real_lr, lrs))
                    break
                pending[step] = lrs
                if step in marks:
                    self._keep_extremes(pending)
                    pending = {step: lrs}
        finally:
            self._keep_extremes(pending)
            self.lrs = dict(sorted(self.lrs.items()))

    def _keep_extremes(self, lrs: dict[int, list[Any]]) -> None:
        steps, values = list(lrs), np.array(list(lrs.values()), float)
        for index in {0, -1, *values.argmax(0), *values.argmin(0)} if lrs else ():
            self.lrs[steps[index]] = list(map(real_lr, values[index]))

    def _every_step(self, now: int, end: int) -> Iterator[tuple[int, list[Any]]]:
        clone = _clone(self.scheduler, self.driven)
        if _is_lambda(clone):  # a function of the step, so the past is known too
            pairs = [(float(lr), id(f)) for lr, f in zip(clone.base_lrs, clone.lr_lambdas, strict=False)]
            functions = {id(function): function for function in clone.lr_lambdas}
            for step in np.unique(np.linspace(0, end, min(end, _MAX_STEPS) + 1).round()).astype(int).tolist():
                factors = {key: function(step * self._ticks) for key, function in functions.items()}
                yield step, [lr * factors[key] for lr, key in pairs]
            return
        for step in range(now, end + 1):
            for _ in range(self._ticks * (step > now)):
                clone.step()
            yield step, [group["lr"] * 1 for group in clone.optimizer.param_groups]  # copies a tensor


def real_lr(value: Any) -> float:
    """Returns a learning rate as a float, which is NaN if it is complex or infinite."""
    lr = complex(value)
    if lr.imag or math.isinf(lr.real):
        return math.nan
    return 0.0 if -_ROUNDED_TO_ZERO < lr.real < 0 else lr.real


def _is_lambda(scheduler: Any) -> bool:
    return all(getattr(type(scheduler), name, None) is getattr(LambdaLR, name) for name in ("get_lr", "step"))


def _leaves(scheduler: Any) -> list[Any]:
    """Returns the schedulers in a SequentialLR or a ChainedScheduler, or else the scheduler itself."""
    return [leaf for part in getattr(scheduler, "_schedulers", []) for leaf in _leaves(part)] or [scheduler]


def _current_step(scheduler: Any) -> int:
    parts = map(_current_step, getattr(scheduler, "_schedulers", []))
    return max(int(getattr(scheduler, "last_epoch", max(parts, default=0))), 0)


def _length(scheduler: Any) -> tuple[int, bool]:
    """Returns a number of steps, and whether the scheduler ends there.

    One that has no end gets enough steps to show its shape. The user's own code gets 0: it may end anywhere.
    """
    if parts := [_length(part) for part in getattr(scheduler, "_schedulers", [])]:
        if milestones := getattr(scheduler, "_milestones", None):
            return parts[-1][0] and milestones[-1] + parts[-1][0], parts[-1][1]
        return max(parts, key=lambda part: (part[1], not part[0], part[0]))
    known, code = dict(vars(scheduler)), [type(scheduler), *getattr(scheduler, "lr_lambdas", [])]
    for function in code[1:]:  # transformers keeps its settings in a partial
        known |= (
            {"T_max": function.total} if isinstance(function, Curve) else getattr(function, "keywords", {})
        )
    if "num_stable_steps" in known:
        return sum(known.get(f"num_{phase}_steps", 0) for phase in ("warmup", "stable", "decay")), True
    for name in ["total_steps", "T_max", "num_training_steps", *["total_iters"] * ("power" in known)]:
        if isinstance(known.get(name), int | float | np.number) and 0 < known[name] < math.inf:
            return int(known[name]), True
    modules = [getattr(getattr(each, "func", each), "__module__", None) or "" for each in code]
    if not all(module.startswith(("torch.optim.", "transformers.")) for module in modules):
        return 0, False
    periods = [*known.get("milestones", []), *(known.get(name, 0) for name in _PERIODS)]
    return int(2 * max(periods)) or 1000, False


def _driven_groups(scheduler: Any) -> int:
    """Returns how many groups a scheduler can set. Some, as StepLR, also drive one that was added later."""
    groups = len(scheduler.optimizer.param_groups)
    limits = getattr(scheduler, "min_lrs", []) if getattr(scheduler, "default_min_lr", None) is None else []
    known = len(getattr(scheduler, "base_lrs", limits)) or groups
    if known < groups:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return len(_clone(scheduler, groups).get_lr())
    return known


def _clone(scheduler: Any, groups: int) -> Any:
    """Returns a copy of the scheduler that drives a stub, with copies of the optimizer's first groups."""
    optimizer, leaves = scheduler.optimizer, _leaves(scheduler)
    stub = SimpleNamespace(defaults=dict(getattr(optimizer, "defaults", {})), step=None)
    # Parameters are shared. So is what a function refers to, which may be the whole model.
    memo = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    memo |= {id(f): copy.copy(f) for leaf in leaves for f in getattr(leaf, "lr_lambdas", [])}
    memo |= {id(each.optimizer): stub for each in [scheduler, *leaves]}
    stub.param_groups = copy.deepcopy(optimizer.param_groups, memo)[:groups]
    return copy.deepcopy(scheduler, memo)
