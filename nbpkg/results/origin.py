"""What every result records of where it came from: never a path or a host name."""

from typing import TypedDict


class Origin(TypedDict):
    """The part of `meta` that all results have. Each kind of result adds keys of its own."""

    device: str
    device_name: str
    seed: int | None
    versions: dict[str, str]


class ReducedPrecision(TypedDict):
    """A setting that lets the device compute in less than float32."""

    operators: str  # "matmul" or "convolution"
    format: str  # such as "tf32" or "hf32"
    switch_off: str  # the line of Python that does


class _Settings(TypedDict, total=False):  # older files have none
    reduced_precision: list[ReducedPrecision]


class Provenance(Origin, _Settings):
    """The origin of a result that nbpkg computed itself."""

    threads: int
    ranks: int


def reduced_precision_notes(origin: Provenance) -> list[str]:
    """Returns a sentence for each setting that widened what a float32 result was allowed."""
    return [
        f"float32 {each['operators']}s on {origin['device']} may use {each['format'].upper()}, and were judged by "
        f"that. To hold them to float32, run `{each['switch_off']}`."
        for each in origin.get("reduced_precision", [])
    ]
