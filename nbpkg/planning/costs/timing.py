"""How long a block or a transfer takes: measured where a profile has it, and otherwise estimated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.planning.tracing.traces import Pass, Shard, ShardTrace
from nbpkg.planning.workload import Workload
from nbpkg.profiling.result import Profile

# The traced block that each row of a profile belongs to, apart from the layers.
_ROLES = {
    "embedding": "embedding",
    "final_norm": "head",
    "head": "head",
    "post_process": "head",
    "other": "head",
}
_LOCAL_PASSES = {"accumulate": 3, "optimize": 9}  # how often work on one card goes over its bytes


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


class BlockCost(NamedTuple):
    forward: Cost
    backward: Cost


class _Measurement(NamedTuple):
    forward_ms: float
    backward_ms: float
    forward_flops: float


class _Point(NamedTuple):
    """One point of a profile's grid, with what was measured there for each kind of block."""

    tp: int
    sp: bool
    blocks: dict[str, _Measurement]


class Costs:
    """The times of one workload's blocks and transfers, each worked out once."""

    def __init__(
        self, workload: Workload, traces: dict[Shard, ShardTrace], hardware: Hardware, profile: Profile | None
    ) -> None:
        self._workload, self._traces, self.hardware = workload, traces, hardware
        self.profiled = profile is not None
        self._points: list[_Point] = []
        self._curves: dict[tuple[str, int], pd.DataFrame] = {}
        if profile is not None:
            self._points = self._points_of(profile)
            self._curves = dict(iter(profile.collectives.groupby(["operation", "ranks"])))
        self.transfer = cache(self._transfer)
        self.block = cache(self._block)

    def _transfer(self, operation: str, size: float, ranks: int = 1, spread: int = 1) -> Cost:
        """Returns the time of a collective over `size` bytes or, with one rank, of local work on them.

        `spread` is how many consecutive cards the group reaches over.
        """
        card = self.hardware
        if not size or (ranks == 1 and operation not in _LOCAL_PASSES):
            return Cost(0, measured=True)
        across_nodes = spread > card.cards_per_node
        curve = self._curves.get((operation, ranks))
        if curve is not None and (not across_nodes or curve.spread.max() > card.cards_per_node):
            nearest_spread = curve.spread.max() if across_nodes else curve.spread.min()
            curve = curve[curve.spread == nearest_spread]
            sizes, times = curve.bytes.to_numpy(float), curve.time_ms.to_numpy(float)
            return Cost(float(np.interp(size, sizes, times) * max(1, size / sizes[-1])), measured=True)
        if operation in _LOCAL_PASSES:
            return Cost(_LOCAL_PASSES[operation] * size / card.memory_gbps / 1e6, measured=False)
        volume = size * {"send": 1, "all_reduce": 2 - 2 / ranks}.get(operation, 1 - 1 / ranks)
        if not across_nodes:
            speed = card.node_gbps
        elif operation in ("send", "all_to_all"):
            speed = min(card.node_gbps, card.network_gbps)
        else:  # a ring leaves a node over the links of all its members there at once
            links = max(1, ranks * card.cards_per_node // spread)
            speed = min(card.node_gbps, card.network_gbps * links)
        return Cost(volume / speed / 1e6 + card.latency_us * math.log2(ranks) / 1e3, measured=False)

    def _block(self, shard: Shard, kind: str) -> BlockCost:
        """Returns the times of a block's forward and backward, with their tensor-parallel collectives."""
        if self.profiled:
            return self._scaled_from_profile(shard, kind)
        block = self._traces[shard].blocks[kind]
        return BlockCost(self._estimated(block.forward, shard.tp), self._estimated(block.backward, shard.tp))

    def _estimated(self, work: Pass, tp: int) -> Cost:
        return Cost(self._compute_ms(work) + self._tp_comm_ms(work, tp), measured=False)

    def _compute_ms(self, work: Pass) -> float:
        card = self.hardware
        tflops = card.tflops * card.efficiency
        if self._workload.dtype == "float32":
            tflops /= 4
        return (
            (work.flops - work.masked_flops) / tflops / 1e9
            + work.moved / card.memory_gbps / 1e6
            + work.operators * card.launch_us / 1e3
        )

    def _tp_comm_ms(self, work: Pass, tp: int) -> float:
        return sum(self.transfer(operation, size, tp, tp).ms for operation, size in work.collectives)

    def _nearest_point(self, shard: Shard, kind: str) -> tuple[_Point, float]:
        """Returns the profile's point that is most like a shard, and the shard's FLOPs as a multiple of its."""
        yardstick = "head" if kind == "embedding" else kind  # an embedding has no FLOPs
        flops = self._traces[shard._replace(recompute="none")].blocks[yardstick].forward.flops

        def scale(point: _Point) -> float:
            return flops / point.blocks[yardstick].forward_flops

        def distance(point: _Point) -> tuple[bool, float, bool]:
            return point.tp != shard.tp, abs(math.log(scale(point))), point.sp != shard.sp

        usable = [point for point in self._points if point.tp in (1, shard.tp)] or self._points
        nearest = min(usable, key=distance)
        return nearest, scale(nearest)

    def _scaled_from_profile(self, shard: Shard, kind: str) -> BlockCost:
        """Returns a block's times from the profile's nearest point, in proportion to the arithmetic."""
        point, scale = self._nearest_point(shard, kind)
        plain = self._traces[shard._replace(recompute="none")].blocks[kind]
        forward_ms = point.blocks[kind].forward_ms * scale
        backward_ms = point.blocks[kind].backward_ms * scale
        if point.tp != shard.tp:
            forward_ms += self._tp_comm_ms(plain.forward, shard.tp)
            backward_ms += self._tp_comm_ms(plain.backward, shard.tp)
        if kind in ("dense", "sparse"):
            backward_ms += forward_ms * self._recomputed_share(shard, kind)
        same_sharding = (point.tp, point.sp) == (shard.tp, shard.sp)
        measured = same_sharding and abs(scale - 1) < 0.01 and shard.recompute != "selective"
        return BlockCost(Cost(forward_ms, measured), Cost(backward_ms, measured))

    def _recomputed_share(self, shard: Shard, kind: str) -> float:
        """Returns the share of a layer's forward that its backward runs again."""
        if shard.recompute == "full":
            return 1
        layer = self._traces[shard].blocks[kind]
        plain = self._traces[shard._replace(recompute="none")].blocks[kind]
        extra_ms = self._compute_ms(layer.backward) - self._compute_ms(plain.backward)
        return extra_ms / self._compute_ms(plain.forward)

    def _points_of(self, profile: Profile) -> list[_Point]:
        """Returns the points of a profile at which every kind of block was measured."""
        if profile.meta["dtype"] != self._workload.dtype:
            raise Error(
                f"The profile is in {profile.meta['dtype']}, and the plan in {self._workload.dtype}. "
                "Pass `dtype=` to one of them."
            )
        table, axes = profile.table.query("status == 'ok'"), profile.meta["axes"]
        groups = [rows for _, rows in table.groupby(axes)] if axes else [table]
        needed = {"embedding", "head", *self._workload.kinds}
        points = [
            point
            for point in map(self._point_of, groups)
            if needed.issubset(point.blocks) and point.blocks["head"].forward_flops
        ]
        if not points:
            raise Error(
                "The profile is not of this model: it needs the embedding, the head, and one layer of each "
                "kind at the real width. `nbpkg profile FILE` makes one."
            )
        return points

    def _point_of(self, rows: pd.DataFrame) -> _Point:
        tp, sp = int(rows.iloc[0].get("tp", 1)), bool(rows.iloc[0].get("sp", False))
        layer_kinds = self._layer_kinds_by_params(tp)
        sums: dict[str, np.ndarray] = {}
        for row in rows.itertuples():
            figures = np.array([row.forward_ms, row.backward_ms, row.forward_flops], float)
            if role := _ROLES.get(row.block):
                sums[role] = sums.get(role, 0) + figures
            elif kind := layer_kinds.get(row.params // max(row.count, 1)):
                sums[kind] = figures / row.count
        return _Point(tp, sp, {kind: _Measurement(*figures) for kind, figures in sums.items()})

    def _layer_kinds_by_params(self, tp: int) -> dict[int, str]:
        """Returns the kind of layer that a count of parameters stands for, with one expert or with all."""
        trace = next((trace for shard, trace in self._traces.items() if shard.tp == tp), None)
        if trace is None:
            return {}
        return {
            block.params + block.expert_params * experts: kind
            for kind, block in trace.blocks.items()
            for experts in (1, self._workload.experts)
            if kind in self._workload.kinds
        }
