"""How long a block or a transfer takes: measured where a profile has it, and otherwise estimated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nbpkg.errors import Error, suggest
from nbpkg.planning.tracing.traces import Pass, Shard, ShardTrace
from nbpkg.planning.workload import Workload
from nbpkg.profiling.result import Profile

_ROLES = {
    "embedding": "embedding",
    "final_norm": "head",
    "head": "head",
    "post_process": "head",
    "other": "head",
}


@dataclass
class Hardware:
    """Round figures for a card of the Ascend 910B's class. They are assumptions, not measurements."""

    tflops: float = 313  # of dense half-precision products; float32 gets a quarter
    efficiency: float = 0.65  # the share of that which a large product reaches
    memory_gbps: float = 1200  # GB/s, as are the two links
    node_gbps: float = 150
    network_gbps: float = 22
    latency_us: float = 20
    launch_us: float = 8
    cards_per_node: int = 8

    @classmethod
    def of(cls, changes: Mapping[str, float]) -> "Hardware":
        names = [each.name for each in fields(cls)]
        for name, value in changes.items():
            if name not in names:
                raise Error(f"`hardware` has no {name!r}. {suggest(name, names)}")
            if not isinstance(value, Real) or not 0 < value < math.inf:
                raise Error(f"`hardware` needs a positive number for {name!r}. Got {value!r}.")
        return cls(**changes)  # type: ignore[arg-type]


class Cost(NamedTuple):
    ms: float
    measured: bool


class Costs:
    def __init__(
        self, workload: Workload, traces: dict[Shard, ShardTrace], hardware: Hardware, profile: Profile | None
    ) -> None:
        self._workload, self._traces, self.hardware = workload, traces, hardware
        self._points = [] if profile is None else self._read(profile)
        self._curves = (
            {} if profile is None else dict(iter(profile.collectives.groupby(["operation", "ranks"])))
        )
        self._known: dict[Any, Any] = {}

    def transfer(self, operation: str, size: float, ranks: int = 1, spread: int = 1) -> Cost:
        """`spread` is how many consecutive cards the group reaches over. With one rank, it is local work."""
        key = operation, size, ranks, spread
        if key not in self._known:
            self._known[key] = self._transfer(*key)
        return self._known[key]

    def _transfer(self, operation: str, size: float, ranks: int, spread: int) -> Cost:
        card, local = self.hardware, {"accumulate": 3, "optimize": 9}  # passes over the bytes
        if not size or (ranks == 1 and operation not in local):
            return Cost(0, True)
        across = spread > card.cards_per_node
        curve = self._curves.get((operation, ranks))
        if curve is not None and (not across or curve.spread.max() > card.cards_per_node):
            curve = curve[curve.spread == (curve.spread.max() if across else curve.spread.min())]
            sizes, times = curve.bytes.to_numpy(float), curve.time_ms.to_numpy(float)
            return Cost(float(np.interp(size, sizes, times) * max(1, size / sizes[-1])), True)
        if operation in local:
            return Cost(local[operation] * size / card.memory_gbps / 1e6, False)
        volume = size * {"send": 1, "all_reduce": 2 - 2 / ranks}.get(operation, 1 - 1 / ranks)
        # A ring leaves a node over the links of all its members there at once.
        links = (
            max(1, ranks * card.cards_per_node // spread) if operation not in ("send", "all_to_all") else 1
        )
        speed = min(card.node_gbps, card.network_gbps * links) if across else card.node_gbps
        return Cost(volume / speed / 1e6 + card.latency_us * math.log2(ranks) / 1e3, False)

    def block(self, shard: Shard, kind: str) -> tuple[Cost, Cost]:
        """Forward and backward, with their tensor-parallel collectives."""
        if (shard, kind) not in self._known:
            block = self._traces[shard].blocks[kind]
            estimates = [
                self._compute(each) + self._talk(each, shard.tp) for each in (block.forward, block.backward)
            ]
            *times, measured = (
                self._scaled(shard, kind) if self._points else (estimates[0], estimates[1], False)
            )
            self._known[shard, kind] = tuple(Cost(ms, measured) for ms in times)
        return self._known[shard, kind]

    def _compute(self, work: Pass) -> float:
        card = self.hardware
        rate = card.tflops * card.efficiency / (4 if self._workload.dtype == "float32" else 1)
        return (
            (work.flops - work.masked_flops) / rate / 1e9
            + work.moved / card.memory_gbps / 1e6
            + work.operators * card.launch_us / 1e3
        )

    def _talk(self, work: Pass, tp: int) -> float:
        return sum(self.transfer(operation, size, tp, tp).ms for operation, size in work.collectives)

    def _scaled(self, shard: Shard, kind: str) -> tuple[float, float, Any]:
        """From the profile's nearest point, in proportion to the arithmetic."""
        blocks = self._traces[shard._replace(recompute="none")].blocks
        yardstick = "head" if kind == "embedding" else kind
        usable = [point for point in self._points if point["tp"] in (1, shard.tp)] or self._points
        scales = [blocks[yardstick].forward.flops / point[yardstick][2] for point in usable]
        point, scale = min(
            zip(usable, scales, strict=True),
            key=lambda pair: (pair[0]["tp"] != shard.tp, abs(math.log(pair[1])), pair[0]["sp"] != shard.sp),
        )
        forward, backward = (ms * scale for ms in point[kind][:2])
        if point["tp"] != shard.tp:
            forward += self._talk(blocks[kind].forward, shard.tp)
            backward += self._talk(blocks[kind].backward, shard.tp)
        again = self._compute(self._traces[shard].blocks[kind].backward) - self._compute(
            blocks[kind].backward
        )
        if kind in ("dense", "sparse"):
            backward += forward * (
                1 if shard.recompute == "full" else again / self._compute(blocks[kind].forward)
            )
        exact = (
            (point["tp"], point["sp"]) == shard[:2]
            and abs(scale - 1) < 0.01
            and shard.recompute != "selective"
        )
        return forward, backward, exact

    def _read(self, profile: Profile) -> list[dict[str, Any]]:
        """At each point, and for each kind of block: forward ms, backward ms and forward FLOPs."""
        if profile.meta["dtype"] != self._workload.dtype:
            raise Error(
                f"The profile is in {profile.meta['dtype']}, and the plan in {self._workload.dtype}. "
                "Pass `dtype=` to one of them."
            )
        table, axes, points = profile.table.query("status == 'ok'"), profile.meta["axes"], []
        for _, rows in table.groupby(axes) if axes else [(None, table)]:
            point = {"tp": int(rows.iloc[0].get("tp", 1)), "sp": bool(rows.iloc[0].get("sp", False))}
            traced = [trace for shard, trace in self._traces.items() if shard.tp == point["tp"]]
            sizes = {
                block.params + block.expert_params * experts: kind
                for trace in traced[:1]
                for kind, block in trace.blocks.items()
                for experts in (1, self._workload.experts)
                if kind in self._workload.kinds
            }
            sums: dict[str, Any] = {}
            for row in rows.itertuples():
                times = np.array([row.forward_ms, row.backward_ms, row.forward_flops], float)
                if row.block in _ROLES:
                    sums[_ROLES[row.block]] = sums.get(_ROLES[row.block], 0) + times
                elif kind := sizes.get(row.params // max(row.count, 1)):
                    sums[kind] = times / row.count
            if sums.keys() >= {"embedding", "head", *self._workload.kinds} and sums["head"][2]:
                points.append(point | sums)
        if not points:
            raise Error(
                "The profile is not of this model: it needs the embedding, the head, and one layer of each "
                "kind at the real width. `nbpkg profile FILE` makes one."
            )
        return points
