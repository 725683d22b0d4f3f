"""Read the model and the parallel strategy from the flags of a Megatron or MindSpeed-LLM script."""

import math
import re
from pathlib import Path
from typing import Any

from nbpkg.errors import Error
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.tokenizers import local_vocab_size
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import LatentSizes, Lora, Workload

# The vocabulary sizes of the tokenizers that have a standard vocabulary file.
_STANDARD_VOCAB_SIZES = {
    "GPT2BPETokenizer": 50257,
    "Llama2Tokenizer": 32000,
    "BertWordPieceLowerCase": 30522,
    "BertWordPieceCase": 28996,
}
# Flags that MindSpeed-LLM's scripts use only since it moved to Megatron 0.12.
_NEWER_FLAGS = {
    "ckpt-format",
    "expert-tensor-parallel-size",
    "model-type-hf",
    "moe-ffn-hidden-size",
    "moe-permute-fusion",
    "moe-router-dtype",
    "moe-router-num-groups",
    "moe-router-topk-scaling-factor",
    "moe-shared-expert-intermediate-size",
    "multi-latent-attention",
    "no-pad-to-seq-lengths",
    "use-ascend-mc2",
}
_LEGACY_LAYERS = {
    "query_key_value": "linear_qkv",
    "dense": "linear_proj",
    "dense_h_to_4h": "linear_fc1",
    "dense_4h_to_h": "linear_fc2",
}


def is_old_mindspeed(flags: Flags) -> bool:
    """Returns whether the flags look like those of a MindSpeed-LLM on Megatron 0.8 or earlier."""
    is_newer = _NEWER_FLAGS & flags.given.keys()
    return flags.mindspeed and not is_newer and flags.text("moe-token-dispatcher-type") != "alltoall_seq"


def assumes_fused_attention(flags: Flags) -> bool:
    """Returns whether only a default says that attention is fused. Early Megatron's default was unfused."""
    if _NEWER_FLAGS & flags.given.keys() or flags.number("context-parallel-size") > 1:
        return False
    is_stated = flags.on("use-flash-attn", "transformer-impl", "attention-backend")
    return not is_stated and kernels_of(flags, _dtype(flags))["flash"]


def script_workload(flags: Flags, seq_length: int | None, vocab_size: int) -> Workload:
    """Returns the model that the flags describe. `seq_length` overrides --seq-length."""
    hidden, heads = flags.number("hidden-size"), flags.number("num-attention-heads")
    gated, length = flags.on("swiglu", "geglu", "gelu-tanh"), seq_length or flags.number("seq-length")
    default_ffn = int(4 * hidden * 2 / 3 / 64) * 64 if flags.on("swiglu") else 4 * hidden
    ffn = flags.number("ffn-hidden-size", default_ffn)
    noop = _integer_list(flags, "noop-layers")
    layers = [number for number in range(min(flags.number("num-layers"), 2**11)) if number not in noop]
    is_padded = flags.number("padded-vocab-size", 0) > 0
    rotary = flags.on("use-rotary-position-embeddings", "no-position-embedding")
    return Workload(
        layers=len(layers),
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        groups=flags.number("num-query-groups", 1) if flags.on("group-query-attention") else heads,
        head_size=flags.number("kv-channels", hidden // max(heads, 1)),
        vocab=vocab_size,
        vocab_multiple=1 if is_padded else max(flags.number("make-vocab-size-divisible-by"), 1),
        seq_length=length,
        positions=flags.number("max-position-embeddings", length),
        learned_positions=not rotary and flags.text("position-embedding-type") == "learned_absolute",
        rotary_share=0.5 if flags.on("use-glm-rope") else flags.real("rotary-percent"),
        tied=not flags.on("untie-embeddings-and-output-weights"),
        gated=gated,
        gelu=flags.on("geglu", "gelu-tanh"),
        rms_norm=flags.text("normalization") == "RMSNorm",
        qk_norm=flags.on("qk-layernorm"),
        post_norms=flags.on("post-norm"),
        biases=_biases(flags),
        mtp_layers=flags.number("mtp-num-layers", 0),
        lora=_lora(flags),
        hidden_dropout=flags.real("hidden-dropout"),
        attention_dropout=flags.real("attention-dropout"),
        dtype=_dtype(flags),
        **kernels_of(flags, _dtype(flags)),
        **_latent(flags),
        **_window(flags, len(layers)),
        **_experts(flags, layers, ffn),
    )


def kernels_of(flags: Flags, dtype: str) -> dict[str, Any]:
    """Returns the fields of a Workload that say which kernels run."""
    legacy = not flags.on("use-mcore-models") if flags.mindspeed else flags.on("use-legacy-models")
    te = flags.text("transformer-impl") == "transformer_engine" and not legacy
    kernels = "transformer_engine" if te else "torch"
    te_attention = te and dtype != "float32" and flags.text("attention-backend") not in ("unfused", "local")
    # MindSpeed turns flash attention on under context parallelism.
    context_parallel = flags.mindspeed and flags.number("context-parallel-size") > 1
    unfused = "no-bias-swiglu-fusion" if flags.on("swiglu") else "no-bias-gelu-fusion"
    fused_by_megatron = not flags.on(unfused, "gelu-tanh") and not (legacy and flags.on("swiglu", "geglu"))
    te_rotary = not flags.mindspeed and te and not flags.on("no-rope-fusion")
    te_loss = flags.on("cross-entropy-loss-fusion") and flags.text("cross-entropy-fusion-impl") == "te"
    return {
        "kernels": "mindspeed" if flags.mindspeed else kernels,
        "legacy": legacy,
        "flash": flags.on("use-flash-attn") or te_attention or context_parallel,
        "fused_norm": flags.on("use-fused-rmsnorm") or te,
        "fused_activation": fused_by_megatron or (flags.on("use-fused-swiglu") and flags.on("swiglu")),
        "fused_rotary": flags.on("use-fused-rotary-pos-emb") or te_rotary,
        "fused_loss": te_loss,
        "softmax_in_fp32": flags.on("attention-softmax-in-fp32"),
    }


def _biases(flags: Flags) -> list[str]:
    added = []
    if flags.on("add-qkv-bias"):
        added.append("qkv")
    if flags.on("add-dense-bias"):
        added.append("proj")
    return added if flags.on("disable-bias-linear") else ["qkv", "proj", "mlp"]


def _dtype(flags: Flags) -> str:
    if flags.on("bf16"):
        return "bfloat16"
    return "float16" if flags.on("fp16") else "float32"


def _lora(flags: Flags) -> Lora | None:
    targets = [_LEGACY_LAYERS.get(name, name) for name in flags.words("lora-target-modules")]
    return Lora(rank=flags.number("lora-r", 16), targets=targets) if targets else None


def _window(flags: Flags, layers: int) -> dict[str, Any]:
    """Returns the sliding window, if the attention kernel skips what is outside it."""
    window = flags.number("sliding-window", 0)
    if sides := re.findall(r"-?\d+", flags.text("window-size") or ""):
        window = int(sides[0]) + 1
    return {"window": window, "windowed_layers": list(range(layers))} if window > 0 else {}


def script_vocab_size(flags: Flags, folder: Path) -> tuple[int, str]:
    """Returns the vocabulary size of a script in `folder`, and what had to be assumed for it, if anything."""
    if padded := flags.number("padded-vocab-size", 0):
        return padded, ""
    if "vocab-file" in flags.given:  # pretrain_gpt.py's default tokenizer reads it
        flags = Flags({"tokenizer-type": "GPT2BPETokenizer", **flags.given}, flags.mindspeed)
    stated, tokenizer = flags.number("vocab-size", 0), flags.text("tokenizer-type")
    if stated and tokenizer == "NullTokenizer":
        return stated + 1, ""  # it adds an end-of-document token
    if stated and tokenizer in (None, "TikTokenizer"):
        return stated, ""
    # The other tokenizers count the tokens in their own files, and ignore --vocab-size.
    if found := local_vocab_size(flags, folder):
        size, file_name = found
        assumption = f"the {size:,} tokens in the tokenizer's {file_name}"
    elif tokenizer == "GPT2BPETokenizer" or (not stated and tokenizer in _STANDARD_VOCAB_SIZES):
        size = _STANDARD_VOCAB_SIZES[tokenizer]
        assumption = f"the usual {size:,} tokens of a {tokenizer}"
    elif stated:
        size, assumption = stated, f"its {tokenizer} has the {stated:,} tokens of --vocab-size"
    else:
        raise Error(
            "Its vocabulary size depends on a tokenizer that is not on this machine. Pass `vocab_size=`."
        )
    if tokenizer in ("SentencePieceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"):
        size += flags.number("vocab-extra-ids")
    return size, assumption


def _latent(flags: Flags) -> dict[str, Any]:
    if not flags.on("multi-latent-attention"):
        return {}
    latent = LatentSizes(
        q_lora_rank=flags.number("q-lora-rank", 0) or None,
        kv_lora_rank=flags.number("kv-lora-rank", 32),
        qk_head_dim=flags.number("qk-head-dim", 128),
        qk_pos_emb_head_dim=flags.number("qk-pos-emb-head-dim", 64),
        v_head_dim=flags.number("v-head-dim", 128),
    )
    if not flags.mindspeed or flags.on("mla-fa-without-pad"):
        return {"latent": latent}
    widest = max(latent["qk_head_dim"] + latent["qk_pos_emb_head_dim"], latent["v_head_dim"])
    multiple = 1 if flags.text("shape-order") == "BNSD" else max(flags.number("padded-base-length"), 1)
    return {"latent": latent, "padded_head": math.ceil(widest / multiple) * multiple}


def _experts(flags: Flags, layers: list[int], ffn: int) -> dict[str, Any]:
    if not (experts := flags.number("num-experts", 0)):
        return {}
    width, dense = flags.number("moe-ffn-hidden-size", ffn), flags.number("first-k-dense-replace", 0)
    pattern = _moe_pattern((flags.text("moe-layer-freq") or "1").replace(" ", ""))
    factor = flags.real("moe-expert-capacity-factor", -1)
    padded = flags.on("moe-pad-expert-input-to-capacity")
    sparse = [n for n, layer in enumerate(layers) if layer >= dense and pattern[layer % len(pattern)]]
    shared_width = flags.number("n-shared-experts", 0) * width
    return {
        "sparse_layers": sparse,
        "experts": experts,
        "top_k": flags.number("moe-router-topk"),
        "capacity": factor if factor > 0 and (padded or factor < 1) else 1.0,
        "expert_ffn": width,
        "shared_ffn": flags.number("moe-shared-expert-intermediate-size", shared_width),
        "shared_gate": flags.on("shared-expert-gate", "moe-shared-expert-gate"),
    }


def _moe_pattern(text: str) -> list[int]:
    """Returns a cycle with 1 for each layer that has experts: every nth, or as in `([0]*3+[1]*58)`."""
    if re.fullmatch(r"-?[1-9]\d{0,3}", text):
        return [1] + [0] * (int(text) - 1)
    pattern = []
    for term in text.strip("()").split("+"):
        found = re.fullmatch(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?", term)
        if not found:
            raise Error(
                f"--moe-layer-freq {text!r:.60} cannot be read. Write it as a sum, such as [0]*3+[1]*58."
            )
        bits, repeats = found.groups(default="1")
        pattern += [int(bit) for bit in bits.split(",")] * int(repeats)
    return pattern or [0]


def own_strategy(flags: Flags, devices: int, global_batch: int, old: bool) -> Strategy:
    """Returns the script's own strategy on `devices` devices. Raises Error if its sizes are inconsistent."""
    tp, cp, pp, dp = parallel_sizes(flags, devices)
    micro_batch = flags.number("micro-batch-size")
    if not micro_batch or global_batch % (dp * micro_batch):
        raise Error(
            f"A global batch of {global_batch} is not a multiple of dp {dp} × micro-batch {micro_batch}."
        )
    layers, noop_layers = _layers(flags, pp)
    sparse = flags.number("num-experts", 0) > 0
    extends = sparse and tp > 1 and flags.on("moe-tp-extend-ep")
    etp = flags.number("expert-tensor-parallel-size", tp) if sparse else tp
    recompute, recompute_layers = _recompute(flags)
    return Strategy(
        layers,
        noop_layers,
        tp=tp,
        cp=cp,
        ulysses=_ulysses(flags, cp, old),
        vpp=_virtual_stages(flags, layers),
        dp=dp,
        ep=flags.number("expert-model-parallel-size"),
        etp=1 if extends else etp,
        tp_extends_ep=extends,
        sp=tp > 1 and flags.on("sequence-parallel"),
        micro_batch=micro_batch,
        micro_batches=global_batch // (dp * micro_batch),
        recompute=recompute,
        recompute_layers=recompute_layers,
        distributed_optimizer=flags.on("use-distributed-optimizer"),
    )


def parallel_sizes(flags: Flags, devices: int) -> tuple[int, int, int, int]:
    """Returns tp, cp, pp and dp."""
    names = ("tensor-model-parallel-size", "context-parallel-size", "pipeline-model-parallel-size")
    tp, cp, pp = map(flags.number, names)
    if not tp * cp * pp or devices % (tp * cp * pp):
        raise Error(f"{devices} cards are not a multiple of tp {tp} × cp {cp} × pp {pp}.")
    return tp, cp, pp, devices // (tp * cp * pp)


def _layers(flags: Flags, pp: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns how many layers each stage has, and which of them are no-op layers."""
    total, noop = flags.number("num-layers"), tuple(sorted(set(_integer_list(flags, "noop-layers"))))
    if listed := _integer_list(flags, "num-layer-list"):
        if len(listed) != pp or sum(listed) != total:
            raise Error(f"--num-layer-list must have {pp} counts that add up to {total}.")
        return listed, noop
    if flags.on(
        "account-for-embedding-in-pipeline-split"
    ):  # it takes the place of a layer, and so may the loss
        total, noop = total + 1, (0, *(number + 1 for number in noop))
    if flags.on("account-for-loss-in-pipeline-split"):
        total, noop = total + 1, (*noop, total)
    first, last = (
        (flags.number(name),) if flags.on(name) else ()
        for name in ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
    )
    rest, stages = total - sum(first + last), pp - len(first + last)
    if stages < 0 or rest < 0 or (rest % stages if stages else rest):
        raise Error(f"{rest} layers cannot be split evenly over {max(stages, 0)} stages.")
    return first + (rest // max(stages, 1),) * stages + last, noop


def _virtual_stages(flags: Flags, layers: tuple[int, ...]) -> int:
    if each := flags.number("num-layers-per-virtual-pipeline-stage", 0):
        if layers[0] % each:
            raise Error(f"A stage of {layers[0]} layers cannot be split into virtual stages of {each}.")
        return layers[0] // each
    return flags.number("num-virtual-stages-per-pipeline-rank", 1)


def _ulysses(flags: Flags, cp: int, old: bool) -> int:
    """Returns the Ulysses degree: the factor of `cp` that uses all-to-all over heads."""
    if cp == 1:
        return 1
    if flags.mindspeed:
        by_default = "ulysses_cp_algo" if old else "megatron_cp_algo"
        algorithm = flags.text("context-parallel-algo") if flags.on("context-parallel-algo") else by_default
        if algorithm == "hybrid_cp_algo":
            return flags.number("ulysses-degree-in-cp")
        return cp if algorithm == "ulysses_cp_algo" else 1
    if flags.text("cp-comm-type") == "a2a+p2p":
        return (*_integer_list(flags, "hierarchical-context-parallel-sizes"), 1)[0]
    return cp if flags.text("cp-comm-type") == "a2a" else 1


def _recompute(flags: Flags) -> tuple[str, int]:
    granularity = "selective" if flags.on("recompute-activations") else flags.text("recompute-granularity")
    if granularity in (None, "selective"):
        return granularity or "none", 0
    method = flags.text("recompute-method")
    if granularity != "full" or method not in ("uniform", "block"):
        raise Error("--recompute-granularity is selective, or full with --recompute-method uniform or block.")
    count = flags.number("recompute-num-layers")
    if method == "block":
        return ("block", count) if count else ("none", 0)
    return "full", count


def _integer_list(flags: Flags, name: str) -> tuple[int, ...]:
    text = flags.text(name) or ""
    if not re.fullmatch(r"[\d, ]*", text):
        raise Error(f"--{name} must be numbers with commas between them, and is {text!r:.60}.")
    return tuple(map(int, re.findall(r"\d+", text)))
