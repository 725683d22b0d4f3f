"""`nbpkg.compare_runs`: the first difference between two runs that rounding does not explain.

docs/watching.md explains the rule.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbpkg.errors import Error
from nbpkg.monitoring.comparison import STAGES, DifferenceRow, RunComparison
from nbpkg.monitoring.result import Run
from nbpkg.monitoring.run_file import HASH_MODULUS, Statistics
from nbpkg.monitoring.steps import EPSILON, JobReader, JobStep, epsilons
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.files import PathLike

_JUMP = 10  # an error counts if it is this many times the largest so far
_TOO_LARGE = 0.7  # once this much is allowed, a fault could pass
_NAMES = {"lr": "learning rate", "weight_decay": "weight decay"}


class _Floors(NamedTuple):
    """The relative errors that never count."""

    forward: float
    backward: float
    norm: float
    noise: float  # a tensor that is this much smaller than the usual one may be all rounding error


_IDENTICAL_WEIGHTS = _Floors(1e-3, 1e-2, 5e-3, 1e-3)
_FLOAT32 = _Floors(1e-2, 5e-2, 2e-2, 1e-3)  # once weights have drifted, a ReLU or a router may flip
_HALF = _Floors(0.08, 0.3, 0.06, 0.1)


class _Errors(NamedTuple):
    """The relative differences of the tensors of one kind that both runs have."""

    names: list[str]
    typical: np.ndarray  # the upper quartile over the samples, which ignores a few flipped ones
    rms: np.ndarray
    norm: np.ndarray


def compare_runs(a: PathLike | Run, b: PathLike | Run) -> RunComparison:
    """Finds the first step, stage and tensor at which two watched runs differ by more than rounding explains.

    Args:
        a: The run that you trust: a folder that `watch` wrote, or what `load` returned for it.
        b: The other run. It may have another device, dtype, number of ranks or micro-batch size.

    Returns:
        A RunComparison, with the `first_difference`, the `settings` that differ, and both curves in its `table`.

    Example:
        >>> for name, momentum in [("a", 0.9), ("b", 0.8)]:
        ...     _ = torch.manual_seed(0)
        ...     model = torch.nn.Linear(4, 2)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        ...     with nbpkg.watch(name):
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        >>> nbpkg.compare_runs("a", "b").first_difference.reason
        'momentum is 0.9 in a, and 0.8 in b'
    """
    readers = [JobReader(_folder_of(run)) for run in (a, b)]
    comparer, rows = _Comparer(), []
    settings: list[dict[str, Any]] = []
    steps = [iter(reader) for reader in readers]
    with np.errstate(all="ignore"):
        for pair in zip(*steps, strict=False):
            settings = settings or [step.first.values["settings"] for step in pair]
            if not all(map(JobReader.is_complete, readers, pair)):
                break
            comparer.see(*pair)
            rows.append(_row(*pair))
    if not rows:
        raise Error(
            "These runs have no step in common that all their ranks recorded. `nbpkg.load` on each says why."
        )
    lengths = [len(rows) + sum(1 for _ in each) for each in steps]
    ends = [reader.readers[min(reader.readers)].last for reader in readers]
    comparer.see_ends(len(rows), *ends)
    findings = comparer.findings
    if max(lengths) > len(rows):
        findings.append(
            Finding("lengths_differ", "note", f"Only the first {len(rows):,} steps are in both runs.")
        )
    return RunComparison._from_rows(rows, comparer.first, comparer.layers, settings, findings)


def _folder_of(run: PathLike | Run) -> PathLike:
    if isinstance(run, Run) and run._folder is None:
        raise Error("This Run was loaded from a saved table, which lacks its statistics. Pass its folder.")
    return run._folder or "" if isinstance(run, Run) else run


def _row(a: JobStep, b: JobStep) -> dict[str, Any]:
    row: dict[str, Any] = {"step": a.number}
    for side, step in (("a", a), ("b", b)):
        lr = next(iter(step.first.values["lrs"]), None)
        row |= {f"loss_{side}": step.loss, f"grad_norm_{side}": step.gradient_norms()[0], f"lr_{side}": lr}
    return row


Difference = tuple[str, str, str]  # the stage, the name and the reason


class _Comparer:
    """Sees the steps of both runs in order, and remembers how far rounding has taken them apart."""

    def __init__(self) -> None:
        self.first: DifferenceRow | None = None
        self.findings: list[Finding] = []
        self.layers: list[dict[str, Any]] = []
        self._history: dict[tuple[str, str, str], float] = defaultdict(float)  # the largest errors so far
        self._judges_values = True
        self._previous: tuple[JobStep, JobStep] | None = None

    def see(self, a: JobStep, b: JobStep) -> None:
        same_order = _same_order(a, b)
        errors = {
            kind: self._errors(a, b, kind, same_order)
            for kind in ("forward", "backward", "unclipped", "buffers")
        }
        self._add_layers(a.number, errors["unclipped"])
        if self.first is None:
            self._check_random_values(a, b, same_order)
            found = [*_hyperparameters(a, b), *self._weights(a, b), *_batch(a, b), *_nonfinite(a, b)]
            if not (a.skipped or b.skipped):
                found += [*_clipping(a, b), *_wrong_updates(a, b), *_missing_gradients(a, b)]
            if self._judges_values:
                found += self._values(a, b, errors)
            if found:
                stage, name, reason = min(found, key=lambda each: STAGES.index(each[0]))
                self.first = {"step": a.number, "stage": stage, "name": name, "reason": reason}
        self._previous = a, b

    def see_ends(self, steps: int, *ends: dict[str, Any]) -> None:
        """Finds a NaN at which one job broke off before its step was written."""
        found = [
            each["nonfinite"] if (each.get("nonfinite") or {}).get("skipped") is False else None
            for each in ends
        ]
        for side, one, other in (("a", *found), ("b", *found[::-1])):
            is_first = (
                one and one["step"] <= steps and (self.first is None or one["step"] < self.first["step"])
            )
            if one and is_first and (other is None or other["step"] > one["step"]):
                reason = f"only {side} has a NaN or inf"
                self.first = {
                    "step": one["step"],
                    "stage": one["stage"],
                    "name": one["name"],
                    "reason": reason,
                }

    def _give_up(self, code: str, text: str, advice: str) -> None:
        if self._judges_values:
            text += " From there on, only batches, hyperparameters, clipping and NaNs were compared."
            self.findings.append(Finding(code, "inconclusive", text, advice))
        self._judges_values = False

    def _check_random_values(self, a: JobStep, b: JobStep, same_order: bool) -> None:
        states = [step.values("rng") for step in (a, b)]
        settings = [step.first.values["settings"] for step in (a, b)]
        kernels = [(each["device"].partition(":")[0], each["dtypes"], each["autocast"]) for each in settings]
        # A card's dropout mask also depends on the dtype.
        same_kernels = kernels[0] == kernels[1] or kernels[0][0] == kernels[1][0] == "cpu"
        if all(map(any, states)) and not (states[0] == states[1] and same_order and same_kernels):
            text = f"From step {a.number}, the models use different random values, as dropout does."
            self._give_up("random_values_differ", text, "Set dropout to 0 in both runs.")
        if a.skipped != b.skipped:
            text = f"A loss scaler skipped step {a.number} in only one run."
            self._give_up("skips_differ", text, "Start both with a lower loss scale.")

    def _weights(self, a: JobStep, b: JobStep) -> Iterator[Difference]:
        """Compares the initial weights, and later any change to them that was not the optimizer's."""
        x, y = _common(a["weights"], b["weights"])
        if self._previous is None:
            only = sorted(set(a["weights"].names) ^ set(b["weights"].names))
            if only:
                text = f"Only one run has {listed(only)}."
                advice = "Give both the same parameter names, and the same tensor and pipeline parallelism."
                self.findings.append(Finding("unmatched", "inconclusive", text, advice))
            epsilon = np.maximum(epsilons(x), epsilons(y))[:, None]
            differs = np.abs(x.samples - y.samples) > (4 * epsilon + 1e-5) * np.abs(x.samples) + 1e-7
            for row in np.flatnonzero(differs.any(1) | (x.numel != y.numel))[:1]:
                yield "weights", x.keys[row].name, "the initial values differ"
            return
        changed = [_changed_outside(*steps) for steps in zip(self._previous, (a, b), strict=True)]
        for side, one, other in (("a", *changed), ("b", *changed[::-1])):
            for name in (
                name for name, size in one.items() if size > 1e-5 and other.get(name, math.inf) < size / 10
            ):
                yield "weights", name, f"something other than the optimizer's step changed it in {side}"

    def _errors(self, a: JobStep, b: JobStep, kind: str, same_order: bool) -> _Errors:
        x, y = _common(*(_unclipped(step) if kind == "unclipped" else step[kind] for step in (a, b)))
        is_activation = kind in ("forward", "backward")
        if (
            kind == "backward" and len(a.ranks) != len(b.ranks)
        ) or not x.keys:  # gradients are averaged over ranks
            return _Errors([], *np.zeros((3, 0)))
        size = np.maximum(x.norm / np.sqrt(x.numel), y.norm / np.sqrt(y.numel))
        least = self._floors(a, b).noise * np.nanmedian(size) * (kind != "forward") + 1e-30
        norm = np.abs(x.norm / np.sqrt(x.numel) - y.norm / np.sqrt(y.numel)) / np.maximum(size, least)
        sampled = np.sqrt(np.maximum((x.samples**2).mean(1), (y.samples**2).mean(1)))
        differences = np.abs(x.samples - y.samples) / np.fmax(np.fmax(size, sampled), least)[:, None]
        if is_activation:  # then the same positions may hold other tokens
            is_comparable = x.numel == y.numel
            differences, norm = differences * (same_order & is_comparable)[:, None], norm * is_comparable
        errors = np.quantile(differences, 0.75, axis=1), np.sqrt((differences**2).mean(1)), norm
        return _Errors(x.names, *(np.nan_to_num(each, posinf=0) for each in errors))

    def _floors(self, a: JobStep, b: JobStep) -> _Floors:
        for step in (a, b):
            settings = step.first.values["settings"]
            dtypes = {
                settings["autocast"],
                *settings["dtypes"],
                *(key.dtype for key in step.first["forward"].keys),
            }
            if settings["reduced_precision"] or dtypes & EPSILON.keys():
                return _HALF
        x, y = _common(a["weights"], b["weights"])
        return _IDENTICAL_WEIGHTS if np.array_equal(x.samples, y.samples) else _FLOAT32

    def _values(self, a: JobStep, b: JobStep, errors: dict[str, _Errors]) -> list[Difference]:
        """Rounding errors grow gradually, with depth and with time. A fault makes one jump."""
        floors, history = self._floors(a, b), self._history
        loss_error = abs(a.loss - b.loss) / max(abs(a.loss), abs(b.loss), history["loss", "", "size"], 1e-30)
        history["loss", "", "size"] = max(history["loss", "", "size"], np.nan_to_num(abs(a.loss) / 4))
        loss = _Errors(["the loss"], np.zeros(1), np.zeros(1), np.nan_to_num([loss_error]))
        chain = {"forward": errors["forward"], "loss": loss}
        chain |= {} if a.skipped or b.skipped else {kind: errors[kind] for kind in ("backward", "unclipped")}
        chain["buffers"] = errors["buffers"]
        drift = max(history["forward", "", "typical"], *errors["forward"].typical, 0)
        alarm = suspect = None
        for kind, found in chain.items():
            is_gradient = kind in ("backward", "unclipped")
            floor = max(floors.backward, 3 * math.sqrt(drift)) if is_gradient else floors.forward
            upstream = 0.0
            for name, typical, rms, norm in zip(*found, strict=True):
                usual = max(history[kind, name, "typical"], history[kind, "", "typical"], upstream)
                allowed = max(floor, _JUMP * usual)
                allowed_norm = max(
                    floors.norm, _JUMP * max(history[kind, name, "norm"], history[kind, "", "norm"])
                )
                allowed_norm = max(
                    allowed_norm, 3 * (usual if kind != "loss" else drift), is_gradient * math.sqrt(drift)
                )
                if not alarm and (typical > allowed or norm > allowed_norm):
                    alarm = kind, name, max(typical, norm)
                if not suspect and max(rms, norm) > max(
                    _JUMP * max(usual, history[kind, name, "rms"]), floor / 10
                ):
                    suspect = (kind, name, max(rms, norm)) if a.number and not alarm else None
                if (
                    kind != "buffers" and typical > 2 * history[kind, name, "typical"]
                ):  # this batch rounds worse
                    upstream = max(upstream, typical)
        if alarm:
            kind, name, error = suspect or alarm
            what = {
                "forward": "its output",
                "loss": "it",
                "backward": "its output's gradient",
                "unclipped": "its gradient",
            }
            stage = {"loss": "forward", "unclipped": "backward"}.get(kind, kind)
            return [
                (stage, name, f"{what.get(kind, 'it')} differs by {error:.1%}, more than rounding explains")
            ]
        for kind, found in chain.items():
            for measure in ("typical", "rms", "norm"):
                values = getattr(found, measure)
                for name, value in [
                    *zip(found.names, values, strict=True),
                    ("", np.median(values) if len(values) else 0),
                ]:
                    history[kind, name, measure] = max(history[kind, name, measure], value)
        if (
            _JUMP * history["unclipped", "", "norm"] > _TOO_LARGE
            or _JUMP * history["forward", "", "typical"] > _TOO_LARGE
        ):
            text = f"From step {a.number + 1}, the runs have drifted too far apart to tell a fault from rounding."
            self._give_up(
                "drift", text, "To look further, start both runs from one checkpoint near that step."
            )
        return []

    def _add_layers(self, step: int, errors: _Errors) -> None:
        """Adds the error of each layer's gradients, for the heat map."""
        by_layer = defaultdict(list)
        for name, rms, norm in zip(errors.names, errors.rms, errors.norm, strict=True):
            layer = (
                found[0]
                if (found := re.match(r"(.*?\.)?\d+(?=\.)", name))
                else name.rpartition(".")[0] or name
            )
            by_layer[layer].append(max(rms, norm))
        self.layers += [
            {"step": step, "layer": layer, "error": max(each)} for layer, each in by_layer.items()
        ]


def _common(x: Statistics, y: Statistics) -> tuple[Statistics, Statistics]:
    """Returns the rows and the samples that both have."""
    known = set(y.names)
    names = [name for name in x.names if name in known]
    x, y, width = x.select(names), y.select(names), min(x.samples.shape[1], y.samples.shape[1])
    x.samples, y.samples = x.samples[:, :width], y.samples[:, :width]
    return x, y


def _unclipped(step: JobStep) -> Statistics:
    """Returns the gradients before clipping, last layer first. A norm that cannot be derived is NaN."""
    gradient = step["gradient"]
    known = set(step["unclipped"].names)
    found = Statistics(gradient.keys, gradient.numel, gradient.norm / step.clipping, gradient.samples)
    found = found.select([name for name in reversed(gradient.names) if name in known])
    found.samples = step["unclipped"].select(found.names).samples
    return found


def _hyperparameters(a: JobStep, b: JobStep) -> Iterator[Difference]:
    stage = "update" if a.number else "settings"
    algorithms = [step.first.values["optimizer"] for step in (a, b)]
    if algorithms[0] != algorithms[1] and all("." not in each for each in algorithms):
        yield stage, "the optimizer", "it is {} in a, and {} in b".format(*algorithms)
    both = set(a["weights"].names) & set(b["weights"].names)
    for name in (name for name in a["weights"].names if name in both):
        x, y = a.hyperparameters.get(name), b.hyperparameters.get(name)
        if x is None or y is None:
            if (x or y) and name in {*(a if x else b)["gradient"].names}:
                yield stage, name, f"only the optimizer of {'a' if x else 'b'} holds it"
            continue
        for key in (key for key in x if x[key] != y.get(key, x[key]) and None not in (x[key], y[key])):
            if np.shape(x[key]) != np.shape(y[key]) or not np.allclose(x[key], y[key], rtol=1e-5, atol=0):
                one, other = (
                    f"{each[key]:.6g}" if isinstance(each[key], float) else each[key] for each in (x, y)
                )
                yield stage, name, f"{_NAMES.get(key, key)} is {one} in a, and {other} in b"
                return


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


def _same_order(a: JobStep, b: JobStep) -> bool:
    return _sizes(a) == _sizes(b) and not _hashes_differ(a, b, 1)


def _batch(a: JobStep, b: JobStep) -> Iterator[Difference]:
    for name in _hashes_differ(a, b, 0):
        yield "batch", name, "the runs get different data"


def _nonfinite(a: JobStep, b: JobStep) -> Iterator[Difference]:
    found = [[each for each in step.values("nonfinite") if each and not each["skipped"]] for step in (a, b)]
    for side, one, other in (("a", *found), ("b", *found[::-1])):
        if one and not other:
            first = min(one, key=lambda each: STAGES.index(each["stage"]))
            yield first["stage"], first["name"], f"only {side} has a NaN or inf"


def _missing_gradients(a: JobStep, b: JobStep) -> Iterator[Difference]:
    """An expert that got no tokens is not called, so only parameters that were called count."""
    for side, one, other in (("a", a, b), ("b", b, a)):
        lacking = set(other["weights"].names).difference(other["gradient"].names, *other.values("uncalled"))
        for name, norm in zip(one["gradient"].names[::-1], one["gradient"].norm[::-1], strict=True):
            if name in lacking and name in one.hyperparameters and name in other.hyperparameters and norm > 0:
                yield "backward", name, f"it has a gradient only in {side}"
                return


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
    elif (
        math.isfinite(after_a * after_b)
        and np.isnan(a.clipping).mean() > 0.1
        and not np.isnan(b.clipping).any()
    ):
        yield "update", "the gradients", "only a clips them by value"
    elif (
        math.isfinite(after_a * after_b)
        and np.isnan(b.clipping).mean() > 0.1
        and not np.isnan(a.clipping).any()
    ):
        yield "update", "the gradients", "only b clips them by value"


def _wrong_updates(a: JobStep, b: JobStep) -> Iterator[Difference]:
    """Each update was checked against its own settings. One that could not be is compared by its size."""
    x, y = _common(a["update"], b["update"])
    for side, one, other in (("a", x, y), ("b", y, x)):
        if (one.norm > 1).any() and not (other.norm > 1).any():
            yield (
                "update",
                one.keys[int(one.norm.argmax())].name,
                f"in {side}, it is not what the optimizer's settings give",
            )
    is_float32 = not any(key.dtype in EPSILON for key in x.keys + y.keys)
    if is_float32 and x.keys and (min(*x.norm, *y.norm) < 0 or min(max(x.norm), max(y.norm)) > 1):
        sizes, gradients = (
            [np.abs(each.samples).sum() for each in (x, y)],
            _common(a["gradient"], b["gradient"]),
        )
        drift = np.abs(gradients[0].samples - gradients[1].samples).sum() / np.abs(gradients[0].samples).sum()
        if np.abs(x.samples - y.samples).sum() > (0.05 + _JUMP * drift) * max(sizes):
            row = int(np.abs(x.samples - y.samples).sum(1).argmax())
            yield "update", x.keys[row].name, "the gradients agree, and the updates do not"


def _changed_outside(before: JobStep, after: JobStep) -> dict[str, float]:
    """Returns how much of each float32 parameter's change the update does not account for, relative to its size."""
    old, new = _common(before["weights"], after["weights"])
    updates = dict(zip(before["update"].names, before["update"].samples, strict=True))
    return {
        key.name: float(np.abs(y - x - updates.get(key.name, 0)).max() / (np.abs([x, y]).max() + 1e-30))
        for key, x, y in zip(old.keys, old.samples, new.samples, strict=True)
        if key.dtype not in EPSILON
    }
