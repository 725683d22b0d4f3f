"""`nbpkg.audit`: each parameter's learning rate and weight decay under any optimizer, and what looks wrong."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbpkg.errors import Error, check_count
from nbpkg.optimizer.depth import Depths, find_depths
from nbpkg.optimizer.layers import LayerSpec, with_lists
from nbpkg.optimizer.param_groups import SETTINGS_OF, OptimizerSettings
from nbpkg.optimizer.result import FINDINGS, Audit, AuditMeta
from nbpkg.optimizer.schedule import curve_of, preview
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU

_ROUNDING = 1 + 1e-6


@dataclass
class _Row:
    """One tensor. It has no depth if the model lacks it, and no group or learning rate if the optimizer does."""

    parameter: str
    size: int
    depth: int | None = None
    layer: str = ""
    tower: str = ""
    group_index: int | None = None
    group: str = ""
    lr: float | None = None
    weight_decay: float | None = None
    flags: dict[str, bool] = field(default_factory=dict)  # by the name of a finding

    def findings(self) -> list[str]:
        """Returns the findings that hold, the most severe first."""
        if self.flags["frozen"] and not self.flags["not in the model"]:
            return ["frozen"]
        return [name for name in FINDINGS if self.flags.get(name)]


def audit(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: LRScheduler | None = None,
    *,
    min_lr: float | None = None,
    steps: int | None = None,
    layers: LayerSpec | None = None,
) -> Audit:
    """Shows what any optimizer will do to each parameter. Nothing is changed.

    Args:
        model: The model that it trains.
        optimizer: Any optimizer. Under a scheduler, `lr` is not the current learning rate, but the one that
            the schedule scales, or the highest that it reaches if that is more. Accelerate's wrappers are unwrapped.
        scheduler: Lets the result plot each layer's learning rate by step.
        min_lr: Learning rates below it are a finding. By default, the config's.
        steps: How far to follow a scheduler that does not tell its length. By default 1000.
        layers: As in `create_optimizer`.

    Returns:
        An Audit, whose `table` has each parameter's learning rate, weight decay and findings.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> result = nbpkg.audit(model, torch.optim.SGD([model.weight], lr=0.1))
        >>> result.ok, dict(zip(result.table.parameter, result.table.status))
        (False, {'bias': 'left out', 'weight': 'ok'})
    """
    if not hasattr(optimizer, "param_groups"):
        raise Error(f"The optimizer must have `param_groups`, and a {type(optimizer).__name__} has none.")
    optimizer = _unwrap(optimizer)
    while not hasattr(scheduler, "optimizer") and hasattr(scheduler, "scheduler"):
        scheduler = cast(Any, scheduler).scheduler
    if scheduler is not None and _unwrap(getattr(scheduler, "optimizer", None)) is not optimizer:
        raise Error("The scheduler does not drive this optimizer.")
    if steps is not None:
        check_count("steps", steps)
    created, curve = SETTINGS_OF.get(optimizer, OptimizerSettings()), curve_of(scheduler)
    depths = find_depths(model, created.layers if layers is None else with_lists(layers))
    min_lr = created.min_lr if min_lr is None else min_lr
    if min_lr is None:  # where the scheduler ends, if it tells
        min_lr = curve.floor * optimizer.defaults["lr"] if curve else getattr(scheduler, "eta_min", 0.0)
    rows = _rows(model, optimizer.param_groups, depths)
    lrs = {} if scheduler is None else preview(scheduler, steps)
    _follow_schedule(rows, optimizer.param_groups, lrs)
    _check_lrs(rows, depths, min_lr)
    device = next((p.device for p in model.parameters() if not p.is_meta), CPU)
    meta: AuditMeta = {
        **provenance(device, None),
        "model": type(model).__name__,
        "optimizer": type(optimizer).__name__,
        "layers": depths.names(),
        "guesses": [*depths.guesses, depths.caveat] if depths.caveat else depths.guesses,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "powers": {layer.name: layer.exponent for layer in depths.layers},
        "learning_rate": created.learning_rate,
        "layer_decay": created.layer_decay,
        "min_lr": float(min_lr),
        "curve": asdict(curve) if curve else None,
    }
    return Audit._from_rows(_table(rows), _schedule(rows, lrs), meta)


def _unwrap(optimizer: Any) -> Any:
    """Returns the optimizer without the wrappers that share its groups, such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    if hasattr(inner, "param_groups") and cast(Any, inner).param_groups is optimizer.param_groups:
        return _unwrap(inner)
    return optimizer


def _schedule(rows: list[_Row], lrs: dict[int, list[float]]) -> list[dict[str, Any]]:
    layers = {
        (row.depth, row.group_index, row.layer)
        for row in rows
        if row.depth is not None and row.group_index is not None
    }
    return [
        {"layer": layer, "depth": depth, "step": step, "lr": by_group[index]}
        for depth, index, layer in sorted(layers)
        for step, by_group in lrs.items()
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


def _rows(model: nn.Module, groups: list[dict[str, Any]], depths: Depths) -> list[_Row]:
    """Returns a row for each parameter of the model, and then for each other tensor of the optimizer."""
    tensors: dict[int, tuple[str, Tensor]] = {id(p): (name, p) for name, p in model.named_parameters()}
    in_model = set(tensors)
    group_indices = defaultdict(list)
    for index, group in enumerate(groups):
        for position, tensor in enumerate(group["params"]):
            group_indices[id(tensor)].append(index)
            if id(tensor) not in in_model:
                tensors[id(tensor)] = f"param_groups[{index}][{position}]", tensor
    rows = []
    for key, (name, tensor) in tensors.items():
        row, indices = _Row(name, tensor.numel()), group_indices[key]
        if key in in_model:
            layer = depths.of[key]
            row.depth, row.layer, row.tower = layer.depth, layer.name, layer.tower
        if indices:
            group = groups[indices[0]]
            row.group_index = indices[0]
            row.group = str(group.get("name", indices[0]))
            peaks = (group[key] for key in ("max_lr", "initial_lr", "lr") if group.get(key) is not None)
            row.lr = float(next(peaks, "nan"))
            row.weight_decay = float(group.get("weight_decay", 0))
        row.flags = {
            "left out": tensor.requires_grad and not indices,
            "not in the model": key not in in_model,
            "duplicated": len(indices) > 1,
            "frozen": not tensor.requires_grad,
            "decayed norm": key in depths.norms and (row.weight_decay or 0) > 0,
            "unapplied lr_scale": bool(indices) and _ignores_scale(groups, indices[0]),
        }
        rows.append(row)
    return rows


def _ignores_scale(groups: list[dict[str, Any]], index: int) -> bool:
    return groups[index].get("lr_scale", 1) != 1 and len({float(group["lr"]) for group in groups}) == 1


def _follow_schedule(rows: list[_Row], groups: list[dict[str, Any]], lrs: dict[int, list[float]]) -> None:
    """Corrects the learning rate of each row that a scheduler lifts above its group's own, or holds at 0."""
    highest = [
        max([float(group.get("lr") or 0), *(by_group[index] for by_group in lrs.values())])
        for index, group in enumerate(groups)
    ]
    for row in rows:
        if row.group_index is None or row.lr is None:
            continue
        reached = highest[row.group_index]
        if reached > row.lr * _ROUNDING:
            row.lr, row.flags["raised by the scheduler"] = reached, True
        elif reached == 0 and 0 in lrs:
            row.lr = 0.0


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
