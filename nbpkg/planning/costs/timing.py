"""The time of a traced block: estimated from the card's specification, and calibrated by a profile if there is one."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.strategy import Group
from nbpkg.planning.tracing.trace import LocalShape, PassTrace, Trace
from nbpkg.planning.workload import Workload
from nbpkg.profiling.result import Profile

_REFERENCE_HEAD_SIZE = 128  # for which a card's `attention_efficiency` holds
_HEAD_ROWS = ("final_norm", "head", "post_process", "other")  # the rows of a profile that make up the head
# Megatron overlaps a column-parallel layer's backward with its all-reduce or, under sequence parallelism, with its
# reduce-scatter and an all-gather that takes as long.
_OVERLAPPED_IN_BACKWARD = {"all_reduce": 1, "reduce_scatter": 2}


class _GridPoint(NamedTuple):
    """One point of a profile's grid."""

    tp: int
    sp: bool
    blocks: dict[str, np.ndarray]  # forward ms, backward ms and forward FLOPs, by kind


class ProfiledTimes:
    """The times of the embedding, the head and each kind of layer, from a profile of the model at its real width."""

    def __init__(self, profile: Profile, workload: Workload, traces: dict[LocalShape, Trace]) -> None:
        if profile.meta["dtype"] != workload.dtype:
            raise Error(
                f"The profile is in {profile.meta['dtype']}, and the plan in {workload.dtype}. "
                "Pass `dtype=` to one of them."
            )
        table, axes = profile.table.query("status == 'ok'"), profile.meta["axes"]
        groups = [rows for _, rows in table.groupby(axes)] if axes else [table]
        points = [_grid_point(rows, workload, traces) for rows in groups]
        needed = {"embedding", "head", *workload.kinds}
        self._points = [each for each in points if needed.issubset(each.blocks) and each.blocks["head"][2]]
        if not self._points:
            raise Error(
                "The profile is not of this model: it needs the embedding, the head, and one layer of each "
                "kind at the real width. `nbpkg profile FILE` makes one."
            )

    def calibration(self, rank: RankConfig, kind: str) -> tuple[list[float], bool]:
        """Returns measured over estimated time in forward and backward, and whether this exact shape was measured.

        The measurement is that of the nearest grid point, scaled by FLOPs.
        """
        shape, proxy = rank.shape, "head" if kind == "embedding" else kind  # an embedding has no FLOPs
        flops = sum(each.forward.flops + each.forward.attention_flops for each in rank.trace.blocks_of(proxy))

        def scale(point: _GridPoint) -> float:
            return flops / point.blocks[proxy][2]

        def distance(point: _GridPoint) -> tuple[bool, float, bool]:
            return point.tp != shape.tp, abs(math.log(scale(point))), point.sp != shape.sp

        point = min([each for each in self._points if each.tp in (1, shape.tp)] or self._points, key=distance)
        factors = []
        for backward, measured_ms in zip((False, True), point.blocks[kind][:2], strict=True):
            passes = [each.backward if backward else each.forward for each in rank.trace.blocks_of(kind)]
            estimate_ms = sum(_compute_ms(each, rank) + _attention_ms(each, rank) / 2 for each in passes)
            if point.tp == shape.tp:  # so the measurement includes the collectives
                estimate_ms += sum(_collectives_ms(each, rank, backward, fused=False) for each in passes)
            factors.append(measured_ms * scale(point) / (estimate_ms or 1.0))
        is_exact = (point.tp, point.sp) == (shape.tp, shape.sp) and abs(scale(point) - 1) < 0.01
        return factors, is_exact and not shape.selective


def _grid_point(rows: pd.DataFrame, workload: Workload, traces: dict[LocalShape, Trace]) -> _GridPoint:
    tp, sp = int(rows.iloc[0].get("tp", 1)), bool(rows.iloc[0].get("sp", False))
    kind_by_params = {  # a layer is recognised by its parameter count, with one expert or with all
        sum(block.params + block.expert_params * experts for block in trace.blocks_of(kind)): kind
        for shape, trace in traces.items()
        if shape.tp == tp
        for kind in workload.distinct_kinds
        for experts in (1, workload.experts)
    }
    blocks: dict[str, np.ndarray] = {}
    for row in rows.itertuples():
        figures = np.array([row.forward_ms, row.backward_ms, row.forward_flops], float)
        name = "head" if row.block in _HEAD_ROWS else row.block
        if name in ("embedding", "head"):
            blocks[name] = blocks.get(name, 0) + figures
        elif kind := kind_by_params.get(row.params // max(row.count, 1)):
            blocks[kind] = figures / row.count
    return _GridPoint(tp, sp, blocks)


def block_times(
    rank: RankConfig, profile: ProfiledTimes | None, name: str, kind: str, window: int
) -> tuple[list[float], list[float], bool]:
    """Returns a block's forward and backward time, flash attention's share of each, and whether they are measured.

    `name` is the block's in the trace. `kind` is what it belongs to: "embedding", "head" or a kind of layer.
    """
    workload, block, fused = rank.workload, rank.trace.blocks[name], rank.options.overlap_tp_comm
    # The dry run computed a full square of scores over the local tokens.
    unmasked = unmasked_fraction(workload.seq_length, rank.options.sample_length, window)
    score_scale = unmasked * workload.seq_length / rank.shape.length
    factors, is_exact = profile.calibration(rank, kind) if profile else ([1.0, 1.0], False)
    total_ms, kernel_ms = [], []
    for work, backward, factor in zip((block.forward, block.backward), (False, True), factors, strict=True):
        attention_ms = _attention_ms(work, rank) * score_scale
        collectives_ms = _collectives_ms(work, rank, backward, fused)
        total_ms.append(factor * (_compute_ms(work, rank) + attention_ms + collectives_ms))
        kernel_ms.append(factor * attention_ms)
    return total_ms, kernel_ms, is_exact and score_scale == 0.5 and not (fused and rank.shape.tp > 1)


def unmasked_fraction(length: int, sample_length: int, window: int) -> float:
    """Returns the fraction of the attention scores that a causal kernel computes. A `window` of 0 means none."""
    visible = min(window or length, sample_length)
    return (visible - visible**2 / 2 / sample_length) / length


def _flops_ms(flops: float, efficiency: float, rank: RankConfig) -> float:
    peak_tflops = rank.hardware.card.tflops / (4 if rank.workload.dtype == "float32" else 1)
    return flops / (peak_tflops * efficiency) / 1e9


def matmul_ms(flops: float, rank: RankConfig) -> float:
    return _flops_ms(flops, rank.hardware.card.efficiency, rank)


def _attention_ms(work: PassTrace, rank: RankConfig) -> float:
    """Returns the time of flash attention: its matmuls, and its softmax, which does not depend on the head size."""
    matmuls_ms = matmul_ms(work.attention_flops, rank)
    softmax_ms = _flops_ms(work.attention_flops, rank.hardware.card.attention_efficiency, rank) - matmuls_ms
    return matmuls_ms + max(softmax_ms, 0) * _REFERENCE_HEAD_SIZE / rank.workload.score_width


def _compute_ms(work: PassTrace, rank: RankConfig) -> float:
    """Returns the time of everything but flash attention and the collectives."""
    launches_ms = work.operators * rank.hardware.card.launch_us / 1e3
    return matmul_ms(work.flops, rank) + rank.hardware.memory_ms(work.moved) + launches_ms


def _collectives_ms(work: PassTrace, rank: RankConfig, backward: bool, fused: bool) -> float:
    """Returns the exposed time of the tensor-parallel collectives. If `fused`, as by MC2, all overlap with matmuls."""
    hardware, group = rank.hardware, Group(rank.shape.tp)
    times = [(name, hardware.duration(name, size, group).ms) for name, size in work.collectives]
    total_ms = sum(ms for _, ms in times)
    overlapped_ms = total_ms if fused else 0
    if backward and not fused:
        overlapped_ms = min(total_ms, sum(_OVERLAPPED_IN_BACKWARD.get(name, 0) * ms for name, ms in times))
    return total_ms - overlapped_ms + hardware.exposed_ms(overlapped_ms, matmul_ms(work.flops, rank))
