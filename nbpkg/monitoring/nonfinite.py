"""Finds where a job's first NaN or inf arises, and saves the batch of that step."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbpkg.monitoring.calls import ModelCall
from nbpkg.monitoring.parameters import clean_name
from nbpkg.monitoring.run_file import Statistics, producer_of
from nbpkg.monitoring.sampling import Named, can_sample
from nbpkg.runtime.megatron.shims import is_megatron
from nbpkg.runtime.tensor_store import writing
from nbpkg.step.tensors import local

Rows = dict[str, Statistics]  # by kind


class Detector:
    """Only a loss, gradient, weight or buffer counts. A healthy model's masks and logits may be infinite."""

    def __init__(self, models: Mapping[torch.nn.Module, str]) -> None:
        # Its `step`, `stage` and `name`, and whether the step was `skipped`.
        self.first: dict[str, Any] | None = None
        self._usual: set[tuple[str, str]] | None = None  # what was not finite in healthy steps
        self._models = models

    def check(
        self,
        values: dict[str, Any],
        rows: Rows,
        parameters: Iterable[Named],
        calls: list[ModelCall],
        path: Path,
    ) -> dict[str, Any] | None:
        """Returns the first NaN or inf so far. The weights must not have been updated yet."""
        if self.first and (not self.first["skipped"] or values["skipped"]):
            return self.first
        found = _not_finite(values, rows)
        usual = self._usual if self._usual is not None else {each for each in found if each[0] == "buffers"}
        # A loss scaler's steps overflow in backward by design.
        decisive = {"loss", "weights"} if values["skipped"] else {"loss", "weights", "gradient", "buffers"}
        if not any(kind in decisive for kind, name in found if (kind, name) not in usual):
            self._usual = usual if values["skipped"] else usual | set(found)
            return self.first
        weights = _with_nan((each.name, each.tensor) for each in parameters)
        found = {each: is_nan for each, is_nan in found.items() if each not in usual}
        self._report(values, weights, found, rows, calls, path)
        return self.first

    def check_at_end(
        self, values: dict[str, Any], rows: Rows, calls: list[ModelCall], path: Path
    ) -> dict[str, Any] | None:
        """Checks the weights after the last update, and a step that the job broke off, as Megatron does at a NaN."""
        if self.first and not self.first["skipped"]:
            return self.first
        named = [
            (prefix + clean_name(name), p)
            for m, prefix in self._models.items()
            if not is_megatron(m)  # whose weights may not be gathered until its next forward
            for name, p in m.named_parameters()
        ]
        update = rows["update"]
        sampled = [update.keys[row].name for row in np.flatnonzero(~np.isfinite(update.samples).all(1))]
        weights = _with_nan(named) or sampled
        found = _not_finite(values | {"loss": 0}, rows)
        found = {each: is_nan for each, is_nan in found.items() if each not in (self._usual or ())}
        if weights or (any(found.values()) and not math.isfinite(values["loss"])):
            self._report(values | {"skipped": False}, weights, found, rows, calls, path)
        return self.first

    def _report(
        self,
        values: dict[str, Any],
        weights: list[str],
        found: dict[tuple[str, str], bool],
        rows: Rows,
        calls: list[ModelCall],
        path: Path,
    ) -> None:
        step = values["step"]
        if weights:
            step, stage, name = (step - 1, "update", weights[0]) if step else (0, "weights", weights[0])
        else:
            # With no healthy step to go by, an infinite mask or logit may be meant.
            likely = [
                each
                for each, is_nan in found.items()
                if is_nan or self._usual is not None or (each[0] == "batch" and "mask" not in each[1])
            ]
            kind, name = (likely or list(found))[0]
            if kind == "forward":  # but not one that goes straight on to that NaN
                earlier = rows[kind].names[: rows[kind].names.index(name)]
                while earlier and (kind, earlier[-1]) in found:
                    name = earlier.pop()
            if kind == "backward":
                name = producer_of(name, dict(zip(rows[kind].names, rows[kind].norm, strict=True)))
            stage = {"loss": "forward", "gradient": "backward"}.get(kind, kind)
        self.first = {"step": step, "stage": stage, "name": name, "skipped": values["skipped"]}
        print(f"nbpkg: the first NaN or inf is at step {step}, in {name} ({stage}).", file=sys.stderr)
        if stage != "update":
            _save_batch(calls, path.with_suffix(".batch.safetensors"))


def _with_nan(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    return [name for name, each in tensors if can_sample(each) and not local(each).isfinite().all()]


def _not_finite(values: dict[str, Any], rows: Rows) -> dict[tuple[str, str], bool]:
    """Returns what is not finite, in the order in which it was computed, and whether it is a NaN."""
    norms = {("batch", name): each[2] for name, each in values["batch"].items() if each[2] is not None}
    for kind in ("weights", "forward", "loss", "backward", "gradient", "buffers"):
        if kind == "loss":
            norms[kind, "the loss"] = values["loss"] or 0
        elif kind in rows:
            sums = rows[kind].norm + np.abs(rows[kind].samples).sum(1)
            norms |= {
                (kind, rows[kind].keys[row].name): sums[row] for row in np.flatnonzero(~np.isfinite(sums))
            }
    return {key: math.isnan(norm) for key, norm in norms.items() if not math.isfinite(norm)}


def _save_batch(calls: list[ModelCall], path: Path) -> None:
    """Saves each call's arguments that are tensors or plain values."""
    with writing(path) as writer:
        saved = []
        for call in calls:
            tensors = {
                name: writer.put(x) for name, x in call.arguments.items() if isinstance(x, torch.Tensor)
            }
            saved += [{"tensors": tensors, "plain": call.arguments | dict.fromkeys(tensors)}] * bool(tensors)
        writer.metadata = {"calls": json.dumps(saved)}
