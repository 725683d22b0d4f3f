"""Tells a fault from drift: rounding errors grow gradually, with depth and with time, and a fault makes a jump."""

import math
import re
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from nbpkg.monitoring.exact_rules import Difference, same_order
from nbpkg.monitoring.run_file import Statistics, producer_of
from nbpkg.monitoring.steps import EPSILON, JobStep, common

_JUMP = 10  # an error counts if it is this many times the largest so far
_ROUNDING = 2**-8  # of bfloat16; a smaller jump is measured from at least this
_TOO_LARGE = 0.7  # once this much is allowed, a fault could pass
_GRADIENTS = ("backward", "unclipped")


class _Floors(NamedTuple):
    """The relative errors that never count."""

    forward: float
    backward: float
    norm: float
    noise: float  # a tensor that is this much smaller than the usual one may be all rounding error


_IDENTICAL_WEIGHTS = _Floors(1e-3, 1e-2, 5e-3, 1e-3)
_FLOAT32 = _Floors(1e-2, 5e-2, 2e-2, 1e-3)  # once weights have drifted, a ReLU or a router may flip
_HALF = _Floors(0.04, 0.3, 0.06, 0.1)


class Errors(NamedTuple):
    """The relative differences of the tensors of one kind that both runs have."""

    names: list[str]
    typical: np.ndarray  # the upper quartile over the samples, which ignores a few flipped ones
    rms: np.ndarray
    norm: np.ndarray
    is_biased: np.ndarray  # whether the differences mostly shift or scale the tensor, which rounding does not
    slack: np.ndarray  # multiplies the limits of a small tensor, whose elements may all be near 0 by chance


class Drift:
    """Sees the steps of both runs in order, and remembers how far rounding has taken them apart."""

    def __init__(self) -> None:
        # By kind, name and measure. The name "" has the median over all tensors of that kind.
        self._largest: dict[tuple[str, str, str], float] = defaultdict(float)
        self._recent: deque[float] = deque(maxlen=20)  # the gradients' largest median error, after each step
        self._experts: set[str] = set()  # their names, without numbers

    @property
    def is_too_large(self) -> bool:
        usual = max(self._largest["unclipped", "", "norm"], self._largest["forward", "", "typical"])
        return _JUMP * usual > _TOO_LARGE

    def errors(self, a: JobStep, b: JobStep) -> dict[str, Errors]:
        """Returns the errors of each kind of tensor, in the order in which a step computes them."""
        noise, is_ordered = _floors(a, b).noise, same_order(a, b)
        pairs = {"forward": common(a["forward"], b["forward"])}
        if not (a.skipped or b.skipped):
            if len(a.ranks) == len(b.ranks):  # or each rank's loss is the mean of another number of samples
                pairs["backward"] = common(a["backward"], b["backward"])
            pairs["unclipped"] = common(_unclipped(a), _unclipped(b))
        pairs["buffers"] = common(a["buffers"], b["buffers"])
        found = {kind: self._errors(kind, *pair, noise, is_ordered) for kind, pair in pairs.items()}
        size = max(abs(a.loss), abs(b.loss), self._remember(("loss", "", "size"), abs(a.loss)) / 4, 1e-30)
        loss = Errors(["the loss"], *np.nan_to_num([[0], [0], [abs(a.loss - b.loss) / size], [False], [1]]))
        return {"forward": found["forward"], "loss": loss} | found

    def _remember(self, key: tuple[str, str, str], value: float) -> float:
        self._largest[key] = max(self._largest[key], value if math.isfinite(value) else 0)
        return self._largest[key]

    def _errors(self, kind: str, x: Statistics, y: Statistics, noise: float, is_ordered: bool) -> Errors:
        rms_x, rms_y = x.norm / np.sqrt(x.numel), y.norm / np.sqrt(y.numel)
        size = np.maximum(rms_x, rms_y)
        usual = float(np.median(size[np.isfinite(size)])) if np.isfinite(size).any() else 0
        # Once the loss is near 0, all gradients may be rounding error.
        least = (
            max(noise * usual, 1e-4 * self._remember((kind, "", "size"), usual)) * (kind != "forward") + 1e-30
        )
        norm = np.abs(rms_x - rms_y) / np.maximum(size, least)
        sampled = np.sqrt(np.maximum((x.samples**2).mean(1), (y.samples**2).mean(1)))
        differences = (x.samples - y.samples) / np.fmax(np.fmax(size, sampled), least)[:, None]
        if kind in ("forward", "backward"):  # in another order, the same positions hold other tokens
            # So do those of all experts, once a router has sent one of them more tokens in one run.
            groups = np.array([re.sub(r"\d+", "", name) for name in x.names], str)
            self._experts.update(groups[x.numel != y.numel])
            differences[[not is_ordered or group in self._experts for group in groups]] = 0
            norm *= x.numel == y.numel
        typical, rms = np.quantile(np.abs(differences), 0.75, axis=1), np.sqrt((differences**2).mean(1))
        is_biased = (norm > rms / 2) | (np.abs(differences.sum(1)) > 3 * np.linalg.norm(differences, axis=1))
        slack = np.sqrt(np.maximum(1, 32 / x.numel * (kind != "buffers")))
        return Errors(x.names, *np.nan_to_num([typical, rms, norm, is_biased, slack], posinf=0))

    def jump(self, a: JobStep, b: JobStep, errors: dict[str, Errors]) -> tuple[Difference | None, bool]:
        """Returns the first tensor whose error jumps, and whether that rules rounding out. The rest is drift."""
        floors, largest, weights = _floors(a, b), self._largest, _weight_errors(a, b)
        forward = max([largest["forward", "", "typical"], *errors["forward"].typical])
        # Where training is chaotic, drift grows fast, and the errors of the loss and gradients jump with no fault.
        is_chaotic = bool(self._recent) and self._recent[-1] > max(1e-3, _JUMP * self._recent[0])
        suspect = doubtful = None  # the first sign of a jump, and the first jump that rounding might explain
        for kind, found in errors.items():
            # A ReLU that flips changes a whole element, so a gradient's error goes with the root of forward's.
            flips = math.sqrt(forward) if kind in _GRADIENTS else 0
            floor = max(floors.backward, 3 * flips) if kind in _GRADIENTS else floors.forward
            upstream = forward / 3 if kind in ("loss", "buffers") else 0
            upstream = max([upstream, *weights.values()]) if kind == "buffers" else upstream
            for name, typical, rms, norm, is_biased, slack in zip(*found, strict=True):
                usual = max(largest[kind, name, "typical"], largest[kind, "", "typical"], upstream)
                usual = max(usual, weights.get(name, 0) / 3 if kind == "forward" else 0)
                usual_norm = max(largest[kind, name, "norm"], largest[kind, "", "norm"])
                norm_limit = max(floors.norm, min(_JUMP * usual_norm, 0.1 + 4 * usual_norm), 3 * usual, flips)
                is_large = typical > slack * max(floor, _JUMP * usual) or norm > slack * norm_limit
                usual_norm = max(usual_norm, usual / 3, _ROUNDING)
                if name.endswith("running_var"):  # an average of outputs cannot drift further than they do
                    usual_norm = min(usual_norm, max(4 * _ROUNDING, forward / 3))
                if kind in _GRADIENTS:
                    is_fault, is_jump = is_large, norm > slack * max(0.1, 5 * usual_norm)
                else:
                    times = max(typical / max(usual, _ROUNDING), norm / usual_norm) / slack
                    is_fault, is_jump = is_large or (times > 4 and is_biased), times > 3
                if is_fault and (not is_chaotic or (is_large and kind in ("forward", "buffers"))):
                    return _described(a, *suspect or doubtful or (kind, name, max(typical, norm))), True
                if (is_fault or is_jump) and not doubtful:
                    doubtful = kind, name, max(typical, norm)
                before = max(usual, largest[kind, name, "rms"], largest[kind, name, "norm"], floor / 100)
                if max(rms, norm) > _JUMP * before and a.number and not (suspect or doubtful):
                    suspect = kind, name, max(rms, norm)
                if kind != "buffers" and typical > 2 * largest[kind, name, "typical"]:
                    upstream = max(upstream, typical)  # this batch rounds worse
        for kind, found in errors.items():
            for measure in ("typical", "rms", "norm") if found.names else ():
                values = getattr(found, measure)
                for name, value in [*zip(found.names, values, strict=True), ("", np.median(values))]:
                    self._remember((kind, name, measure), value)
        self._recent.append(largest["unclipped", "", "typical"])
        return _described(a, *doubtful) if doubtful else None, False


def _described(step: JobStep, kind: str, name: str, error: float) -> Difference:
    what = {"forward": "its output", "unclipped": "its gradient"}.get(kind, "it")
    if kind == "backward":
        what = f"the gradient that then reaches {name}"
        name = producer_of(name, dict(zip(step[kind].names, step[kind].norm, strict=True)))
    stage = {"loss": "forward", "unclipped": "backward"}.get(kind, kind)
    return stage, name, f"{what} differs by {error:.1%} of the larger"


def _floors(a: JobStep, b: JobStep) -> _Floors:
    for step in (a, b):
        settings = step.first.values["settings"]
        dtypes = {settings["autocast"], *settings["dtypes"], *(key.dtype for key in step["forward"].keys)}
        if settings["reduced_precision"] or dtypes & EPSILON.keys():
            return _HALF
    x, y = common(a["weights"], b["weights"])
    return _IDENTICAL_WEIGHTS if np.array_equal(x.samples, y.samples) else _FLOAT32


def _weight_errors(a: JobStep, b: JobStep) -> dict[str, float]:
    """Returns the relative error that the drift of each module's own weight and bias explains in its output.

    Adam turns a gradient that is all rounding error, such as that of a bias before a norm, into full steps.
    """
    x, y = common(a["weights"], b["weights"])
    errors = dict(zip(x.names, np.sqrt(((x.samples - y.samples) ** 2).mean(1)), strict=True))
    sizes = dict(zip(x.names, np.sqrt((x.samples**2).mean(1)) + 1e-30, strict=True))
    outputs = a["forward"]
    return {
        name: max(
            errors.get(f"{name}.bias", 0) / size,
            errors.get(f"{name}.weight", 0) / sizes.get(f"{name}.weight", 1),
        )
        for name, size in zip(outputs.names, outputs.norm / np.sqrt(outputs.numel) + 1e-30, strict=True)
    }


def _unclipped(step: JobStep) -> Statistics:
    """Returns the gradients before clipping, last layer first. A norm that cannot be derived is NaN."""
    gradient = step["gradient"]
    known = set(step["unclipped"].names)
    found = Statistics(gradient.keys, gradient.numel, gradient.norm / step.clipping.factors, gradient.samples)
    found = found.select([name for name in reversed(gradient.names) if name in known])
    found.samples = step["unclipped"].select(found.names).samples
    return found
