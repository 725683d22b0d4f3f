"""What every result records of where it came from: never a path or a host name."""

from typing import TypedDict

from nbpkg.results.verdict import Finding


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
    npu_unusable: bool  # whether the CPU took the place of an NPU without being asked for


class Provenance(Origin, _Settings):
    """The origin of a result that nbpkg computed itself."""

    threads: int
    ranks: int


def reduced_precision_findings(origin: Provenance) -> list[Finding]:
    """Returns a warning for each setting that widened what a float32 result was allowed."""
    return [
        Finding(
            "reduced_precision",
            "warning",
            f"float32 {each['operators']}s on {origin['device']} may use {each['format'].upper()}, "
            "and were judged at that precision.",
            f"To hold them to float32, run `{each['switch_off']}`.",
        )
        for each in origin.get("reduced_precision", [])
    ]
