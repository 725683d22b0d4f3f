"""`nbpkg.audit`."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbpkg.errors import Error, check_count
from nbpkg.optimizer.depth import Depths, find_depths
from nbpkg.optimizer.groups import RECIPES
from nbpkg.optimizer.layers import Stated
from nbpkg.optimizer.result import FINDINGS, Audit
from nbpkg.optimizer.schedule import curve_of, look_ahead
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU

Row = dict[str, Any]


def audit(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Any = None,
    *,
    min_lr: float | None = None,
    steps: int | None = None,
    layers: Stated | None = None,
) -> Audit:
    """What an optimizer, ours or not, will do to each parameter. Nothing is changed.

    Args:
        model: The model that it trains.
        optimizer: Under a scheduler, `lr` is the rate that the schedule scales, and not today's.
        scheduler: Lets the result plot each layer's rate by step.
        min_lr: Rates below it are a finding. By default, the config's.
        steps: How far to follow a scheduler that does not tell its length. By default 1000.
        layers: As in `create_optimizer`.
    """
    if not hasattr(optimizer, "param_groups"):
        raise Error(f"The optimizer must have `param_groups`, and a {type(optimizer).__name__} has none.")
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise Error("The scheduler does not drive this optimizer.")
    if steps is not None:
        check_count("steps", steps)
    recipe, curve = RECIPES.get(optimizer, {}), curve_of(scheduler)
    depths = find_depths(model, recipe.get("layers") if layers is None else layers)
    if min_lr is None:
        min_lr = recipe.get(
            "min_lr", curve.floor * optimizer.defaults["lr"] if curve else getattr(scheduler, "eta_min", 0)
        )
    rows = _rows(model, optimizer.param_groups, depths)
    _judge(rows, len(depths.names) - 1, min_lr)
    rates = {} if scheduler is None else look_ahead(scheduler, steps)
    used = {(row["depth"], row["index"]): row["layer"] for row in rows if "index" in row and "depth" in row}
    schedule = [
        {"layer": layer, "depth": depth, "step": step, "lr": of_groups[index]}
        for (depth, index), layer in sorted(used.items())
        for step, of_groups in rates.items()
    ]
    device = next((p.device for p in model.parameters() if not p.is_meta), CPU)
    meta = provenance(device, None) | {
        "model": type(model).__name__,
        "optimizer": type(optimizer).__name__,
        "layers": depths.names,
        "guesses": depths.guesses,
        "min_lr": float(min_lr),
        "curve": asdict(curve) if curve else None,
    }
    order = [*FINDINGS, "ok"]
    return Audit._from_rows(sorted(rows, key=lambda row: order.index(row["status"])), schedule, meta)


def _rows(model: nn.Module, groups: list[dict[str, Any]], depths: Depths) -> list[Row]:
    homes, tensors = defaultdict(list), {}
    for index, group in enumerate(groups):
        for place, tensor in enumerate(group["params"]):
            homes[id(tensor)].append(index)
            tensors[id(tensor)] = f"param_groups[{index}][{place}]", tensor
    rows = []
    named = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
    for key, (name, tensor) in (
        named | {key: pair for key, pair in tensors.items() if key not in named}
    ).items():
        row: Row = {"parameter": name, "size": tensor.numel()}
        if key in named:
            row |= {"depth": depths.of[key], "layer": depths.names[depths.of[key]]}
        if indices := homes[key]:
            group = groups[indices[0]]
            rate = next(
                (group[each] for each in ("max_lr", "initial_lr", "lr") if group.get(each) is not None), "nan"
            )
            row |= {"index": indices[0], "group": str(group.get("name", indices[0])), "lr": float(rate)}
            row["weight_decay"] = float(group.get("weight_decay", 0))
        row["holds"] = {
            "left out": tensor.requires_grad and not indices,
            "not in the model": key not in named,
            "duplicated": len(indices) > 1,
            "frozen": not tensor.requires_grad,
            "decayed norm": key in depths.norms and row.get("weight_decay", 0) > 0,
            "unapplied lr_scale": bool(indices) and _ignores_scale(groups, indices[0]),
        }
        rows.append(row)
    return rows


def _ignores_scale(groups: list[dict[str, Any]], index: int) -> bool:
    return groups[index].get("lr_scale", 1) != 1 and len({float(group["lr"]) for group in groups}) == 1


def _judge(rows: list[Row], head: int, min_lr: float) -> None:
    trained = [row for row in rows if "lr" in row and "depth" in row and not row["holds"]["frozen"]]
    lowest = min((row["lr"] for row in trained), default=0)
    # Only a layer with a faster one before it is out of order; a head that is merely slow is a choice.
    faster = min((row["depth"] for row in trained if row["lr"] > lowest), default=head)
    for row in trained:
        row["holds"] |= {
            "late layer at the lowest rate": row["lr"] == lowest and row["depth"] > max(faster, head / 2),
            "zero rate": row["lr"] == 0,
            "below min_lr": row["lr"] < min_lr,
        }
    for row in rows:
        found = [name for name in FINDINGS if row["holds"].get(name)]
        found = ["frozen"] if "frozen" in found and "not in the model" not in found else found
        row |= {"status": found[0] if found else "ok", "findings": "; ".join(found)}
