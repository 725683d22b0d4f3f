"""What every result records of where it came from: never a path or a host name."""

from typing import TypedDict


class Origin(TypedDict):
    """The part of `meta` that all results have. Each kind of result adds keys of its own."""

    device: str
    device_name: str
    seed: int | None
    versions: dict[str, str]


class Provenance(Origin):
    """The origin of a result that nbpkg computed itself."""

    threads: int
    ranks: int
