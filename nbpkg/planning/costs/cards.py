"""The cards that times are estimated for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real

from nbpkg.errors import Error, suggest


@dataclass(frozen=True)
class Card:
    """A maker's figures for one card, and the shares of them that training reaches.

    Rates are in GB/s, one way. The default shares are fitted to runs on the Atlas 900 A2. The H100's are guesses.
    """

    memory_gib: float  # what tensors may use
    tflops: float  # of dense half-precision products; float32 gets a quarter
    memory_gbps: float
    node_gbps: float  # to all the other cards of a node together
    links: float  # over how many peers that rate is divided: 1 behind a switch
    network_gbps: float  # to other nodes
    cards_per_node: float
    host_gbps: float = 24  # to the host's memory
    latency_us: float = 20  # of each step of a collective
    launch_us: float = 8  # of each kernel
    efficiency: float = 0.66  # of matrix products
    attention_efficiency: float = (
        0.28  # of flash attention on heads of 128, for the scores that the mask leaves
    )
    memory_efficiency: float = 0.77
    link_efficiency: float = 0.68
    overlap: float = 0.53  # how much of a transfer is hidden, when it runs beside other work


CARDS = {
    "A2": Card(56, tflops=376, memory_gbps=1600, node_gbps=196, links=7, network_gbps=25, cards_per_node=8),
    # One of a package's two dies, which is what torch calls a device. Nodes are those of one SuperPoD.
    "A3": Card(56, tflops=376, memory_gbps=1600, node_gbps=196, links=1, network_gbps=196, cards_per_node=16),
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


def card_named(name: str, changes: Mapping[str, float]) -> tuple[str, Card]:
    """Returns a card's proper name, and its specification with these changes."""
    proper = str(name).upper().removeprefix("ATLAS").removeprefix("NVIDIA").strip(" -_")
    if proper not in CARDS:
        raise Error(f"There is no card {name!r}. {suggest(name, CARDS)}")
    if not isinstance(changes, Mapping):
        raise Error(f"`hardware` must be a dict of changes. To name a card, pass card={changes!r}.")
    keys = [each.name for each in fields(Card)]
    for key, value in changes.items():
        if key not in keys:
            raise Error(f"`hardware` has no {key!r}. {suggest(key, keys)}")
        if not isinstance(value, Real) or not 0 < value < math.inf:
            raise Error(f"`hardware` needs a positive number for {key!r}. Got {value!r}.")
    card = replace(CARDS[proper], **changes)
    shares = [value for key, value in changes.items() if key.endswith(("efficiency", "overlap"))]
    if max(shares, default=0) > 1 or card.cards_per_node % 1:
        raise Error(
            "In `hardware`, 'overlap' and the efficiencies are at most 1, and 'cards_per_node' is a whole number."
        )
    return proper, card
