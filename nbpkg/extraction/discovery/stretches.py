"""Dividing one call of a model into named stretches, with no gap between them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from nbpkg.extraction.blocks import OTHER
from nbpkg.extraction.discovery.calls import Call, CallTree
from nbpkg.extraction.discovery.stacks import calls_between, final_norm, find_layers, has_parameters, pattern


@dataclass
class Stretch:
    """A part of the model's call, which lasts from the tick `start` to the next stretch's."""

    start: int
    label: str
    block: str
    layer: Call | None = None


def divide(tree: CallTree, modules: dict[str, nn.Module]) -> list[Stretch]:
    root = tree.root
    if layers := find_layers(root, modules):
        gaps = [calls_between(root, a.stop, b.start) for a, b in pairwise(layers) if b.start > a.stop + 1]
        layers += [call for gap in gaps for call in gap if has_parameters(call)]
        layers.sort(key=lambda call: call.start)
        opening, norm = "embedding", final_norm(root, layers[-1].stop)
    else:
        layers, opening, norm = calls_between(root, 0, root.stop), OTHER, None
    if not layers:
        return [Stretch(0, "model", "model", root)]

    names, calls = _row_names(layers, modules), Counter[str]()
    stretches, reached = [], 0
    for layer in layers:
        busy = any(work is not None for work in tree.work[reached : layer.start])
        if busy or (not reached and opening != OTHER):
            name = OTHER if reached else opening
            stretches.append(Stretch(reached, name, name))
        calls[layer.path] += 1
        label = f"{layer.path} (call {calls[layer.path]})"
        stretches.append(Stretch(layer.start if stretches else 0, label, names[layer], layer))
        reached = layer.stop
    if norm:
        stretches.append(Stretch(reached, "final_norm", "final_norm", norm))
    closing = "loss" if opening == OTHER else "head"
    return [*stretches, Stretch(norm.stop if norm else reached, closing, closing)]


def _row_names(layers: list[Call], modules: dict[str, nn.Module]) -> dict[Call, str]:
    """Returns the name of each layer's row. Layers share a row if their place, structure and shapes agree."""
    rows: dict[tuple[object, ...], list[Call]] = defaultdict(list)
    for layer in layers:
        kinds = tuple((path, type(module)) for path, module in layer.module.named_modules())
        weights = tuple((name, each.shape) for name, each in layer.module.named_parameters())
        rows[pattern(layer), kinds, weights, layer.shapes].append(layer)
    names, taken = dict[Call, str](), {"embedding", "final_norm", "head", "loss", OTHER}
    for members in rows.values():
        name = base = _name(members, modules)
        while name in taken:
            name = f"{base} ({len([each for each in taken if each.startswith(base)]) + 1})"
        taken.add(name)
        names |= dict.fromkeys(members, name)
    return names


def _name(members: list[Call], modules: dict[str, nn.Module]) -> str:
    """Returns `layers` for a whole list, and `layers.1-3` for a part of one."""
    paths = list(dict.fromkeys(member.path for member in members))
    holder = paths[0].rpartition(".")[0]
    if holder and len(paths) > 1 and paths == [f"{holder}.{name}" for name in modules[holder]._modules]:
        return holder
    pieces = []
    for column in zip(*(path.split(".") for path in paths), strict=True):
        seen = list(dict.fromkeys(column))
        run = seen[0].isdecimal() and seen == [str(int(seen[0]) + n) for n in range(len(seen))]
        listed = ",".join(seen if len(seen) < 5 else [*seen[:2], "…", seen[-1]])
        pieces.append(f"{seen[0]}-{seen[-1]}" if run and len(seen) > 1 else listed)
    name = ".".join(pieces)
    return f"{type(members[0].module).__name__} {name}" if name[0].isdecimal() else name
