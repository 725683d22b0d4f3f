"""`nbpkg.audit`."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbpkg.errors import Error, check_count
from nbpkg.optimizer.depth import find_depths
from nbpkg.optimizer.groups import RECIPES, OptimizerRecipe
from nbpkg.optimizer.layers import Stated, reusable
from nbpkg.optimizer.places import Depths
from nbpkg.optimizer.result import FINDINGS, Audit, AuditMeta, CurveFields, LayerRate
from nbpkg.optimizer.schedule import curve_of, look_ahead
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU

_ROUNDING = 1 + 1e-6


@dataclass
class _Row:
    """One tensor. It has no depth if the model lacks it, and no group or rate if the optimizer does."""

    parameter: str
    size: int
    depth: int | None = None
    layer: str = ""
    tower: str = ""
    group_index: int | None = None
    group: str = ""
    lr: float | None = None
    weight_decay: float | None = None
    holds: dict[str, bool] = field(default_factory=dict)  # by the name of a finding

    def findings(self) -> list[str]:
        """Returns the findings that hold, the gravest first."""
        if self.holds["frozen"] and not self.holds["not in the model"]:
            return ["frozen"]
        return [name for name in FINDINGS if self.holds.get(name)]


def audit(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: LRScheduler | None = None,
    *,
    min_lr: float | None = None,
    steps: int | None = None,
    layers: Stated | None = None,
) -> Audit:
    """Shows what an optimizer, ours or not, will do to each parameter. Nothing is changed.

    Args:
        model: The model that it trains.
        optimizer: Any optimizer. Under a scheduler, `lr` is the rate that the schedule scales, not today's,
            or the highest that it reaches if that is more. Accelerate's wrappers are looked through.
        scheduler: Lets the result plot each layer's rate by step.
        min_lr: Rates below it are a finding. By default, the config's.
        steps: How far to follow a scheduler that does not tell its length. By default 1000.
        layers: As in `create_optimizer`.

    Returns:
        An Audit, whose `table` has each parameter's rate, weight decay and findings.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> result = nbpkg.audit(model, torch.optim.SGD([model.weight], lr=0.1))
        >>> result.ok, dict(zip(result.table.parameter, result.table.status))
        (False, {'bias': 'left out', 'weight': 'ok'})
    """
    if not hasattr(optimizer, "param_groups"):
        raise Error(f"The optimizer must have `param_groups`, and a {type(optimizer).__name__} has none.")
    optimizer = _innermost(optimizer)
    while not hasattr(scheduler, "optimizer") and hasattr(scheduler, "scheduler"):
        scheduler = cast(Any, scheduler).scheduler
    if scheduler is not None and _innermost(getattr(scheduler, "optimizer", None)) is not optimizer:
        raise Error("The scheduler does not drive this optimizer.")
    if steps is not None:
        check_count("steps", steps)
    recipe, curve = RECIPES.get(optimizer, OptimizerRecipe()), curve_of(scheduler)
    depths = find_depths(model, recipe.layers if layers is None else reusable(layers))
    if min_lr is None:
        min_lr = _lowest_rate(optimizer, scheduler) if recipe.min_lr is None else recipe.min_lr
    rows = _rows(model, optimizer.param_groups, depths)
    rates = {} if scheduler is None else look_ahead(scheduler, steps)
    _follow_schedule(rows, optimizer.param_groups, rates)
    _judge_rates(rows, depths, min_lr)
    device = next((p.device for p in model.parameters() if not p.is_meta), CPU)
    meta: AuditMeta = {
        **provenance(device, None),
        "model": type(model).__name__,
        "optimizer": type(optimizer).__name__,
        "layers": depths.names(),
        "guesses": [*depths.guesses, depths.remark] if depths.remark else depths.guesses,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "powers": {place.name: place.power for place in depths.places},
        "learning_rate": recipe.learning_rate,
        "layer_decay": recipe.layer_decay,
        "min_lr": float(min_lr),
        "curve": cast(CurveFields, asdict(curve)) if curve else None,
    }
    return Audit._from_rows(_table(rows), _schedule(rows, rates), meta)


def _innermost(optimizer: Any) -> Any:
    """Returns the optimizer without the wrappers that share its groups, such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    if hasattr(inner, "param_groups") and cast(Any, inner).param_groups is optimizer.param_groups:
        return _innermost(inner)
    return optimizer


def _lowest_rate(optimizer: Optimizer, scheduler: LRScheduler | None) -> float:
    """Returns the rate at which the scheduler ends, or 0 if it does not tell."""
    if curve := curve_of(scheduler):
        return curve.floor * optimizer.defaults["lr"]
    return getattr(scheduler, "eta_min", 0)


def _schedule(rows: list[_Row], rates: dict[int, list[float]]) -> list[LayerRate]:
    layers = {
        (row.depth, row.group_index, row.layer)
        for row in rows
        if row.depth is not None and row.group_index is not None
    }
    return [
        LayerRate(layer=layer, depth=depth, step=step, lr=by_group[index])
        for depth, index, layer in sorted(layers)
        for step, by_group in rates.items()
    ]


def _table(rows: list[_Row]) -> list[dict[str, Any]]:
    """Returns the cells of each row, those with the gravest findings first."""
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
            place = depths.of[key]
            row.depth, row.layer, row.tower = place.depth, place.name, place.tower
        if indices:
            group = groups[indices[0]]
            row.group_index = indices[0]
            row.group = str(group.get("name", indices[0]))
            row.lr = _peak_rate(group)
            row.weight_decay = float(group.get("weight_decay", 0))
        row.holds = {
            "left out": tensor.requires_grad and not indices,
            "not in the model": key not in in_model,
            "duplicated": len(indices) > 1,
            "frozen": not tensor.requires_grad,
            "decayed norm": key in depths.norms and (row.weight_decay or 0) > 0,
            "unapplied lr_scale": bool(indices) and _ignores_scale(groups, indices[0]),
        }
        rows.append(row)
    return rows


def _peak_rate(group: dict[str, Any]) -> float:
    for key in ("max_lr", "initial_lr", "lr"):
        if group.get(key) is not None:
            return float(group[key])
    return float("nan")


def _ignores_scale(groups: list[dict[str, Any]], index: int) -> bool:
    return groups[index].get("lr_scale", 1) != 1 and len({float(group["lr"]) for group in groups}) == 1


def _follow_schedule(rows: list[_Row], groups: list[dict[str, Any]], rates: dict[int, list[float]]) -> None:
    """Corrects the rate of each row that a scheduler lifts above its group's own, or holds at 0."""
    highest = [
        max([float(group.get("lr") or 0), *(by_group[index] for by_group in rates.values())])
        for index, group in enumerate(groups)
    ]
    for row in rows:
        if row.group_index is None or row.lr is None:
            continue
        reached = highest[row.group_index]
        if reached > row.lr * _ROUNDING:
            row.lr, row.holds["raised by the scheduler"] = reached, True
        elif reached == 0 and 0 in rates:
            row.lr = 0.0


def _judge_rates(rows: list[_Row], depths: Depths, min_lr: float) -> None:
    """Adds the findings about the rate to the row of each parameter that is trained."""
    for tower, last in {place.tower: place.depth for place in depths.places[:-1]}.items():
        trained = [
            (row, row.lr, row.depth)
            for row in rows
            if row.lr is not None
            and row.depth is not None
            and not row.holds["frozen"]
            and (row.tower == tower or row.depth == depths.head.depth)
        ]
        lowest = min((lr for _, lr, _ in trained), default=0)
        # Only a layer with a faster one before it is out of order; a head that is merely slow is a choice.
        first_faster = min((depth for _, lr, depth in trained if lr > lowest), default=depths.head.depth)
        for row, lr, depth in trained:
            if lr == lowest and depth > max(first_faster, (last + 1) / 2):
                row.holds["late layer at the lowest rate"] = True
            row.holds["zero rate"] = lr == 0
            row.holds["below min_lr"] = lr < min_lr and not row.holds.get("raised by the scheduler")
