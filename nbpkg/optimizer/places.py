"""Where in a model its parameters lie, as far as their rates go."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """A stem, a layer or the head."""

    name: str
    depth: int  # within its tower: 0 for the stem, 1 to L for the layers
    power: int  # to which the layer decay is raised
    tower: str = ""


@dataclass
class Depths:
    """Where each parameter lies. Parameters go by their `id`, so a tied one has one place."""

    places: list[Place]  # each tower from its stem up, and then the head
    of: dict[int, Place] = field(default_factory=dict)
    norms: set[int] = field(default_factory=set)
    final_norms: set[int] = field(default_factory=set)  # these lie at depth L, as in timm
    guesses: list[str] = field(default_factory=list)
    remark: str = ""  # on layers that were found by default, where others are likely meant

    @property
    def head(self) -> Place:
        return self.places[-1]

    def stem(self, tower: str) -> Place:
        return next(place for place in self.places if place.tower == tower)

    def names(self) -> list[str]:
        """Returns the name of each depth, from the stem to the head."""
        names: list[list[str]] = [[] for _ in range(self.head.depth + 1)]
        for place in self.places:
            names[place.depth].append(place.name)
        return [", ".join(each) for each in names]


def tower_places(paths: list[str], tower: str = "") -> list[Place]:
    """Returns the places of a stem and of the layers above it."""
    names = [f"{tower} stem".lstrip(), *paths]
    return [Place(name, depth, len(names) - depth, tower) for depth, name in enumerate(names)]
