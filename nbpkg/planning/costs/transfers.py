"""How long a collective takes, or a card's own work on its parameters: as a profile measured it, or by estimate."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.planning.costs.cards import Card
from nbpkg.planning.strategy import Group

_ALONE = Group(1)
_LOCAL_PASSES = {"accumulate": 2.5, "optimize": 12}  # how often each goes over its float32 bytes


class Cost(NamedTuple):
    ms: float
    measured: bool

    def then(self, later: "Cost") -> "Cost":
        return Cost(self.ms + later.ms, self.measured and later.measured)


class Transfers:
    """The times of transfers on one kind of card, each worked out once."""

    def __init__(self, card: Card, collectives: pd.DataFrame | None) -> None:
        self.card = card
        self._curves = {} if collectives is None else dict(iter(collectives.groupby(["operation", "ranks"])))
        self.cost = cache(self._cost)

    def memory_ms(self, size: float) -> float:
        """Returns the time to read or write `size` bytes of the card's memory."""
        return size / (self.card.memory_gbps * self.card.memory_efficiency) / 1e6

    def host_ms(self, size: float) -> float:
        return size / self.card.host_gbps / 1e6

    def _cost(self, operation: str, size: float, group: Group = _ALONE) -> Cost:
        """Returns the time of an operation over `size` bytes, which for a gather or a scatter is the whole."""
        if not size or (group.size == 1 and operation not in _LOCAL_PASSES):
            return Cost(0, measured=True)
        if (measured_ms := self._measured_ms(operation, size, group)) is not None:
            return Cost(measured_ms, measured=True)
        if operation in _LOCAL_PASSES:
            return Cost(self.memory_ms(_LOCAL_PASSES[operation] * size), measured=False)
        steps = 1 if operation == "send" else math.log2(group.size)
        on_the_wire = size * self._ns_per_byte(operation, group) / self.card.link_efficiency / 1e6
        return Cost(on_the_wire + steps * self.card.latency_us / 1e3, measured=False)

    def _measured_ms(self, operation: str, size: float, group: Group) -> float | None:
        curve = self._curves.get((operation, 2 if operation == "send" else group.size))
        across_nodes = group.reach > self.card.cards_per_node
        if curve is None or (across_nodes and curve.spread.max() <= self.card.cards_per_node):
            return None
        curve = curve[curve.spread == (curve.spread.max() if across_nodes else curve.spread.min())]
        sizes, times = curve.bytes.to_numpy(float), curve.time_ms.to_numpy(float)
        return float(np.interp(size, sizes, times) * max(1, size / sizes[-1]))

    def _ns_per_byte(self, operation: str, group: Group) -> float:
        card = self.card
        near = min(group.size, max(1, card.cards_per_node // group.stride))  # members on one node
        nodes = group.size / near
        link_gbps = card.node_gbps / card.links
        if operation == "send":  # a pipeline or a ring goes at the pace of its slowest link
            return 1 / (link_gbps if nodes == 1 else min(link_gbps, card.network_gbps))
        near_gbps = min(card.node_gbps, link_gbps * max(near - 1, 1))
        if operation == "all_to_all":
            return max((near - 1) / group.size / near_gbps, (1 - 1 / nodes) / card.network_gbps)
        # First within each node, and then each member's share between nodes.
        one_way = (1 - 1 / near) / near_gbps + (1 - 1 / nodes) / near / card.network_gbps
        return 2 * one_way if operation == "all_reduce" else one_way
