"""The specifications of the cards, and the time of memory traffic and collectives on them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.planning.strategy import Group

_ONE_RANK = Group(1)
_LOCAL_OPERATIONS = {"accumulate": 2.5, "optimize": 12}  # memory traffic, in multiples of the float32 size


@dataclass(frozen=True)
class Card:
    """A vendor's figures for one card, and the fractions of them that training reaches.

    Bandwidths are in GB/s, one way. The default fractions are fitted to runs on the Atlas 900 A2. The H100's are
    guesses, and so are `host_gbps`, `latency_us` and `launch_us`. An A2's node is a full mesh, so a group of 2 has a
    seventh of the bandwidth of a group of 8.
    """

    memory_gib: float  # available to tensors
    tflops: float  # of dense half-precision matmuls; float32 gets a quarter
    memory_gbps: float
    node_gbps: float  # to all the other cards of a node together
    links: float  # over how many peers that bandwidth is divided: 1 behind a switch
    network_gbps: float  # to other nodes
    cards_per_node: float
    host_gbps: float = 24  # to host memory
    latency_us: float = 20  # of each step of a collective
    launch_us: float = 8  # of each kernel
    efficiency: float = 0.66  # of matmuls
    attention_efficiency: float = 0.28  # of flash attention with a head size of 128, over the unmasked scores
    memory_efficiency: float = 0.77
    link_efficiency: float = 0.68
    overlap: float = 0.53  # the fraction of communication that concurrent computation hides


_A2 = Card(56, tflops=376, memory_gbps=1600, node_gbps=196, links=7, network_gbps=25, cards_per_node=8)
_A2_PCIE = replace(_A2, tflops=280, node_gbps=64, links=1)
# One of a package's two dies, which is what torch calls a device. Nodes are those of one SuperPoD.
_A3 = replace(_A2, links=1, network_gbps=196, cards_per_node=16)
# The variants have the names and the figures of Huawei's msmodeling: TFLOP/s, then GB of memory.
CARDS = {
    "A2": _A2,
    "A2-376T-64G": _A2,
    "A2-313T-64G": replace(_A2, tflops=313),
    "A2-280T-64G": replace(_A2, tflops=280),
    "A2-280T-64G-PCIE": _A2_PCIE,
    "A2-280T-32G-PCIE": replace(_A2_PCIE, memory_gib=24, memory_gbps=800),
    "A3": _A3,
    "A3-752T-128G": _A3,
    "A3-560T-128G": replace(_A3, tflops=280),
    "H100": Card(
        74,
        tflops=989,
        memory_gbps=3350,
        node_gbps=450,
        links=1,
        network_gbps=50,
        cards_per_node=8,
        efficiency=0.7,
        attention_efficiency=0.5,
        memory_efficiency=0.8,
        link_efficiency=0.8,
        overlap=0.7,
    ),
}


def find_card(name: str, changes: Mapping[str, float]) -> tuple[str, Card]:
    """Returns a card's canonical name, and its specification with these changes."""
    canonical = re.sub(
        r"^(ATLAS(-[89]00\w?)?|NVIDIA)-?|-DIE$", "", re.sub("[ _]", "-", str(name).upper().strip())
    )
    if chip := re.search("910-?(B|C|93)", canonical):
        variants = [each for each in CARDS if each.startswith("A2-" if chip[1] == "B" else "A3-")]
        raise Error(f"Cards with a {name} differ in TFLOP/s and memory. Name one: {', '.join(variants)}.")
    if canonical not in CARDS:
        raise Error(f"There is no card {name!r}. {suggest(name, CARDS)}")
    if not isinstance(changes, Mapping):
        raise Error(f"`hardware` must be a dict of changes. To name a card, pass card={changes!r}.")
    keys = [each.name for each in fields(Card)]
    for key, value in changes.items():
        if key not in keys:
            raise Error(f"`hardware` has no {key!r}. {suggest(key, keys)}")
        if not isinstance(value, Real) or not 0 < value < math.inf:
            raise Error(f"`hardware` needs a positive number for {key!r}. Got {value!r}.")
        if key.endswith(("efficiency", "overlap")) and value > 1:
            raise Error(f"In `hardware`, {key!r} is a fraction, so at most 1. Got {value!r}.")
        if key == "cards_per_node" and value % 1:
            raise Error(f"In `hardware`, {key!r} must be an integer. Got {value!r}.")
    return canonical, replace(CARDS[canonical], **changes)


class Duration(NamedTuple):
    ms: float
    measured: bool = False  # whether all of it comes from a profile

    def then(self, later: "Duration") -> "Duration":
        return Duration(self.ms + later.ms, self.measured and later.measured)


class Hardware:
    """Times data movement on one kind of card, from a profile's `collectives` if they cover it, else by estimate."""

    def __init__(self, card: Card, collectives: pd.DataFrame | None) -> None:
        self.card = card
        self._curves = {} if collectives is None else dict(iter(collectives.groupby(["operation", "ranks"])))
        self.duration = cache(self._duration)

    def memory_ms(self, size: float) -> float:
        """Returns the time to read or write `size` bytes of device memory."""
        return size / (self.card.memory_gbps * self.card.memory_efficiency) / 1e6

    def host_copy_ms(self, size: float) -> float:
        return size / self.card.host_gbps / 1e6

    def exposed_ms(self, communication_ms: float, compute_ms: float) -> float:
        """Returns the time that communication adds when it overlaps with computation."""
        return communication_ms - self.card.overlap * min(communication_ms, compute_ms)

    def _duration(self, operation: str, size: float, group: Group = _ONE_RANK) -> Duration:
        """Returns the time of an operation on `size` bytes. For a gather or a scatter, that is the unsharded size."""
        if not size or (group.size == 1 and operation not in _LOCAL_OPERATIONS):
            return Duration(0, measured=True)
        if (measured_ms := self._measured_ms(operation, size, group)) is not None:
            return Duration(measured_ms, measured=True)
        if operation in _LOCAL_OPERATIONS:
            return Duration(self.memory_ms(_LOCAL_OPERATIONS[operation] * size))
        steps = 1 if operation == "send" else math.log2(group.size)
        transfer_ms = size * self._ns_per_byte(operation, group) / self.card.link_efficiency / 1e6
        return Duration(transfer_ms + steps * self.card.latency_us / 1e3)

    def _measured_ms(self, operation: str, size: float, group: Group) -> float | None:
        curve = self._curves.get((operation, 2 if operation == "send" else group.size))
        across_nodes = group.span > self.card.cards_per_node
        if curve is None or (across_nodes and curve.spread.max() <= self.card.cards_per_node):
            return None
        curve = curve[curve.spread == (curve.spread.max() if across_nodes else curve.spread.min())]
        sizes, times = curve.bytes.to_numpy(float), curve.time_ms.to_numpy(float)
        return float(np.interp(size, sizes, times) * max(1, size / sizes[-1]))

    def _ns_per_byte(self, operation: str, group: Group) -> float:
        card = self.card
        local = min(group.size, max(1, card.cards_per_node // group.stride))  # the group's ranks on one node
        nodes = group.size / local
        link_gbps = card.node_gbps / card.links
        if operation == "send":  # a pipeline or a ring is as slow as its slowest link
            return 1 / (link_gbps if nodes == 1 else min(link_gbps, card.network_gbps))
        local_gbps = min(card.node_gbps, link_gbps * max(local - 1, 1))
        if operation == "all_to_all":
            return max((local - 1) / group.size / local_gbps, (1 - 1 / nodes) / card.network_gbps)
        # Hierarchical: first within each node, then each rank's shard between nodes.
        one_way = (1 - 1 / local) / local_gbps + (1 - 1 / nodes) / local / card.network_gbps
        return 2 * one_way if operation == "all_reduce" else one_way
