"""The model that a Megatron or MindSpeed-LLM launch script trains."""

import math
import re
from pathlib import Path
from typing import Any

from nbpkg.errors import Error
from nbpkg.planning.inputs.command import Launch
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.layout import listed_numbers
from nbpkg.planning.inputs.recipe import Recipe
from nbpkg.planning.inputs.tokenizers import size_at_hand
from nbpkg.planning.workload import LatentSizes, Lora, Workload

# The sizes of the stock files of the tokenizers that have one.
_USUAL_VOCABULARY = {
    "GPT2BPETokenizer": 50257,
    "Llama2Tokenizer": 32000,
    "BertWordPieceLowerCase": 30522,
    "BertWordPieceCase": 28996,
}
# What MindSpeed-LLM's scripts have only since it moved to Megatron 0.12.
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
_MODELLED_RECOMPUTE = {"core_attn", "layernorm", "mlp", "moe", "moe_act"}


def read_script(
    launch: Launch, folder: Path, seq_length: int | None, vocab_size: int | None, old: bool | None
) -> Recipe:
    """Returns what a launch script asks to train.

    `folder` is where it lies. `seq_length` and `vocab_size` override its own.
    `old` says whether it is for Megatron 0.8 or earlier, where known.
    """
    flags, assumptions = Flags(launch.program), list(launch.assumptions)
    flags.check()
    if old is None and flags.mindspeed:
        old = not (
            _NEWER_FLAGS & flags.given.keys() or flags.text("moe-token-dispatcher-type") == "alltoall_seq"
        )
        if old:
            assumptions.append(
                'MindSpeed-LLM 2.1 or earlier, as it has no newer flag (else pass megatron="0.12")'
            )
    workload = _workload(flags, seq_length, _vocabulary(flags, folder, vocab_size, assumptions))
    if flags.on("lora-r") and not workload.lora:
        assumptions.append("no LoRA, since --lora-r does nothing without --lora-target-modules")
    if flags.on("reset-position-ids", "reset-attention-mask"):
        assumptions.append("each sequence is one document, for which attention is slowest")
    recomputed = set(flags.words("recompute-modules")) - _MODELLED_RECOMPUTE
    return Recipe(
        workload,
        flags=flags,
        old=bool(old) and flags.mindspeed,
        devices=launch.devices,
        devices_doubt=launch.devices_doubt,
        variables=launch.variables,
        unmodelled=flags.costing("small"),
        undecided=flags.costing("large", "parameters")
        + [f"--recompute-modules {name}" for name in sorted(recomputed)],
        params_exact=not flags.costing("parameters"),
        assumptions=assumptions,
        faults=launch.faults,
    )


def _workload(flags: Flags, seq_length: int | None, vocabulary: dict[str, Any]) -> Workload:
    hidden, heads = flags.number("hidden-size"), flags.number("num-attention-heads")
    gated, length = flags.on("swiglu", "geglu", "gelu-tanh"), seq_length or flags.number("seq-length")
    default_ffn = int(4 * hidden * 2 / 3 / 64) * 64 if flags.on("swiglu") else 4 * hidden
    ffn = flags.number("ffn-hidden-size", default_ffn)
    empty = listed_numbers(flags, "noop-layers")
    layers = [number for number in range(min(flags.number("num-layers"), 2**11)) if number not in empty]
    rotary = flags.on("use-rotary-position-embeddings", "no-position-embedding")
    return Workload(
        layers=len(layers),
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        groups=flags.number("num-query-groups", 1) if flags.on("group-query-attention") else heads,
        head_size=flags.number("kv-channels", hidden // max(heads, 1)),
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
        **vocabulary,
        **_experts(flags, layers, ffn),
    )


def kernels_of(flags: Flags, dtype: str) -> dict[str, Any]:
    """Returns the fields of a Workload that say which kernels run."""
    legacy = not flags.on("use-mcore-models") if flags.mindspeed else flags.on("use-legacy-models")
    engine = flags.text("transformer-impl") == "transformer_engine" and not legacy
    kernels = "transformer_engine" if engine else "torch"
    engines_attention = (
        engine and dtype != "float32" and flags.text("attention-backend") not in ("unfused", "local")
    )
    split_context = (
        flags.mindspeed and flags.number("context-parallel-size") > 1
    )  # which turns flash attention on
    unfused = "no-bias-swiglu-fusion" if flags.on("swiglu") else "no-bias-gelu-fusion"
    fused_by_megatron = not flags.on(unfused, "gelu-tanh") and not (legacy and flags.on("swiglu", "geglu"))
    engines_rotary = not flags.mindspeed and engine and not flags.on("no-rope-fusion")
    return {
        "kernels": "mindspeed" if flags.mindspeed else kernels,
        "legacy": legacy,
        "flash": flags.on("use-flash-attn") or engines_attention or split_context,
        "fused_norm": flags.on("use-fused-rmsnorm") or engine,
        "fused_activation": fused_by_megatron or (flags.on("use-fused-swiglu") and flags.on("swiglu")),
        "fused_rotary": flags.on("use-fused-rotary-pos-emb") or engines_rotary,
        "fused_loss": flags.on("cross-entropy-loss-fusion")
        and flags.text("cross-entropy-fusion-impl") == "te",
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
    """Returns the window, if the kernel skips what lies outside it."""
    window = flags.number("sliding-window", 0)
    if sides := re.findall(r"-?\d+", flags.text("window-size") or ""):
        window = int(sides[0]) + 1
    return {"window": window, "windowed_layers": list(range(layers))} if window > 0 else {}


def _vocabulary(flags: Flags, folder: Path, given: int | None, assumptions: list[str]) -> dict[str, Any]:
    padded = flags.number("padded-vocab-size", 0)
    return {
        "vocab": given or padded or _tokenizers_size(flags, folder, assumptions),
        "vocab_multiple": 1 if padded else max(flags.number("make-vocab-size-divisible-by"), 1),
    }


def _tokenizers_size(flags: Flags, folder: Path, assumptions: list[str]) -> int:
    stated, tokenizer = flags.number("vocab-size", 0), flags.text("tokenizer-type")
    if stated and tokenizer == "NullTokenizer":
        return stated + 1  # for the end of a document
    if stated and tokenizer in (None, "TikTokenizer"):
        return stated
    # The other tokenizers count the words in their own files, whatever --vocab-size says.
    if at_hand := size_at_hand(flags, folder):
        size, file_name = at_hand
        assumptions.append(f"the {size:,} words in the tokenizer's {file_name}")
    elif tokenizer == "GPT2BPETokenizer" or (not stated and tokenizer in _USUAL_VOCABULARY):
        size = _USUAL_VOCABULARY[tokenizer]
        assumptions.append(f"the usual {size:,} words of a {tokenizer}")
    elif stated:
        size = stated
        assumptions.append(f"its {tokenizer} has the {size:,} words of --vocab-size")
    else:
        raise Error("It leaves the vocabulary's size to a tokenizer that is not at hand. Pass `vocab_size=`.")
    takes_extra_ids = tokenizer in ("SentencePieceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")
    return size + flags.number("vocab-extra-ids") if takes_extra_ids else size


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
    pattern = _pattern((flags.text("moe-layer-freq") or "1").replace(" ", ""))
    factor = flags.real("moe-expert-capacity-factor", -1)
    padded = flags.on("moe-pad-expert-input-to-capacity")
    return {
        "sparse_layers": [
            n for n, layer in enumerate(layers) if layer >= dense and pattern[layer % len(pattern)]
        ],
        "experts": experts,
        "top_k": flags.number("moe-router-topk"),
        "capacity": factor if factor > 0 and (padded or factor < 1) else 1.0,
        "expert_ffn": width,
        "shared_ffn": flags.number(
            "moe-shared-expert-intermediate-size", flags.number("n-shared-experts", 0) * width
        ),
        "shared_gate": flags.on("shared-expert-gate", "moe-shared-expert-gate"),
    }


def _pattern(text: str) -> list[int]:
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
