"""What the cost of a block depends on: the script's options, and one rank's share of the model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from nbpkg.planning.costs.hardware import Hardware
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.strategy import Group
from nbpkg.planning.tracing.trace import LocalShape, Trace
from nbpkg.planning.workload import Workload


class Options:
    """The flags that change the cost of a run, but neither its model nor its strategy."""

    def __init__(self, flags: Flags, old: bool, sample_length: int) -> None:
        self.old = old  # a MindSpeed-LLM on Megatron 0.8 or earlier
        self.sample_length = sample_length  # attention stays within a sample
        self.dualpipe = flags.on("schedules-method")

        self.gradient_bytes = _gradient_bytes(flags, old)
        self.moment_bytes = 4 if flags.on("o2-optimizer") else 8
        # With this, a weight is the upper half of its master weight.
        self.reuse_fp32_param = flags.on("reuse-fp32-param")
        # In how many pieces the optimizer state is copied from the host, or 0 if it stays on the device.
        self.optimizer_swaps = flags.number("swap-optimizer-times", 16) if flags.on("swap-optimizer") else 0
        self.fused_accumulation = not flags.on("no-gradient-accumulation-fusion")

        self.layers_per_pp_rank = flags.on("enable-recompute-layers-per-pp-rank")  # else counts are per chunk
        self.recompute_activation_layers = _layer_count(flags, "recompute-activation-function")
        self.recompute_norm_layers = _layer_count(flags, "recompute-norm")
        self.recompute_modules = flags.words("recompute-modules") or ["core_attn"]
        self.recompute_in_advance = flags.on("recompute-in-advance")
        self.recompute_mtp_layer = (old or self.dualpipe) and flags.on("recompute-mtp-layer")
        self.recompute_up_projection = flags.on("recompute-mla-up-proj")
        self.swap_attention_output = flags.on("mla-swap-core-attn-out")
        self.swap_attention = flags.on("swap-attention")
        self.mem_efficient_logits = flags.on("mtp-mem-efficient-logits")

        self.overlap_tp_comm = flags.on("use-ascend-mc2", "use-ascend-coc", "tp-comm-overlap")
        self.overlap_grad_reduce = flags.on("overlap-grad-reduce")
        self.overlap_param_gather = flags.on("overlap-param-gather")
        self.overlap_p2p = not flags.on("no-overlap-p2p-communication")
        self.overlap_cp_send_recv = flags.on("use-cp-send-recv-overlap") or not flags.mindspeed
        self.fused_ring_update = flags.on("use-fused-ring-attention-update") or not flags.mindspeed
        self.repeat_kv_heads = old and flags.on("kv-head-repeat-before-uly-alltoall")
        self.batch_has_mask = _batch_has_mask(flags, old)

        self.allgather_dispatcher = (flags.text("moe-token-dispatcher-type") or "allgather") == "allgather"
        self.overlap_dispatch = flags.on(
            "moe-alltoall-overlap-comm", "moe-allgather-overlap-comm", "moe-fb-overlap"
        )
        self.overlap_passes = flags.on("moe-fb-overlap")  # one micro-batch's forward with another's backward
        self.grouped_gemm = flags.on("moe-grouped-gemm")
        self.fused_permute = flags.on("moe-permute-fusion", "use-fused-moe-token-permute-and-unpermute")
        self.moe_zero_memory = flags.text("moe-zero-memory") in ("level0", "level1")
        self.frees_expert_fc1 = flags.text("moe-zero-memory") == "level1"


def _layer_count(flags: Flags, switch: str) -> int:
    """Returns how many layers a switch applies to, which by default is all of them."""
    return flags.number(f"{switch}-num-layers", 2**20) if flags.on(switch) else 0


def _gradient_bytes(flags: Flags, old: bool) -> int:
    if old and flags.on("o2-gradient"):  # later releases accept the flag and ignore it
        return 2
    if flags.on("accumulate-allreduce-grads-in-fp32"):
        return 4
    return 2 if flags.on("fp16", "grad-reduce-in-bf16") else 4


def _batch_has_mask(flags: Flags, old: bool) -> bool:
    """Returns whether the data loader makes a full attention mask for each micro-batch."""
    if not flags.mindspeed:
        return not flags.on("no-create-attention-mask-in-dataloader")
    if flags.on("reset-attention-mask"):
        return old  # later releases give the kernel the samples' lengths in its place
    return flags.text("stage") == "sft" or (not old and flags.text("attention-mask-type") == "general")


@dataclass(frozen=True, eq=False)
class RankConfig:
    """A workload on one rank. Strategies that differ only in their pipeline or their recompute share one."""

    workload: Workload
    hardware: Hardware
    trace: Trace
    options: Options
    shape: LocalShape
    ulysses_group: Group
    ring_group: Group
    expert_group: Group

    @cached_property
    def hidden_bytes(self) -> int:
        """The size of the hidden states between layers."""
        return self.shape.hidden_tokens * self.workload.hidden * self.workload.element_bytes

    @property
    def local_experts(self) -> int:
        return self.workload.experts // self.expert_group.size

    @property
    def local_vocab(self) -> int:
        return self.workload.padded_vocab(self.shape.tp) // self.shape.tp

    @property
    def word_embedding_params(self) -> int:
        return self.local_vocab * self.workload.hidden

    def shortened(self, seq_length: int) -> "RankConfig":
        """Returns it with shorter sequences. Only the times that follow from it are right."""
        length = math.ceil(self.shape.length * seq_length / self.workload.seq_length)
        workload, shape = replace(self.workload, seq_length=seq_length), self.shape._replace(length=length)
        trace = self.trace.scaled(length / self.shape.length)
        return replace(self, workload=workload, shape=shape, trace=trace)

    def sharded_bytes(self, width: int) -> int:
        """Returns the local size of an activation whose `width` is split by tensor parallelism."""
        return self.shape.tokens * width // self.shape.tp * self.workload.element_bytes
