"""The result of a dry run: the memory, FLOPs, collectives and parameters of each block."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload


class LocalShape(NamedTuple):
    """The part of a strategy that decides the shapes and the work of a block on one rank. Each needs a dry run."""

    tp: int
    etp: int
    sp: bool
    selective: bool  # whether the attention scores are recomputed
    micro_batch: int
    length: int  # of a sequence, after the split by context parallelism

    @classmethod
    def of(cls, workload: Workload, strategy: Strategy) -> "LocalShape":
        selective = strategy.recompute == "selective" and not workload.flash  # which saves no scores
        length = math.ceil(workload.seq_length / strategy.cp)
        return cls(strategy.tp, strategy.etp, strategy.sp, selective, strategy.micro_batch, length)

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.length

    @property
    def hidden_tokens(self) -> int:
        """The tokens between layers, which sequence parallelism splits."""
        return self.tokens // self.tp if self.sp else self.tokens


@dataclass
class PassTrace:
    """A block's forward or backward pass. `net` and `peak` are bytes, relative to those allocated at its start."""

    net: int = 0
    peak: int = 0
    flops: int = 0  # without flash attention's
    attention_flops: int = 0  # of flash attention, ignoring its mask
    moved: int = 0  # bytes read and written by operators other than matmuls
    operators: int = 0
    collectives: list[tuple[str, int]] = field(default_factory=list)  # each with its size in bytes


@dataclass
class BlockTrace:
    """One rank's shard of the embedding, of half a layer or of the head."""

    forward: PassTrace
    backward: PassTrace
    params: int = 0  # without the experts'
    expert_params: int = 0  # of one expert
    trainable: int = 0
    expert_trainable: int = 0
    matrices: list[int] = field(default_factory=list)  # the number of elements of each trainable matrix


@dataclass
class Trace:
    """The dry run of one local shape.

    `blocks` has "embedding", "attention", "dense" or "sparse" or both for the rest of a layer, and "head", whose
    weight is never tied.
    """

    blocks: dict[str, BlockTrace]
    persistent: int  # bytes of Megatron's global buffers, the rotary tables and the batch

    @classmethod
    def from_json(cls, text: str) -> "Trace":
        trace = json.loads(text)
        for name, block in trace["blocks"].items():
            passes = {direction: PassTrace(**block[direction]) for direction in ("forward", "backward")}
            trace["blocks"][name] = BlockTrace(**block | passes)
        return cls(**trace)

    def scaled(self, ratio: float) -> "Trace":
        """Returns it with the work, but not the memory, of sequences that are `ratio` times as long."""

        def work(each: PassTrace) -> PassTrace:
            flops, moved = round(each.flops * ratio), round(each.moved * ratio)
            collectives = [(name, round(size * ratio)) for name, size in each.collectives]
            attention = round(each.attention_flops * ratio**2)
            return replace(each, flops=flops, attention_flops=attention, moved=moved, collectives=collectives)

        blocks = {
            name: replace(block, forward=work(block.forward), backward=work(block.backward))
            for name, block in self.blocks.items()
        }
        return replace(self, blocks=blocks)

    def blocks_of(self, kind: str) -> list[BlockTrace]:
        """Returns the blocks that make up the "embedding", the "head", or a "dense" or "sparse" layer."""
        names = [kind] if kind in ("embedding", "head") else ["attention", kind]
        return [self.blocks[name] for name in names]

    def matrix_sizes(self, embedding: bool, head: bool) -> set[int]:
        """Returns the sizes of the trainable matrices in the layers, and optionally in the embedding and the head."""
        included = {"embedding": embedding, "head": head}
        blocks = [block for name, block in self.blocks.items() if included.get(name, True)]
        return {size for block in blocks for size in block.matrices}
