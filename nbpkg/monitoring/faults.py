"""The faults that one run shows by itself. Each class sees every step, and then reports."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbpkg.monitoring.steps import EPSILON, FLOAT32_EPSILON, JobStep
from nbpkg.results.verdict import Finding, Level, listed

MIN_STEPS = 3  # that a parameter must stay unchanged for
_MIN_STEPS_OF_ZEROS = 10  # LoRA's A has a zero gradient until B has moved
_REPLICATING = {"DistributedDataParallel", "FSDP2"}
_SOURCES = {  # in the order of a step
    "weights": "the initial",
    "batch": "the batch's",
    "forward": "the forward of",
    "backward": "the backward of",
    "buffers": "the buffer",
    "update": "the update of",
}
_ADVICE = {
    "batch": "Check the data pipeline. That batch is in `run.nan_batch()`.",
    "weights": "Check how the weights are initialized or loaded.",
    "update": "The gradients were finite. Check the learning rate, `eps` and the dtype of the optimizer's state.",
}


class Fault(NamedTuple):
    """A finding, with where it is."""

    finding: Finding
    step: int
    rank: int | None
    stage: str
    name: str


def readable(name: str) -> str:
    """Returns a name for a sentence, in which a Sequential's "3" alone would read as a count."""
    return f"module {name}" if name.isdigit() else name


def nonfinite(first_by_rank: dict[int, dict[str, Any] | None]) -> Iterator[Fault]:
    """Yields the first NaN or inf. Other ranks receive it later in the step, through their collectives."""
    stages = list(_SOURCES)
    found = [
        (each["skipped"], each["step"], stages.index(each["stage"]), rank)
        for rank, each in first_by_rank.items()
        if each
    ]
    if found:
        skipped, step, number, rank = min(found)
        stage, name = stages[number], (first_by_rank[rank] or {})["name"]
        text = f"The first NaN or inf is at step {step}, in {_SOURCES[stage]} {readable(name)}"
        text += f", on rank {rank}." if len(first_by_rank) > 1 else "."
        advice = _ADVICE.get(
            stage, f"Run the job again with `--at {step} --check precision`, or use `run.nan_batch()`."
        )
        if skipped:
            finding = Finding(
                "nonfinite_skipped", "warning", f"{text} The loss scaler skipped that step.", advice
            )
        else:
            finding = Finding("nonfinite", "fail", text, advice)
        yield Fault(finding, step, rank, stage, name)


class Updates:
    """Finds the first update that is not what the optimizer's settings give."""

    def __init__(self) -> None:
        self._first: Fault | None = None
        self._unchecked: set[str] = set()

    def see(self, step: JobStep) -> None:
        for rank, each in step.ranks.items():
            update, algorithm = each["update"], each.values["optimizer"]
            if (update.norm < 0).any() or each.values["has_unsampled_gradients"]:
                self._unchecked.add(algorithm)
            if self._first is None and (update.norm > 1).any():
                name = update.keys[int(update.norm.argmax())].name
                text = f"At step {step.number}, the update of {name} is not what {algorithm} gives with its settings."
                advice = "Compare the optimizer's code or fused kernel with torch's, and look for hooks on its step."
                self._first = Fault(
                    Finding("wrong_update", "fail", text, advice), step.number, rank, "update", name
                )

    def report(self) -> Iterator[Fault]:
        yield from filter(None, [self._first])
        if self._unchecked:
            text = f"Some updates of {listed(sorted(self._unchecked))} were not checked."
            advice = "Only Adam, AdamW and SGD on dense gradients are. Use `compare_runs` with a run that you trust."
            yield Fault(Finding("update_not_checked", "inconclusive", text, advice), 0, None, "update", "")


class Replicas:
    """Finds the first parameter whose copies on data-parallel ranks are not identical."""

    def __init__(self) -> None:
        self._first: Fault | None = None

    def see(self, step: JobStep) -> None:
        if self._first or len(step.ranks) < 2:
            return
        copies: dict[Any, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, each in step.ranks.items():
            for key, samples in zip(
                each["weights"].keys, np.nan_to_num(each["weights"].samples), strict=True
            ):
                copies[key][samples.tobytes()].append(rank)
        differing = [key for key, ranks in copies.items() if len(ranks) > 1]
        if not differing:
            return
        key = differing[0]
        *_, others, most = sorted(copies[key].values(), key=lambda ranks: (len(ranks), -ranks[0]))
        text = f"From step {step.number}, {key.name} differs between rank {most[0]} and rank {others[0]}."
        advice = "Check that its gradient is all-reduced, and that all ranks clip and update it alike."
        finding = Finding("replicas_differ", "fail", text, advice)
        if not step.number and _REPLICATING.isdisjoint(step.first.values["settings"]["wrappers"]):
            advice = "Unless you shard it yourself, wrap the model in DDP."
            finding = Finding("replicas_unknown", "inconclusive", text, advice)
        self._first = Fault(finding, step.number, others[0], "weights", key.name)

    def report(self) -> Iterator[Fault]:
        yield from filter(None, [self._first])


class OutlierRank:
    """Finds a module whose output or gradient is always of another size on one rank than on the others."""

    def __init__(self) -> None:
        # By kind, name and rank: the count, sum and sum of squares of the log of its RMS over the other ranks'.
        self._sums: dict[tuple[str, str, int], np.ndarray] = defaultdict(lambda: np.zeros(3))

    def see(self, step: JobStep) -> None:
        for kind in ("forward", "backward") if len(step.ranks) > 1 else ():
            logs: dict[str, dict[int, float]] = defaultdict(dict)
            for rank, each in step.ranks.items():
                for name, numel, norm in zip(
                    each[kind].names, each[kind].numel, each[kind].norm, strict=True
                ):
                    if 0 < norm < math.inf:
                        logs[name][rank] = math.log(norm / math.sqrt(numel))
            for name, by_rank in logs.items():
                ordered = sorted(by_rank.values())
                median = next(iter(by_rank.values())) if len(ordered) < 3 else ordered[len(ordered) // 2]
                for rank, log in by_rank.items():
                    self._sums[kind, name, rank] += [1, log - median, (log - median) ** 2]

    def report(self) -> Iterator[Fault]:
        for (kind, name, rank), (count, total, squares) in self._sums.items():
            mean = total / count
            deviation = math.sqrt(max(squares / count - mean**2, 0))
            if count >= 10 and abs(mean) > max(0.03, 1.5 * deviation, 8 * deviation / math.sqrt(count)):
                what = "output" if kind == "forward" else "gradient"
                text = f"On rank {rank}, the {what} of {name} is steadily {math.exp(mean):.2f}× the others'."
                advice = "Unless the ranks get different kinds of data, run `--check sweep_model`, or swap that card."
                yield Fault(Finding("outlier_rank", "inconclusive", text, advice), 0, rank, kind, name)
                return


@dataclass
class _Unchanged:
    """What has been seen of a parameter that has not changed yet."""

    samples: np.ndarray
    epsilon: float
    moved: Any = 0  # the sum of its updates before the latest. Only a float32 main copy's can be other than 0
    latest: Any = 0  # the update that is not in the weights yet
    steps: int = 0
    is_in_optimizer: bool = False
    was_called: bool = False
    has_gradient: bool = False
    has_nonzero_gradient: bool = False
    has_sampled_gradient: bool = False  # false if only other elements have one, as in an embedding
    has_lr: bool = False


_CAUSES: dict[str, tuple[Level, str, str]] = {
    "no optimizer": (
        "fail",
        "no optimizer holds it",
        "Create the optimizer after the model is complete, or freeze it.",
    ),
    "not copied": (
        "fail",
        "its main copy's updates do not reach it",
        "Check the copy from main to model parameters.",
    ),
    "no gradient": (
        "fail",
        "it gets no gradient",
        "Look for `detach`, `no_grad`, or a reentrant checkpoint whose inputs need no gradient.",
    ),
    "zero gradient": (
        "fail",
        "its gradient is always zero",
        "Check its initialization, and the backward of what follows it.",
    ),
    "unused": ("warning", "the loss does not depend on it", "If that is meant, freeze it."),
    "zero lr": ("warning", "its learning rate is 0", "If that is meant, freeze it."),
    "rounded": (
        "warning",
        "its updates are too small for its dtype",
        "Keep float32 weights, and use autocast.",
    ),
}


class UnchangedParameters:
    """Finds trainable parameters that never change, and why."""

    def __init__(self) -> None:
        self._unchanged: dict[str, _Unchanged] = {}
        self._changed: set[str] = set()

    def see(self, step: JobStep) -> None:
        weights, frozen = step["weights"], {name for names in step.values("frozen") for name in names}
        rows = [
            row for row, name in enumerate(weights.names) if name not in self._changed and name not in frozen
        ]
        if not rows or step.skipped:
            return
        gradients = dict(
            zip(
                step["gradient"].names,
                zip(step["gradient"].norm, step["gradient"].samples, strict=True),
                strict=True,
            )
        )
        updates = dict(zip(step["update"].names, step["update"].samples, strict=True))
        uncalled = set.intersection(*map(set, step.values("uncalled")))
        for key, samples in ((weights.keys[row], weights.samples[row]) for row in rows):
            seen = self._unchanged.setdefault(
                key.name, _Unchanged(samples, EPSILON.get(key.dtype, FLOAT32_EPSILON))
            )
            if (samples != seen.samples).any():
                self._changed.add(key.name)
                del self._unchanged[key.name]
                continue
            norm, sampled = gradients.get(key.name, (0, np.zeros(1)))
            has_lr = step.hyperparameters.get(key.name, {"lr": 0})["lr"] != 0
            seen.steps += 1
            seen.is_in_optimizer |= key.name in step.hyperparameters
            seen.was_called |= key.name not in uncalled
            seen.has_gradient |= key.name in gradients
            seen.has_nonzero_gradient |= norm > 0
            seen.has_sampled_gradient |= bool(sampled.any())
            seen.has_lr |= has_lr
            seen.moved, seen.latest = seen.moved + seen.latest, updates.get(key.name, 0)

    def _cause(self, name: str, seen: _Unchanged, are_many: bool) -> str | None:
        if not seen.has_nonzero_gradient:
            if seen.has_gradient and seen.steps < _MIN_STEPS_OF_ZEROS:
                return None
            # A few, such as BERT's pooler, are commonly left out of the loss.
            is_needed = re.search("lora|adapter", name, re.IGNORECASE) or (are_many and seen.was_called)
            if not (is_needed and seen.is_in_optimizer):
                return "unused"
            return "zero gradient" if seen.has_gradient else "no gradient"
        if not seen.is_in_optimizer:
            return "no optimizer"
        if np.any(seen.moved) or np.any(seen.latest):
            return (
                "not copied"
                if (np.abs(seen.moved) > 2 * seen.epsilon * np.abs(seen.samples) + 1e-7).any()
                else None
            )
        if not seen.has_lr:
            return "zero lr"
        return "rounded" if seen.has_sampled_gradient else None

    def report(self) -> Iterator[Fault]:
        judged = {name: seen for name, seen in self._unchanged.items() if seen.steps >= MIN_STEPS}
        without_gradient = sum(not seen.has_nonzero_gradient for seen in judged.values())
        are_many = without_gradient > (len(self._changed) + len(self._unchanged)) / 4
        names_by_cause = defaultdict(list)
        for name, seen in judged.items():
            names_by_cause[self._cause(name, seen, are_many)].append(name)
        nothing_moves = not self._changed and not any(
            np.any(seen.latest) for seen in self._unchanged.values()
        )
        for cause, (level, why, advice) in _CAUSES.items():
            if names := names_by_cause[cause]:
                level = "fail" if nothing_moves else level
                more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                text = f"The trainable parameter {names[0]}{more} never changes: {why}."
                finding = Finding("never_updated" if level == "fail" else "unchanged", level, text, advice)
                yield Fault(finding, 0, None, "update", names[0])
