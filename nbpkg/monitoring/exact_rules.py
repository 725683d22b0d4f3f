"""Differences between two runs that drift cannot hide: hyperparameters, batches, clipping and the updates' checks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbpkg.monitoring.run_file import HASH_MODULUS
from nbpkg.monitoring.steps import EPSILON, JobStep, common, epsilons

Difference = tuple[str, str, str]  # the stage, the name and the reason
Pair = tuple[JobStep, JobStep]
_NAMES = {"lr": "learning rate", "weight_decay": "weight decay"}


def differences(a: JobStep, b: JobStep, previous: Pair | None) -> Iterator[Difference]:
    yield from _hyperparameters(a, b)
    yield from _initial_weights(a, b) if previous is None else _changes_outside_the_optimizer(a, b, previous)
    yield from (("batch", name, "the runs get different data") for name in _hashes_differ(a, b, 0))
    if not (a.skipped or b.skipped):
        for side, one, other in (("a", a, b), ("b", b, a)):
            yield from _gradients(side, one, other)
        yield from _clipping(a, b)
        yield from _updates(a, b, previous)


def _hyperparameters(a: JobStep, b: JobStep) -> Iterator[Difference]:
    stage = "update" if a.number else "settings"
    algorithms = [step.first.values["optimizer"] for step in (a, b)]
    if algorithms[0] != algorithms[1] and all("." not in each for each in algorithms):
        yield stage, "the optimizer", "it is {} in a, and {} in b".format(*algorithms)
    both = set(a["weights"].names) & set(b["weights"].names)
    differing: dict[str, dict[str, str]] = defaultdict(dict)  # by hyperparameter and parameter
    shared = set()  # the hyperparameters that some parameter has alike in both runs, and not as 0
    for name in (name for name in a["weights"].names if name in both):
        x, y = a.hyperparameters.get(name), b.hyperparameters.get(name)
        if x is None or y is None:
            if (x or y) and name in {*(a if x else b)["gradient"].names}:
                yield stage, name, f"only the optimizer of {'a' if x else 'b'} holds it"
            continue
        for key in (key for key in x if None not in (x[key], y.get(key))):
            if not _is_close(x[key], y[key]):
                shown = (f"{each[key]:.6g}" if isinstance(each[key], float) else each[key] for each in (x, y))
                differing[key][name] = "is {} in a, and {} in b".format(*shown)
            elif x[key]:
                shared.add(key)
    for key, by_name in differing.items():
        label, (name, values) = _NAMES.get(key, key), next(iter(by_name.items()))
        if key in shared:
            yield stage, name, f"its {label} {values}"
        else:
            yield stage, f"the {label}", f"for {name}, it {values}"


def _is_close(x: Any, y: Any) -> bool:
    return x == y or (np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-5, atol=0))


def _initial_weights(a: JobStep, b: JobStep) -> Iterator[Difference]:
    x, y = common(a["weights"], b["weights"])
    epsilon = np.maximum(epsilons(x), epsilons(y))[:, None]
    differs = np.abs(x.samples - y.samples) > (4 * epsilon + 1e-5) * np.abs(x.samples) + 1e-7
    for row in np.flatnonzero(differs.any(1) | (x.numel != y.numel)):
        yield "weights", x.keys[row].name, "the initial values differ"


def _changes_outside_the_optimizer(a: JobStep, b: JobStep, previous: Pair) -> Iterator[Difference]:
    changes = _unexplained_change(previous[0], a), _unexplained_change(previous[1], b)
    for side, (one, other) in (("a", changes), ("b", changes[::-1])):
        for name, size in one.items():
            if size > 1e-5 and other.get(name, math.inf) < size / 10:
                yield "weights", name, f"something other than the optimizer's step changed it in {side}"


def _unexplained_change(before: JobStep, after: JobStep) -> dict[str, float]:
    """Returns how much of each float32 parameter's change the update does not account for, relative to its size."""
    old, new = common(before["weights"], after["weights"])
    updates = dict(zip(before["update"].names, before["update"].samples, strict=True))
    return {
        key.name: float(np.abs(y - x - updates.get(key.name, 0)).max() / (np.abs([x, y]).max() + 1e-30))
        for key, x, y in zip(old.keys, old.samples, new.samples, strict=True)
        if key.dtype not in EPSILON
    }


def _batches(step: JobStep) -> dict[str, np.ndarray]:
    """Returns each input's hashes and squared norm, summed over the ranks. The norm of integers is NaN."""
    found: dict[str, np.ndarray] = {}
    for batch in step.values("batch"):
        for name, values in batch.items():
            found[name] = found.get(name, 0) + np.array(values, float)
    return found


def _hashes_differ(a: JobStep, b: JobStep, which: int) -> list[str]:
    x, y = _batches(a), _batches(b)
    shapes = [step.values("shapes") for step in (a, b)]
    dtypes = {
        (name, each[0])
        for ranks in shapes
        for calls in ranks
        for call in calls
        for name, each in call.items()
    }
    names, found = [name for name in x if name in y], []
    # An input that every micro-batch shares, such as a mask, does not add up when they are split otherwise.
    for name in names if _sizes(a) == _sizes(b) else names[:1]:
        if np.isnan(x[name][2]) or np.isnan(y[name][2]):
            differs = (x[name][which] - y[name][which]) % HASH_MODULUS != 0
        else:
            tolerance = 0.05 if any((name, half) in dtypes for half in EPSILON) else 2e-3
            differs = abs(x[name][which] - y[name][which]) > tolerance * math.sqrt(x[name][2])
            differs |= abs(x[name][2] - y[name][2]) > tolerance * x[name][2]
        found += [name] * bool(differs)
    return found


def _sizes(step: JobStep) -> list[Any]:
    return [[next(iter(call.values()), [0, 0])[1] for call in calls] for calls in step.values("shapes")]


def same_order(a: JobStep, b: JobStep) -> bool:
    return _sizes(a) == _sizes(b) and not _hashes_differ(a, b, 1)


def _gradients(side: str, one: JobStep, other: JobStep) -> Iterator[Difference]:
    """Yields the gradients that only this side has, or that only it changes after backward."""
    # An expert that got no tokens is not called, and so has no gradient.
    lacking = set(other.hyperparameters).difference(other["gradient"].names, *other.values("uncalled"))
    for name, norm in zip(one["gradient"].names[::-1], one["gradient"].norm[::-1], strict=True):
        if name in lacking and name in one.hyperparameters and norm > 0:
            yield "backward", name, f"it has a gradient only in {side}"
    if (changed := one.clipping.exceptions) and not other.clipping.exceptions:
        if len(changed) > max(2, len(one["gradient"].keys) / 10):
            yield "update", "the gradients", f"only {side} clips them by value, or one by one"
        else:
            yield "backward", changed[0], f"its gradient is changed or clipped after backward only in {side}"


def _clipping(a: JobStep, b: JobStep) -> Iterator[Difference]:
    """With one limit, the factors of clipping can differ by no more than the norms do, however far runs drift."""
    (before_a, after_a), (before_b, after_b) = a.gradient_norms(), b.gradient_norms()
    is_half = any(key.dtype in EPSILON for step in (a, b) for key in step.first["gradient"].keys)
    if min(after_a, after_b) > 0 and math.isfinite(before_a * before_b):
        factors, norms = (
            abs(math.log(after_a / before_a * before_b / after_b)),
            abs(math.log(before_a / before_b)),
        )
        if factors > 1.5 * norms + (0.02 if is_half else 1e-3):
            reason = (
                f"clipping scales them by {after_a / before_a:.3g} in a, and by {after_b / before_b:.3g} in b"
            )
            yield "update", "the gradients", reason


def _updates(a: JobStep, b: JobStep, previous: Pair | None) -> Iterator[Difference]:
    """Each update was checked against its own settings. One that could not be is compared with the other."""
    x, y = common(a["update"], b["update"])
    for side, one, other in (("a", x, y), ("b", y, x)):
        if (one.norm > 1).any() and not (other.norm > 1).any():
            reason = f"in {side}, it is not what the optimizer's settings give"
            yield "update", one.keys[int(one.norm.argmax())].name, reason
    if previous:
        resets = [_reset_states(*steps) for steps in zip(previous, (a, b), strict=True)]
        for name in sorted(resets[0] ^ resets[1]):
            yield "update", name, f"its optimizer state was reset only in {'a' if name in resets[0] else 'b'}"
    is_float32 = not any(key.dtype in EPSILON for key in x.keys + y.keys)
    if is_float32 and x.keys and (min(*x.norm, *y.norm) < 0 or min(max(x.norm), max(y.norm)) > 1):
        first, second = (each.samples for each in common(a["gradient"], b["gradient"]))
        drift = np.abs(first - second).sum() / np.abs(first).sum()
        errors = np.abs(x.samples - y.samples).sum(1)
        if errors.sum() > (0.05 + 10 * drift) * max(np.abs(each.samples).sum() for each in (x, y)):
            yield "update", x.keys[int(errors.argmax())].name, "the gradients agree, and the updates do not"


def _reset_states(before: JobStep, after: JobStep) -> set[str]:
    """Returns the parameters whose step count has gone back."""
    old, new = common(before["update"], after["update"])
    return {name for name, was, now in zip(old.names, old.numel, new.numel, strict=True) if now < was}
