"""The times that a profile gives for a shard's blocks."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning.tracing.traces import Shard, ShardTrace, TracedBlock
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


class Measured(NamedTuple):
    """The times of the embedding, the head or a whole layer, from a profile."""

    forward_ms: float
    backward_ms: float
    with_collectives: bool  # whether it was sharded as this one is, so that they are in these times
    exact: bool  # or else scaled by the arithmetic


class _Measurement(NamedTuple):
    forward_ms: float
    backward_ms: float
    forward_flops: float


class _Point(NamedTuple):
    """One point of a profile's grid, with what was measured there for each kind of block."""

    tp: int
    sp: bool
    blocks: dict[str, _Measurement]


def traced_parts(trace: ShardTrace, kind: str) -> list[TracedBlock]:
    """Returns the traced blocks that one row of a profile is made of."""
    names = [kind] if kind in ("embedding", "head") else ["attention", kind]
    return [trace.blocks[name] for name in names]


class ProfiledTimes:
    """The block times in a profile of the model, at its real width."""

    def __init__(self, profile: Profile, workload: Workload, traces: dict[Shard, ShardTrace]) -> None:
        if profile.meta["dtype"] != workload.dtype:
            raise Error(
                f"The profile is in {profile.meta['dtype']}, and the plan in {workload.dtype}. "
                "Pass `dtype=` to one of them."
            )
        self._workload, self._traces = workload, traces
        table, axes = profile.table.query("status == 'ok'"), profile.meta["axes"]
        groups = [rows for _, rows in table.groupby(axes)] if axes else [table]
        needed = {"embedding", "head", *workload.kinds}
        self._points = [
            point
            for point in map(self._point_of, groups)
            if needed.issubset(point.blocks) and point.blocks["head"].forward_flops
        ]
        if not self._points:
            raise Error(
                "The profile is not of this model: it needs the embedding, the head, and one layer of each "
                "kind at the real width. `nbpkg profile FILE` makes one."
            )

    def of(self, shard: Shard, kind: str) -> Measured:
        """Returns a block's times from the point that is most like a shard, in proportion to the arithmetic."""
        yardstick = "head" if kind == "embedding" else kind  # an embedding has no FLOPs
        passes = [block.forward for block in traced_parts(self._traces[shard], yardstick)]
        flops = sum(each.flops + each.attention_flops for each in passes)

        def scale(point: _Point) -> float:
            return flops / point.blocks[yardstick].forward_flops

        def distance(point: _Point) -> tuple[bool, float, bool]:
            return point.tp != shard.tp, abs(math.log(scale(point))), point.sp != shard.sp

        usable = [point for point in self._points if point.tp in (1, shard.tp)] or self._points
        point = min(usable, key=distance)
        forward_ms, backward_ms, _ = point.blocks[kind]
        exact = (point.tp, point.sp) == (shard.tp, shard.sp) and abs(scale(point) - 1) < 0.01
        return Measured(forward_ms * scale(point), backward_ms * scale(point), point.tp == shard.tp, exact)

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
        return {
            sum(block.params + block.expert_params * experts for block in traced_parts(trace, kind)): kind
            for shard, trace in self._traces.items()
            if shard.tp == tp
            for kind in self._workload.distinct_kinds
            for experts in (1, self._workload.experts)
        }
