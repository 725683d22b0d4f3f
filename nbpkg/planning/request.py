"""The checked arguments of `nbpkg.plan`, and what both backends make of them."""

import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from nbpkg.errors import Error, check_count
from nbpkg.planning.costs.hardware import Card
from nbpkg.planning.inputs.log import Log
from nbpkg.planning.inputs.recipe import Config
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.records import PlanMeta
from nbpkg.version import __version__

_MAX_DEVICES = 2**17


@dataclass(frozen=True)
class Request:
    source: Script | Config
    model: Any
    devices: int | None
    memory_gib: float
    search: bool
    log: Log | None
    card: str
    spec: Card
    global_batch: int | None
    seq_length: int | None
    dtype: Any
    lora: int | None
    progress: bool

    def __post_init__(self) -> None:
        for name in ("global_batch", "seq_length"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    @property
    def limit(self) -> float:
        return self.memory_gib * 2**30

    def count_devices(self, own: int | None, hint: str) -> int:
        """Returns how many cards were asked for, or else the script's `own`. `hint` says why that is unknown."""
        if (devices := own if self.devices is None else self.devices) is None:
            raise Error(f"{self.source.name} does not say how many cards it is for{hint}. Pass `devices=`.")
        check_count("devices", devices)
        if devices > _MAX_DEVICES:
            raise Error(f"`devices` is over the limit of {_MAX_DEVICES:,}.")
        return int(devices)

    def meta(self, devices: int, global_batch: int, seq_length: int, dtype: str) -> PlanMeta:
        """Returns a plan's `meta`, with defaults for what a backend fills in. Its device is the one timed."""
        card = self.card if self.card == "H100" else f"Atlas {self.card}"
        return PlanMeta(
            device="assumed card",
            device_name=f"{card}, {self.spec.tflops:g} TFLOP/s",
            threads=1,
            ranks=1,
            seed=None,
            versions={
                "nbpkg": __version__,
                "python": platform.python_version(),
                "torch": metadata.version("torch"),
            },
            backend="megatron",
            model=self.source.name,
            params=0,
            params_exact=True,
            devices=devices,
            memory_gib=self.memory_gib,
            global_batch=global_batch,
            seq_length=seq_length,
            dtype=dtype,
            mindspeed=False,
            unmodelled=[],
            assumptions=[],
            hardware=asdict(self.spec),
            profiled=False,
            devices_needed=None,
            card=self.card,
            searched=self.search,
            undecided=[],
            lengths_vary=False,
            no_current="",
            log=self.log,
            shape={},
            options=[],
            unexplained_bytes=0,
            memory_error=0.0,
            time_error=None,
            reversed=[],
        )
