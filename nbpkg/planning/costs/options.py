"""The switches of a run that leave its model and its layout alone, and change what they cost."""

from dataclasses import dataclass

from nbpkg.planning.inputs.flags import Flags

EVERY_LAYER = 2**20


@dataclass(frozen=True)
class Options:
    """What a script's flags ask of the optimizer, of recomputation and of communication."""

    old: bool = False  # a MindSpeed-LLM on Megatron 0.8 or earlier

    gradient_bytes: int = 4
    moment_bytes: int = 8
    master_in_weights: bool = False  # the weight is the upper half of its float32 copy
    optimizer_swaps: int = 0  # in how many pieces the optimizer's state visits the card
    fused_accumulation: bool = False

    per_stage_priority: bool = False  # counts of layers are for a whole stage, not for each chunk
    first_layers: int = 0  # --recompute-num-layers, which the counts below begin after
    activation_layers: int = 0
    norm_layers: int = 0
    recomputed_modules: tuple[str, ...] = ()  # under selective recompute
    spares_last_chunk: bool = False
    swaps_attention: bool = False
    recomputes_prediction: bool = False
    frees_logits: bool = False

    fused_collectives: bool = False  # MC2, CoC or Transformer Engine's overlap
    overlaps_gradients: bool = False
    overlaps_weights: bool = False
    overlaps_sends: bool = True
    duplex_ring: bool = False
    fused_ring_update: bool = False
    repeats_keys: bool = False
    batch_has_mask: bool = False

    dispatcher: str = "alltoall"
    grouped_experts: bool = True
    overlaps_dispatch: bool = False
    fused_permute: bool = False
    zero_memory: bool = False

    @classmethod
    def of(cls, flags: Flags, old: bool) -> "Options":
        dispatcher = flags.text("moe-token-dispatcher-type") or "allgather"
        return cls(
            old=old,
            gradient_bytes=_gradient_bytes(flags, old),
            moment_bytes=4 if flags.on("o2-optimizer") else 8,
            master_in_weights=flags.on("reuse-fp32-param"),
            optimizer_swaps=flags.number("swap-optimizer-times", 16) if flags.on("swap-optimizer") else 0,
            fused_accumulation=not flags.on("no-gradient-accumulation-fusion"),
            per_stage_priority=flags.on("enable-recompute-layers-per-pp-rank"),
            first_layers=flags.number("recompute-num-layers", 0),
            activation_layers=_layer_count(flags, "recompute-activation-function"),
            norm_layers=_layer_count(flags, "recompute-norm"),
            recomputed_modules=tuple(flags.words("recompute-modules")) or ("core_attn",),
            spares_last_chunk=flags.on("recompute-in-advance"),
            swaps_attention=flags.on("swap-attention"),
            recomputes_prediction=old and flags.on("recompute-mtp-layer"),  # later, only DualPipe reads it
            frees_logits=flags.on("mtp-mem-efficient-logits"),
            fused_collectives=flags.on("use-ascend-mc2", "use-ascend-coc", "tp-comm-overlap"),
            overlaps_gradients=flags.on("overlap-grad-reduce"),
            overlaps_weights=flags.on("overlap-param-gather"),
            overlaps_sends=not flags.on("no-overlap-p2p-communication"),
            duplex_ring=flags.on("use-cp-send-recv-overlap") or not flags.mindspeed,
            fused_ring_update=flags.on("use-fused-ring-attention-update") or not flags.mindspeed,
            repeats_keys=old and flags.on("kv-head-repeat-before-uly-alltoall"),
            batch_has_mask=_batch_has_mask(flags, old),
            dispatcher="alltoall_seq" if old and dispatcher == "alltoall" else dispatcher,
            grouped_experts=flags.on("moe-grouped-gemm"),
            overlaps_dispatch=flags.on(
                "moe-alltoall-overlap-comm", "moe-allgather-overlap-comm", "moe-fb-overlap"
            ),
            fused_permute=flags.on("moe-permute-fusion", "use-fused-moe-token-permute-and-unpermute"),
            zero_memory=flags.text("moe-zero-memory") in ("level0", "level1"),
        )


def _layer_count(flags: Flags, switch: str) -> int:
    return flags.number(f"{switch}-num-layers", EVERY_LAYER) if flags.on(switch) else 0


def _gradient_bytes(flags: Flags, old: bool) -> int:
    if old and flags.on("o2-gradient"):  # later releases take the flag and never read it
        return 2
    if flags.on("accumulate-allreduce-grads-in-fp32"):
        return 4
    return 2 if flags.on("fp16", "grad-reduce-in-bf16") else 4


def _batch_has_mask(flags: Flags, old: bool) -> bool:
    """Returns whether each micro-batch brings a mask of the sequence's length squared."""
    if not flags.mindspeed:
        return not flags.on("no-create-attention-mask-in-dataloader")
    if flags.on("reset-attention-mask"):
        return old or flags.text("attention-mask-type") == "general"
    return flags.text("stage") == "sft"
