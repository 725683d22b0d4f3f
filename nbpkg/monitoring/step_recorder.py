"""Gathers the statistics of one optimizer step, fetches them in one transfer, and appends them to the rank's file."""

import math
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbpkg.monitoring import nonfinite, sampling, updates
from nbpkg.monitoring.calls import CallRecorder, ModelCall
from nbpkg.monitoring.nonfinite import Rows
from nbpkg.monitoring.parameters import main_parameters
from nbpkg.monitoring.run_file import Key, Statistics, Writer
from nbpkg.monitoring.sampling import Named, Pending, can_sample
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU, backend
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.ranks import rank_and_size
from nbpkg.step.tensors import local
from nbpkg.step.wrappers import name_of, nesting

Found = dict[Any, np.ndarray]  # what `Pending` has fetched


class StepRecorder:
    """The watcher calls `after_backward`, `before_update` and `after_update`, in this order, in each step."""

    def __init__(self, folder: Path, calls: CallRecorder, at: list[int]) -> None:
        self.folder, self.calls, self.models, self._at = folder, calls, calls.models, at
        self.step = 0
        self.writer: Writer | None = None
        self.findings: list[list[str]] = []
        self.megatron_optimizer: Any = None
        self._nonfinite = nonfinite.Detector(self.models.prefixes)
        self._clock = time.perf_counter()
        self.update = updates.UpdateRecorder({})
        self._unclipped = Pending()  # a second optimizer may step on the same backward
        self._unclipped_names: list[str] = []
        self._start_step()

    def _start_step(self) -> None:
        self.calls.start_step()
        self.scale: Tensor | None = None  # of the loss, by a GradScaler or Megatron
        self._values = Pending()

    @property
    def rank(self) -> int:
        return rank_and_size()[0]

    def open(self) -> Writer:
        self.writer = self.writer or Writer(self.folder, self.rank)
        return self.writer

    def _tensors(self) -> dict[int, Named]:
        """Returns the parameters as the optimizer holds them, by `id`."""
        found = {id(each.tensor): each for each in self.models.parameters()}
        for parameter, main, offset in main_parameters(self.megatron_optimizer):
            if (named := found.pop(id(parameter), None)) and main is not None:
                found[id(main)] = Named(named.name, main, offset, parameter.numel())
        return found

    def after_backward(self, losses: list[Tensor], is_scaled: bool = True) -> None:
        """Notes the loss, and samples the gradients before anything can clip them."""
        for loss in losses:
            self._values.add("loss", local(loss).detach().reshape(1).clone())
        self.models.list_parameters_again()
        self._unclipped = Pending()
        if self.scale is not None and is_scaled:
            self._unclipped.add(("unclipped", "scale"), self.scale)
        gradients = [x.holding(g) for x in self._tensors().values() if can_sample(g := x.tensor.grad)]
        self._unclipped.add(("unclipped", "samples"), sampling.samples(gradients, self.models.width))
        self._unclipped_names = [each.name for each in gradients]

    def before_megatron_step(self, optimizer: Any) -> None:
        """Samples the weights early. With MindSpeed's `--reuse-fp32-param`, the update uses their memory."""
        self.megatron_optimizer = optimizer
        self._values.add(("weights", "samples"), sampling.samples(self._weights(), self.models.width))

    def _weights(self) -> list[Named]:
        """Returns all parameters in the first step, and then the trainable ones."""
        parameters = self.models.parameters()
        return [x for x in parameters if (x.tensor.requires_grad or not self.step) and can_sample(x.tensor)]

    def before_update(self, optimizers: list[Any], skipped: bool = False) -> None:
        """Writes the step's frame. This is the only time that the device is waited for."""
        calls, pending = self.calls.finish_step()
        tensors = self._tensors()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        held = [(number, each) for number, group in enumerate(groups) for each in group["params"]]
        group_of = {tensors[id(each)].name: number for number, each in held if id(each) in tensors}
        weights = self._weights()
        frozen = {each.name for each in weights if not each.tensor.requires_grad}
        if len(frozen) + len(group_of) < len(weights) and not self.megatron_optimizer:
            frozen |= self.models.auxiliary_parameters(group_of)
        watched = {
            "weights": [each for each in weights if each.name not in frozen or not self.step],
            "gradient": [x.holding(g) for x in tensors.values() if can_sample(g := _gradient(x.tensor))],
            "buffers": self.models.buffers(),
        }
        found = self._fetch(pending, watched, optimizers, groups)
        rows = self._call_and_update_rows(calls, found) | self._tensor_rows(watched, found)
        losses = found.get("loss", found.get("token losses"))
        values = {
            "step": self.step,
            "loss": None if losses is None else float(losses[0] / found.get("loss scale", [1])[0]),
            "skipped": skipped or bool(found.get("found_inf", [0])[0]),
            "lrs": [found["lr", n].item() if ("lr", n) in found else None for n in range(len(groups))],
            "groups": [updates.hyperparameters(group) for group in groups],
            "group_of": group_of,
            "optimizer": ", ".join(dict.fromkeys(map(updates.algorithm_of, optimizers))),
            "frozen": sorted(frozen) if not self.step else [],
            "has_unsampled_gradients": any(
                each.grad is not None and not can_sample(each.grad) and local(each).numel()
                for _, each in held
            ),
            "uncalled": sorted({each.name for each in watched["weights"] if not self._was_called(each.name)}),
            "shapes": [call.inputs for call in calls],
            "batch": _batch_values(calls, found),
            "rng": [[call.rng_before, call.rng_after] for call in calls if call.rng_before != call.rng_after],
            **self._resources(),
        }
        values["nonfinite"] = self._nonfinite.check(values, rows, tensors.values(), calls, self.open().path)
        self.write(values | ({} if self.step else {"settings": self._settings(calls, optimizers)}), rows)
        self.update = updates.UpdateRecorder({} if self.megatron_optimizer else rows)

    def _fetch(
        self, pending: Pending, watched: dict[str, list[Named]], optimizers: list[Any], groups: list[Any]
    ) -> Found:
        """Samples the watched tensors, and fetches all that the step has gathered."""
        for kind, tensors in watched.items():
            if kind != "weights" or not self.megatron_optimizer:
                pending.add((kind, "samples"), sampling.samples(tensors, self.models.width))
            if kind != "weights":
                pending.add((kind, "norms"), sampling.squared_norms(tensors))
        for number, group in enumerate(groups):
            pending.add_numbers(("lr", number), group.get("lr"))
        for optimizer in optimizers:  # a fused optimizer unscales, and skips, by itself
            pending.add_numbers("found_inf", getattr(optimizer, "found_inf", None))
            pending.add_numbers(("gradient", "scale"), getattr(optimizer, "grad_scale", None))
        pending.add_numbers("loss scale", self.scale)
        for other in (self._values, self._unclipped, self.update.values):
            pending.extend(other)
        return pending.fetch()

    @np.errstate(all="ignore")
    def _call_and_update_rows(self, calls: list[ModelCall], found: Found) -> Rows:
        """Returns the last update, and the modules' outputs and their gradients summed over the micro-batches."""
        rows = {"update": self.update.statistics(found, self.models.width)}
        numel = sum((call.numel for call in calls), Counter[Key]())
        for kind, scale in [("forward", 1), ("backward", found.get("loss scale", 1))]:
            if keys := [key for key in numel if key.kind == kind and (key, "norm") in found]:
                rows[kind] = Statistics(
                    keys,
                    np.array([numel[key] for key in keys]),
                    np.sqrt([found[key, "norm"] for key in keys]) / scale,
                    np.array([found[key, "samples"] for key in keys]) / scale,
                )
        return rows

    @np.errstate(all="ignore")
    def _tensor_rows(self, watched: dict[str, list[Named]], found: Found) -> Rows:
        """Returns the weights, gradients and buffers, without loss scaling."""
        rows = {}
        positions = {name: row for row, name in enumerate(self._unclipped_names)}
        unclipped = [each for each in watched["gradient"] if each.name in positions]
        for kind, tensors in {**watched, "unclipped": unclipped}.items():
            if tensors:
                scale, samples = found.get((kind, "scale"), 1), found[kind, "samples"]
                samples = (
                    samples[[positions[each.name] for each in tensors]] if kind == "unclipped" else samples
                )
                norms = np.sqrt(found.get((kind, "norms"), np.zeros(len(tensors))))
                numel = np.array([each.numel for each in tensors])
                rows[kind] = Statistics(
                    sampling.keys_of(kind, tensors), numel, norms / scale, samples / scale
                )
        return rows

    def _was_called(self, parameter: str) -> bool:
        return parameter.partition(" (")[0].rpartition(".")[0] in self.calls.called

    def _resources(self) -> dict[str, Any]:
        device, started, self._clock = self._device(), self._clock, time.perf_counter()
        if device.type == "cpu":
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        else:
            peak = backend(device).max_memory_allocated(device)
        return {"step_ms": 1000 * (self._clock - started) if self.step else None, "peak_bytes": peak}

    def _device(self) -> torch.device:
        return next((each.tensor.device for each in self.models.parameters()), CPU)

    def _settings(self, calls: list[ModelCall], optimizers: list[Any]) -> dict[str, Any]:
        """Returns what is recorded once. It leaves out arguments and the environment, which may hold secrets."""
        models = list(self.models.in_step.values())
        classes = {type(each).__name__ for model in models for each in list(nesting(model).values())[:-1]}
        classes |= {"FSDP2" for model in models if any(hasattr(each, "reshard") for each in model.modules())}
        return {
            **provenance(self._device(), None),
            "ranks": rank_and_size()[1],
            "model": ", ".join(map(name_of, models)),
            "wrappers": sorted(classes),
            "dtypes": sorted({dtype_name(each.dtype) for model in models for each in model.parameters()}),
            "autocast": next((dtype_name(call.autocast) for call in calls if call.autocast), None),
            "loss_scaling": self.scale is not None,
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "micro_batches": sum(call.module is calls[0].module for call in calls),
            "optimizer_class": ", ".join(dict.fromkeys(type(each).__name__ for each in optimizers)),
        }

    def sample_state(self, optimizer: Any) -> None:
        self.update.sample_before(optimizer, self._tensors(), self.models.width)

    def after_update(self) -> None:
        self.update.sample_after(self.models.width)
        self.step += 1
        self._start_step()

    def write(self, values: dict[str, Any], rows: Rows) -> None:
        self.open().append(
            {**values, "samples": self.models.width, "at": self._at, "findings": list(self.findings)},
            rows.values(),
        )

    def close(self, ending: str) -> None:
        """Writes the last update, and how the job ended. A step that it broke off is kept if it has a NaN."""
        if self.writer is None:
            return
        values: dict[str, Any] = {"step": None, "ending": ending}
        calls, pending = self.calls.finish_step(even_without_backward=ending != "finished")
        pending.extend(self.update.values)
        pending.extend(self._values)
        found = pending.fetch()
        rows = self._call_and_update_rows(calls, found)
        loss = found.get("loss", [math.nan if calls and ending != "finished" else 0])[0]
        partial_values = {"step": self.step, "loss": loss, "batch": _batch_values(calls, found)}
        values["nonfinite"] = self._nonfinite.check_at_end(partial_values, rows, calls, self.writer.path)
        self.write(values, {"update": rows["update"]})


def _gradient(parameter: Tensor) -> Any:
    return getattr(parameter, "main_grad", None) if parameter.grad is None else parameter.grad


def _batch_values(calls: list[ModelCall], found: Found) -> dict[str, list[Any]]:
    """Returns each input's two hashes, and its squared norm or None if it has integers."""
    batch: dict[str, list[Any]] = {}
    for call in calls:
        for name in call.inputs:
            content, order, squares = batch.get(name, [0.0, 0.0, None])
            hashes, norm = (
                found["batch", name, id(call), "hashes"],
                found.get(("batch", name, id(call), "norm")),
            )
            squares = None if norm is None else (squares or 0) + float(norm)
            batch[name] = [content + float(hashes[0]), order + float(hashes[1]), squares]
    return batch
