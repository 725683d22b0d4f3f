"""`nbpkg.audit`: each parameter's learning rate and weight decay under any optimizer, and what looks wrong."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbpkg.errors import Error, check_count
from nbpkg.optimizer.depth import Depths, find_depths
from nbpkg.optimizer.layers import LayerSpec, with_lists
from nbpkg.optimizer.master_weights import HALF, group_indices, is_copy, rounding_finding, wrapped_groups
from nbpkg.optimizer.param_groups import SETTINGS_OF, OptimizerSettings
from nbpkg.optimizer.preview import Preview, real_lr
from nbpkg.optimizer.result import FINDINGS, Audit, AuditMeta
from nbpkg.optimizer.schedule import curve_of
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU

_ROUNDING = 1 + 1e-6
# These have their own column, or do not change the update.
_NOT_SETTINGS = {
    "params",
    "lr",
    "initial_lr",
    "weight_decay",
    "foreach",
    "fused",
    "capturable",
    "step",
    "param_names",
}


@dataclass
class _Row:
    """One tensor. It has no depth if the model lacks it, and no group or learning rate if the optimizer does."""

    parameter: str
    tensor: torch.Tensor
    size: int
    depth: int | None = None
    layer: str = ""
    tower: str = ""
    group_index: int | None = None
    group: str = ""
    lr: float | None = None
    weight_decay: float | None = None
    settings: str = ""
    flags: dict[str, bool] = field(default_factory=dict)  # by the name of a finding

    def findings(self) -> list[str]:
        """Returns the findings that hold, the most severe first."""
        if self.flags["frozen"] and not self.flags.get("not in the model"):
            return ["frozen with gradient"] * (
                self.group_index is not None and self.tensor.grad is not None
            ) + ["frozen"]
        return [name for name in FINDINGS if self.flags.get(name)]


class _Several:
    """Optimizers that train one model together, with the attributes of Megatron's ChainedOptimizer."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.chained_optimizers = list(map(_unwrap, optimizers))
        self.param_groups = [group for each in self.chained_optimizers for group in each.param_groups]


def audit(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: LRScheduler | None = None,
    *,
    min_lr: float | None = None,
    steps: int | None = None,
    layers: LayerSpec | None = None,
) -> Audit:
    """Shows what any optimizer will do to each parameter. Nothing is changed.

    Args:
        model: The model that it trains.
        optimizer: Any optimizer, also in Accelerate's, Megatron's or DeepSpeed's wrapper. Or a list of
            several, such as Muon and AdamW, without a scheduler.
        scheduler: A copy of it is stepped to the end of the run, and `lr` is then the whole run's peak.
        min_lr: Learning rates below it are a finding. By default, the config's.
        steps: The length of the run, in calls of `scheduler.step()`. By default, the scheduler's own.
            Your own lambda or class does not tell one, so without this its audit is inconclusive.
        layers: As in `create_optimizer`.

    Returns:
        An Audit, whose `table` has each parameter's learning rate, weight decay and findings.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> result = nbpkg.audit(model, torch.optim.SGD([model.weight], lr=0.1))
        >>> result.ok, dict(zip(result.table.parameter, result.table.status))
        (False, {'bias': 'left out', 'weight': 'ok'})
    """
    chained: Any = _Several(optimizer) if isinstance(optimizer, list | tuple) else _unwrap(optimizer)
    if isinstance(chained, _Several) and scheduler is not None:
        raise Error("A scheduler drives one optimizer. Audit a list of several without it.")
    return _audit(model, chained, scheduler, min_lr, steps, layers)


def _audit(
    model: nn.Module,
    optimizer: Any,
    scheduler: Any,
    min_lr: float | None,
    steps: int | None,
    layers: LayerSpec | None,
) -> Audit:
    if steps is not None:
        check_count("steps", steps)
    preview = Preview(scheduler, steps)
    if (scheduler := preview.scheduler) is not None:
        driven = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        if list(map(id, driven)) != list(map(id, optimizer.param_groups)):
            raise Error("The scheduler does not drive this optimizer.")
        preview.run()
    created, curve = SETTINGS_OF.get(optimizer, OptimizerSettings()), curve_of(scheduler)
    depths = find_depths(model, created.layers if layers is None else with_lists(layers))
    min_lr = created.min_lr if min_lr is None else min_lr
    if min_lr is None:  # where the scheduler ends, if it tells
        min_lr = curve.floor * optimizer.defaults["lr"] if curve else getattr(scheduler, "eta_min", 0.0)
    rows = _rows(model, optimizer, depths, preview)
    _check_lrs(rows, depths, min_lr)
    below_head = [row for row in rows if row.lr and row.depth is not None and row.depth < depths.head.depth]
    is_flat = len({row.lr for row in below_head}) == 1 < len({row.layer for row in below_head})
    for row in below_head if is_flat and created.layer_decay not in (None, 1) and layers is None else []:
        row.flags["layer decay lost"] = True
    device = next((p.device for p in model.parameters() if not p.is_meta), CPU)
    meta: AuditMeta = {
        **provenance(device, None),
        "model": type(model).__name__,
        "optimizer": " + ".join(type(each).__name__ for each in _parts(optimizer)),
        "layers": depths.names(),
        "guesses": [*depths.guesses, depths.caveat] if depths.caveat else depths.guesses,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "powers": {layer.name: layer.exponent for layer in depths.layers},
        "learning_rate": created.learning_rate,
        "layer_decay": created.layer_decay,
        "min_lr": float(min_lr),
        "curve": asdict(curve) if curve else None,
    }
    return Audit._from_rows(_table(rows), _schedule(rows, preview), meta, preview.findings)


def _unwrap(optimizer: Any) -> Any:
    """Returns the optimizer without the wrappers that share its groups, such as Accelerate's."""
    if not hasattr(optimizer, "param_groups"):
        raise Error(f"The optimizer must have `param_groups`, and a {type(optimizer).__name__} has none.")
    inner: Any = vars(optimizer).get("optimizer")
    shares = getattr(inner, "param_groups", None) is optimizer.param_groups
    return _unwrap(inner) if shares and not wrapped_groups(optimizer) else optimizer


def _parts(optimizer: Any) -> list[Any]:
    return optimizer.chained_optimizers if isinstance(optimizer, _Several) else [optimizer]


def _has_stale_state(tensor: torch.Tensor, optimizer: Any) -> bool:
    """Returns whether one of torch's optimizers has moments that no longer match their parameter."""
    state = optimizer.state.get(tensor, {}) if type(optimizer).__module__.startswith("torch.optim.") else {}
    moments = [state[name] for name in ("exp_avg", "square_avg") if name in state]
    return any((each.shape, each.dtype) != (tensor.shape, tensor.dtype) for each in moments)


def _schedule(rows: list[_Row], preview: Preview) -> list[dict[str, Any]]:
    layers = {
        (row.depth, row.group_index, row.layer)
        for row in rows
        if row.depth is not None and row.group_index is not None and row.group_index < preview.driven
    }
    return [
        {"layer": layer, "depth": depth, "step": step, "lr": by_group[index]}
        for depth, index, layer in sorted(layers)
        for step, by_group in preview.lrs.items()
    ]


def _table(rows: list[_Row]) -> list[dict[str, Any]]:
    """Returns the cells of each row, those with the most severe findings first."""
    table = []
    for row in rows:
        found = row.findings()
        status = found[0] if found else "ok"
        table.append({**vars(row), "status": status, "findings": "; ".join(found), "found": found})
    order = [*FINDINGS, "ok"]
    return sorted(table, key=lambda cells: order.index(cells["status"]))


def _rows(model: nn.Module, optimizer: Any, depths: Depths, preview: Preview) -> list[_Row]:
    """Returns a row for each parameter of the model, and then for each other tensor of the optimizer."""
    groups, named = optimizer.param_groups, dict(model.named_parameters())
    indices, copied = group_indices(list(named.values()), optimizer)
    others = {
        id(tensor): (f"param_groups[{index}][{position}]", tensor)
        for index, group in enumerate(groups)
        for position, tensor in enumerate(group["params"])
        if id(tensor) in indices and id(tensor) not in depths.of
    }
    rows = []
    for name, tensor in named.items():
        key, layer = id(tensor), depths.of[id(tensor)]
        row = _Row(name, tensor, tensor.numel(), layer.depth, layer.name, layer.tower)
        missing = tensor.requires_grad and key not in indices and key not in copied
        if missing and (match := next((k for k, (_, t) in others.items() if is_copy(t, tensor)), None)):
            del others[match]
            indices[key], missing, row.flags["float32 copy"] = indices[match], False, True
            copied.add(key)
        row.flags |= {"left out": missing, "on another rank": key in copied and key not in indices}
        rows.append(row)
    strays = [_Row(name, t, t.numel(), flags={"not in the model": True}) for name, t in others.values()]
    # Flat or sharded float32 copies cannot be matched with their parameters.
    halves = [row for row in rows if row.flags["left out"] and row.tensor.dtype in HALF]
    if halves and (copies := [row for row in strays if row.tensor.dtype == torch.float32]):
        for row in halves + copies:
            row.flags = {"unmatched copy": True}
    for row in rows + strays:
        key = id(row.tensor)
        row.flags |= {"frozen": not row.tensor.requires_grad, "duplicated": len(indices.get(key, [])) > 1}
        if key in indices:
            _read_group(row, groups, indices[key][0], preview)
            row.flags["decayed norm"] = key in depths.norms and bool(row.weight_decay)
            index = indices[key][0]
            owner = [part for part in _parts(optimizer) for _ in part.param_groups][index]
            row.flags["stale state"] = _has_stale_state(row.tensor, owner)
            lr = row.lr and preview.peak_to_come(index, groups[index], row.lr)
            if row.tensor.dtype in HALF and key not in copied and lr != 0:
                row.flags[rounding_finding(row.tensor, lr, groups[index], owner)] = True
    return rows + strays


def _read_group(row: _Row, groups: list[dict[str, Any]], index: int, preview: Preview) -> None:
    """Fills in the row's settings. Its learning rate is the group's own, unless the schedule peaks elsewhere."""
    group = groups[index]
    row.group_index, row.group = index, str(group.get("name", index))
    row.weight_decay = float(group.get("weight_decay") or 0)
    row.settings = ", ".join(
        f"{key}={list(value) if isinstance(value, tuple) else value!s:.40}"
        for key, value in sorted(group.items())
        if key not in _NOT_SETTINGS and isinstance(value, int | float | tuple | list) and value is not False
    )
    if group.get("lr") is None or group.get("relative_step"):  # Adafactor computes its own
        return
    row.flags["not scheduled"] = index >= preview.driven
    row.flags["unapplied lr_scale"] = group.get("lr_scale", 1) != 1 and all(
        each["lr"] == group["lr"] for each in groups
    )
    now = real_lr(group["lr"])
    row.flags["bad learning rate"] = not now >= 0
    row.lr = real_lr(next(group[key] for key in ("max_lr", "initial_lr", "lr") if group.get(key) is not None))
    peak = max([now, *(lrs[index] for lrs in preview.lrs.values() if index < len(lrs))])
    if peak > row.lr * _ROUNDING:  # which a CyclicLR is meant to do
        row.lr, row.flags["raised by the scheduler"] = peak, not hasattr(preview.scheduler, "max_lrs")
    elif preview.whole and peak < 0.99 * row.lr:
        row.lr = peak


def _check_lrs(rows: list[_Row], depths: Depths, min_lr: float) -> None:
    """Adds the findings about the learning rate to the row of each parameter that is trained."""
    for tower, last in {layer.tower: layer.depth for layer in depths.layers[:-1]}.items():
        trained = [
            (row, row.lr, row.depth)
            for row in rows
            if row.lr is not None
            and row.depth is not None
            and not row.flags["frozen"]
            and (row.tower == tower or row.depth == depths.head.depth)
        ]
        lowest = min((lr for _, lr, _ in trained), default=0)
        # Only a layer with a higher learning rate before it is out of order. A low `head_lr` is a choice.
        first_higher = min((depth for _, lr, depth in trained if lr > lowest), default=depths.head.depth)
        for row, lr, depth in trained:
            if lr == lowest and depth > max(first_higher, (last + 1) / 2):
                row.flags["late layer at the lowest rate"] = True
            row.flags["zero rate"] = lr == 0
            row.flags["below min_lr"] = lr < min_lr and not row.flags.get("raised by the scheduler")
