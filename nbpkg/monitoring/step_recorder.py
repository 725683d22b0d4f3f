"""Gathers the statistics of one optimizer step, fetches them in one transfer, and appends them to the rank's file."""

import math
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from nbpkg.monitoring import nonfinite, sampling, updates
from nbpkg.monitoring.calls import CallRecorder, ModelCall
from nbpkg.monitoring.parameters import Named, main_parameters
from nbpkg.monitoring.run_file import Key, Writer
from nbpkg.monitoring.sampling import Pending, Shard, can_sample
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU, backend
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.tensors import local
from nbpkg.step.wrappers import name_of, nesting

Rows = dict[Key, np.ndarray]


class StepRecorder:
    """The watcher calls `after_backward`, `before_update` and `after_update`, in this order, in each step."""

    def __init__(self, folder: Path, calls: CallRecorder, at: list[int]) -> None:
        self.folder, self.calls, self._at = folder, calls, at
        self.step = 0
        self.writer: Writer | None = None
        self.findings: list[list[str]] = []
        self.megatron_optimizer: Any = None
        self._nonfinite = nonfinite.Detector(calls.prefixes)
        self._clock = time.perf_counter()
        self.update = updates.UpdateRecorder({})
        self._unclipped = Pending()  # a second optimizer may step on the same backward
        self._start_step()

    def _start_step(self) -> None:
        self.calls.start_step()
        self.scale: Tensor | None = None  # of the loss, by a GradScaler or Megatron
        self._values = Pending()

    @property
    def rank(self) -> int:
        return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0

    def open(self) -> Writer:
        self.writer = self.writer or Writer(self.folder, self.rank)
        return self.writer

    def _tensors(self) -> dict[int, Named]:
        """Returns the parameters as the optimizer holds them, by `id`."""
        found = {id(each.tensor): each for each in self.calls.parameters()}
        for parameter, main, offset in main_parameters(self.megatron_optimizer):
            if (named := found.pop(id(parameter), None)) and main is not None:
                found[id(main)] = Named(named.name, main, Shard(offset, parameter.numel()))
        return found

    def after_backward(self, losses: list[Tensor], is_scaled: bool = True) -> None:
        """Notes the loss, and samples the gradients before anything can clip them."""
        for loss in losses:
            self._values.add("loss", local(loss).detach().reshape(1).clone())
        self._unclipped, self.calls.listed = Pending(), None
        if self.scale is not None and is_scaled:
            self._unclipped.add("gradient scale", self.scale)
        for name, tensor, shard in self._tensors().values():
            if tensor.grad is not None and can_sample(tensor.grad):
                self._unclipped.add(
                    ("unclipped", name), sampling.sample(tensor.grad, self.calls.width, shard)
                )

    def before_update(self, optimizers: list[Any], skipped: bool = False) -> None:
        """Writes the step's frame. This is the only time that the device is waited for."""
        calls, pending = self.calls.finish_step()
        tensors, width = self._tensors(), self.calls.width
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        held = [each for group in groups for each in group["params"]]
        group_of = {
            tensors[id(p)].name: n
            for n, group in enumerate(groups)
            for p in group["params"]
            if id(p) in tensors
        }
        parameters = [each for each in self.calls.parameters() if can_sample(each.tensor)]
        frozen = {each.name for each in parameters if not each.tensor.requires_grad}
        if len(frozen) + len(group_of) < len(parameters) and not self.megatron_optimizer:
            frozen |= self.calls.auxiliary_parameters(group_of)
        watched = {
            "weights": [each for each in parameters if each.name not in frozen or not self.step],
            "gradient": [
                each._replace(tensor=g)
                for each in tensors.values()
                if can_sample(g := _gradient(each.tensor))
            ],
            "buffers": list(self.calls.buffers()),
        }
        sampled = {}
        for kind, group in watched.items():
            for name, tensor, shard in group:
                sampled[id(tensor)] = sampling.sample(tensor, width, shard)
                pending.add((kind, name), sampled[id(tensor)])
                if kind != "weights":
                    pending.add((kind, name, "norm"), sampling.squared_norm(tensor))
        for number, group in enumerate(groups):
            pending.add_scalar(("lr", number), group.get("lr"))
        for optimizer in optimizers:  # a fused optimizer unscales, and skips, by itself
            pending.add_scalar("found_inf", getattr(optimizer, "found_inf", None))
            pending.add_scalar("grad_scale", getattr(optimizer, "grad_scale", None))
        pending.add_scalar("loss scale", self.scale)
        for other in (self._values, self._unclipped, self.update.values):
            pending.extend(other)
        with np.errstate(all="ignore"):
            found = pending.fetch()
            rows = (
                self.update.rows(found, self.calls.width)
                | _call_rows(calls, found)
                | _tensor_rows(watched, found)
            )
        losses = found.get("loss", found.get("token losses"))
        values = {
            "step": self.step,
            "loss": None if losses is None else float(losses[0] / found.get("loss scale", [1])[0]),
            "skipped": skipped or bool(found.get("found_inf", [0])[0]),
            "lrs": [
                float(found[key][0]) if (key := ("lr", n)) in found else None for n in range(len(groups))
            ],
            "groups": [updates.hyperparameters(group) for group in groups],
            "group_of": group_of,
            "optimizer": ", ".join(dict.fromkeys(map(updates.algorithm_of, optimizers))),
            "frozen": sorted(frozen) if not self.step else [],
            "has_unsampled_gradients": any(
                each.grad is not None and local(each).numel() > 0 and not can_sample(each.grad)
                for each in held
            ),
            "uncalled": sorted({each.name for each in watched["weights"] if not self._was_called(each.name)}),
            "shapes": [call.inputs for call in calls],
            "batch": _batch_values(calls, found),
            "rng": [[call.rng_before, call.rng_after] for call in calls if call.rng_before != call.rng_after],
            **self._resources(),
        }
        values["nonfinite"] = self._nonfinite.check(values, rows, parameters, calls, self.open().path)
        self.write(values | ({} if self.step else {"settings": self._settings(calls, optimizers)}), rows)
        self.update = updates.UpdateRecorder({} if self.megatron_optimizer else sampled)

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
        return next((each.tensor.device for each in self.calls.parameters()), CPU)

    def _settings(self, calls: list[ModelCall], optimizers: list[Any]) -> dict[str, Any]:
        """Returns what is recorded once. It leaves out arguments and the environment, which may hold secrets."""
        models = list(self.calls.models.values())
        classes = {type(each).__name__ for model in models for each in list(nesting(model).values())[:-1]}
        classes |= {"FSDP2" for model in models if any(hasattr(each, "reshard") for each in model.modules())}
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return {
            **provenance(self._device(), None),
            "ranks": distributed.get_world_size() if is_distributed else 1,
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
        self.update.sample_before(optimizer, self._tensors(), self.calls.width)

    def after_update(self) -> None:
        self.update.sample_after(self.calls.width)
        self.step += 1
        self._start_step()

    def write(self, values: dict[str, Any], rows: Rows) -> None:
        self.open().append(
            {**values, "samples": self.calls.width, "at": self._at, "findings": list(self.findings)}, rows
        )

    def close(self, ending: str) -> None:
        """Writes the last update, and how the job ended. A step that it broke off is kept if it has a NaN."""
        if self.writer is None:
            return
        values: dict[str, Any] = {"step": None, "ending": ending}
        calls, pending = self.calls.finish_step(even_without_backward=ending != "finished")
        pending.extend(self.update.values)
        pending.extend(self._values)
        with np.errstate(all="ignore"):
            found = pending.fetch()
            rows, partial = self.update.rows(found, self.calls.width), _call_rows(calls, found)
        loss = found.get("loss", [math.nan if calls and ending != "finished" else 0])[0]
        partial_values = {"step": self.step, "loss": loss, "batch": _batch_values(calls, found)}
        values["nonfinite"] = self._nonfinite.check_at_end(partial_values, partial, calls, self.writer.path)
        self.write(values, rows)


def _gradient(parameter: Tensor) -> Any:
    return getattr(parameter, "main_grad", None) if parameter.grad is None else parameter.grad


def _call_rows(calls: list[ModelCall], found: dict[Any, np.ndarray]) -> Rows:
    """Returns the rows of modules' outputs and of their gradients, summed over the micro-batches."""
    numel: dict[tuple[str, str, str], int] = defaultdict(int)
    for key, count in (item for call in calls for item in call.numel.items()):
        numel[key] += count
    rows = {}
    for (kind, name, dtype), count in numel.items():
        if (kind, name, dtype, "norm") in found:
            scale = found.get("loss scale", 1) if kind == "backward" else 1
            statistics = [np.sqrt(found[kind, name, dtype, "norm"]), found[kind, name, dtype, "samples"]]
            rows[Key(kind, name, 0, dtype)] = np.concatenate([[count], np.concatenate(statistics) / scale])
    return rows


def _tensor_rows(watched: dict[str, list[Named]], found: dict[Any, np.ndarray]) -> Rows:
    """Returns the rows of weights, gradients and buffers, without loss scaling."""
    unclipped = [each for each in watched["gradient"] if ("unclipped", each.name) in found]
    scales = {"gradient": found.get("grad_scale", 1), "unclipped": found.get("gradient scale", 1)}
    rows: Rows = {}
    for kind, group in {**watched, "unclipped": unclipped}.items():
        if group:
            keys = [Key(kind, name, shard.offset, dtype_name(tensor.dtype)) for name, tensor, shard in group]
            norms = np.sqrt([found.get((kind, each.name, "norm"), [0])[0] for each in group])
            values = np.column_stack([norms, [found[kind, each.name] for each in group]]) / scales.get(
                kind, 1
            )
            rows.update(
                zip(keys, np.column_stack([[each.shard.numel for each in group], values]), strict=True)
            )
    return rows


def _batch_values(calls: list[ModelCall], found: dict[Any, np.ndarray]) -> dict[str, list[Any]]:
    """Returns each input's two hashes, and its squared norm or None if it has integers."""
    batch: dict[str, list[Any]] = {}
    for call in calls:
        for name in call.inputs:
            content, order, squares = batch.get(name, [0.0, 0.0, None])
            hashes, norm = (
                found["batch", name, id(call), "hashes"],
                found.get(("batch", name, id(call), "norm")),
            )
            squares = None if norm is None else (squares or 0) + float(norm[0])
            batch[name] = [content + float(hashes[0]), order + float(hashes[1]), squares]
    return batch
