"""Grouping parameters into layers by a timm model's `group_matcher`, as timm does."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from nbpkg.errors import Error

Rank = tuple[float, ...]
_UNMATCHED = (math.inf,)
_JOINS_PREVIOUS = 99999  # timm's mark, at the end of a rank


def matched_layers(
    model: nn.Module, group_matcher: Callable[..., Any]
) -> list[tuple[str, list[nn.Parameter]]]:
    """Returns timm's layers from input to output, as names and parameters. The last is the head, which may be empty."""
    rank_of = _ranker(group_matcher(coarse=False))
    by_rank: dict[Rank, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        by_rank.setdefault(rank_of(name), {})[name] = parameter
    if not by_rank.keys() - {_UNMATCHED}:
        raise Error("The group_matcher matches no parameter. Pass the model that it belongs to.")
    layers: list[dict[str, nn.Parameter]] = []
    names: list[str] = []
    for rank in sorted(by_rank):
        if layers and rank[-1] == _JOINS_PREVIOUS:
            layers[-1] |= by_rank[rank]
        else:
            layers.append(by_rank[rank])
            names.append(_name(list(by_rank[rank])) if names else "stem")
    has_head = _UNMATCHED in by_rank or all(re.search("head|classifier", name) for name in layers[-1])
    head = layers.pop() if has_head else {}
    return [
        (name, list(layer.values())) for name, layer in [*zip(names, layers, strict=False), ("head", head)]
    ]


def _name(parameters: list[str]) -> str:
    """Returns the module that holds the parameters, or else the first of them."""
    holder = parameters[0].rpartition(".")[0]
    while holder and not all(name.startswith(f"{holder}.") for name in parameters):
        holder = holder.rpartition(".")[0]
    return holder if re.search(r"\d", holder) else parameters[0].removesuffix(".weight")


def _ranker(matcher: Any) -> Callable[[str], Rank]:
    """Returns the sort key of a parameter's name: its pattern's position, the numbers in it, and then a suffix."""
    if callable(matcher):

        def called(name: str) -> Rank:
            rank = matcher(name)
            return tuple(rank) if isinstance(rank, Iterable) else (rank,)

        return called
    if not isinstance(matcher, Mapping):
        raise Error(f"A group_matcher must return a dict or a function, not {matcher!r:.60}.")
    rules = []
    for entry, patterns in enumerate(matcher.values()):
        if isinstance(patterns, list | tuple):
            rules += [(entry, pattern, suffix or ()) for pattern, suffix in patterns]
        elif patterns is not None:
            rules.append((entry, patterns, ()))

    def matched(name: str) -> Rank:
        for entry, pattern, suffix in rules:
            if found := re.match(pattern, name):
                return (entry, *(float(number) for number in found.groups() if number is not None), *suffix)
        return _UNMATCHED

    return matched
