"""What an FSDP2 dry run is asked, and what it answers. This file imports no torch."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from nbpkg.planning.records import StageMemory
from nbpkg.planning.tracing.trace import PassTrace


@dataclass(frozen=True)
class Job:
    """A training job, apart from its strategy. The defaults are those for a bare config."""

    config: str  # the model's, as JSON
    seq_length: int
    dtype: str = "bfloat16"  # of the gathered weights and the activations
    reduce_dtype: str = "float32"
    weights_dtype: str = "float32"  # of the shards, their gradients and Adam's moments
    lora: int = 0
    # Patterns of module names. Without any, these are the layers, and for FSDP also an untied embedding and head.
    fsdp_modules: tuple[str, ...] = ()
    recompute_modules: tuple[str, ...] = ()
    reshard_after_forward: bool = True
    forward_prefetch: int = 0  # in modules, beyond what FSDP does by itself
    backward_prefetch: int = 0
    padded: bool = False  # whether samples vary in length, so that a batch of several has a mask
    own_loss: bool = True  # whether the model computes the loss. Otherwise the trainer does, from its logits
    kv_cache: bool = False  # whether the trainer leaves it as the config has it
    fused_optimizer: bool = False
    on_ascend: bool = True


class Setting(NamedTuple):
    """An FSDP2 strategy. Each group of `shard` cards holds one replica of the model."""

    shard: int
    replicated: bool  # whether there are several such groups. Their number does not change the memory
    recompute: bool
    micro_batch: int
    accumulates: bool  # whether a step has several micro-batches


class DryRun(NamedTuple):
    memory: StageMemory
    forward: PassTrace  # of one micro-batch
    backward: PassTrace
    update: PassTrace
    params: int
    layers: int
    has_experts: bool
    assumptions: list[str]

    @classmethod
    def from_json(cls, text: str) -> "DryRun":
        memory, forward, backward, update, *rest = json.loads(text)
        return cls._make(
            [StageMemory(*memory), *(PassTrace(**each) for each in (forward, backward, update)), *rest]
        )
