"""A Megatron or MindSpeed-LLM launch script."""

import re
from typing import Any

from nbpkg.errors import Error
from nbpkg.planning.inputs import known_flags, shell
from nbpkg.planning.workload import Recipe, Workload

_TOKENIZERS = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_NEUTRAL = {"context-parallel-size": "1", "mtp-num-layers": "0", "optimizer": "adam"}


def launch_flags(script: str) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """The launcher's flags, the training program's, and remarks. Of a flag given twice, the last counts."""
    every = [words for words in shell.commands(script) if words]
    launches = [
        words for words in every if words[0] != "echo" and any(w.startswith("--num-layers") for w in words)
    ]
    remarks = [
        f"{words[1].rpartition('/')[2]}, which it sources, sets no flag"
        for words in every
        if words[0] in ("source", ".") and words[1:]
    ]
    if not launches:
        raise Error("No command in it has --num-layers. If the flags lie in another file, paste them in.")
    if len(launches) > 1:
        raise Error(f"It has {len(launches)} commands with --num-layers. Keep the one to plan.")
    sides: list[dict[str, str]] = [{}, {}]
    side, name = int(not any(word.endswith(".py") for word in launches[0])), ""
    for word in launches[0]:
        if not side and word.endswith(".py"):
            side, name = 1, ""
        elif re.match(r"\d*>", word):
            name = ""
        elif word.startswith("--"):
            name, _, value = word[2:].partition("=")
            sides[side][name] = value
        elif name:
            sides[side][name] = f"{sides[side][name]} {word}".strip()
        elif side and shell.UNKNOWN in word and not sides[1]:
            sides[1][word] = ""
    return sides[0], sides[1], [remark.replace(shell.UNKNOWN, "…") for remark in remarks]


class _Flags:
    """Remembers which flags were asked for, so that the rest can be reported."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given, self.used = given, set[str]()

    def text(self, name: str) -> str | None:
        self.used.add(name)
        if name + shell.UNKNOWN in self.given or shell.UNKNOWN in self.given.get(name, ""):
            raise Error(
                f"--{name} depends on a command or a condition that only running the script would tell. Write it out."
            )
        return self.given.get(name)

    def on(self, *names: str) -> bool:
        return any([self.text(name) is not None for name in names])  # noqa: C419  # each must count as used

    def number(self, name: str, default: Any = None, kind: type = int) -> Any:
        if (text := self.text(name)) is None:
            if default is None:
                raise Error(f"--{name} is missing.")
            return default
        try:
            if (value := kind(text)) >= 0 or name == "first-k-dense-replace":
                return value
        except ValueError:
            pass
        hint = "" if text else " Is its variable set in the script?"
        raise Error(f"--{name} must be a number, 0 or more, and is {text!r:.60}.{hint}")


def read_script(script: str, seq_length: int | None, vocab_size: int | None) -> Recipe:
    _, given, assumptions = launch_flags(script)
    flags = _Flags(given)
    hidden, heads = flags.number("hidden-size"), flags.number("num-attention-heads")
    gated, own_length = flags.on("swiglu", "geglu"), flags.number("seq-length", seq_length)
    ffn = flags.number("ffn-hidden-size", int(4 * hidden * 2 / 3 / 64) * 64 if gated else 4 * hidden)
    groups = flags.number("num-query-groups", 1)
    biases = ["qkv"] * flags.on("add-qkv-bias") + ["proj"] * flags.on("add-dense-bias")
    positions = flags.text("position-embedding-type") or "learned_absolute"
    numbered = range(min(flags.number("num-layers"), 2**11))
    real = [n for n in numbered if str(n) not in re.findall(r"\d+", given.get("noop-layers", ""))]
    workload = Workload(
        layers=len(real),
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        groups=groups if flags.on("group-query-attention") else heads,
        head_size=flags.number("kv-channels", hidden // max(heads, 1)),
        seq_length=seq_length or own_length,
        positions=flags.number("max-position-embeddings", own_length),
        learned_positions=not flags.on("use-rotary-position-embeddings", "no-position-embedding")
        and positions == "learned_absolute",
        tied=not flags.on("untie-embeddings-and-output-weights"),
        gated=gated,
        rms_norm=flags.text("normalization") == "RMSNorm",
        qk_norm=flags.on("qk-layernorm"),
        biases=biases if flags.on("disable-bias-linear") else ["qkv", "proj", "mlp"],
        latent=_latent(flags),
        hidden_dropout=flags.number("hidden-dropout", 0.1, float),
        attention_dropout=flags.number("attention-dropout", 0.1, float),
        dtype="bfloat16" if flags.on("bf16") else "float16" if flags.on("fp16") else "float32",
        flash=flags.on("use-flash-attn") or flags.text("attention-backend") in ("flash", "fused", "auto"),
        fused_norm=flags.on("use-fused-rmsnorm") or given.get("transformer-impl") == "transformer_engine",
        fused_activation=flags.on("use-fused-swiglu")
        >= flags.on("no-bias-swiglu-fusion" if gated else "no-bias-gelu-fusion"),
        softmax_in_fp32=flags.on("attention-softmax-in-fp32"),
        overlap=flags.on("overlap-grad-reduce"),
        **_vocabulary(flags, vocab_size, assumptions),
        **_experts(flags, real, ffn),
    )
    recipe = Recipe(
        workload, flags.number("global-batch-size", 0) or None, assumptions=assumptions, is_script=True
    )
    recipe.tp = flags.number("tensor-model-parallel-size", 1) or 1
    recipe.mindspeed = any(map(known_flags.MINDSPEED.fullmatch, given))
    for name, value in given.items():
        plain = name.replace(shell.UNKNOWN, "")
        known = (
            plain in flags.used or known_flags.FREE.fullmatch(plain) or known_flags.SEARCHED.fullmatch(plain)
        )
        if not (
            known
            or _NEUTRAL.get(name) == value
            or (name == "spec" and known_flags.PLAIN_SPECS.fullmatch(value))
        ):
            recipe.unmodelled.append(f"--{plain}" if plain else "flags that a command prints")
            recipe.params_exact &= not (name == "spec" or known_flags.STRUCTURAL.fullmatch(plain))
    return recipe


def _vocabulary(flags: _Flags, given: int | None, assumptions: list[str]) -> dict[str, Any]:
    size, padded = flags.number("vocab-size", 0), flags.number("padded-vocab-size", 0)
    multiple, tokenizer = flags.number("make-vocab-size-divisible-by", 128), flags.text("tokenizer-type")
    if not (given or padded or size):
        if tokenizer not in _TOKENIZERS:
            raise Error(
                "It leaves the vocabulary's size to the tokenizer. Add --vocab-size, or pass `vocab_size=`."
            )
        size = _TOKENIZERS[tokenizer]
        assumptions.append(f"the usual {size:,} words of a {tokenizer}")
    return {"vocab": given or padded or size, "vocab_multiple": 1 if padded else max(multiple, 1)}


def _latent(flags: _Flags) -> dict[str, Any]:
    if not flags.on("multi-latent-attention", "multi-head-latent-attention"):
        return {}
    defaults = {
        "q-lora-rank": 0,
        "kv-lora-rank": 32,
        "qk-head-dim": 128,
        "qk-pos-emb-head-dim": 64,
        "v-head-dim": 128,
    }
    sizes = {name.replace("-", "_"): flags.number(name, default) for name, default in defaults.items()}
    return sizes | {"q_lora_rank": sizes["q_lora_rank"] or None}


def _experts(flags: _Flags, layers: list[int], ffn: int) -> dict[str, Any]:
    if not (experts := flags.number("num-experts", 0)):
        return {}
    width = flags.number("moe-ffn-hidden-size", flags.number("moe-intermediate-size", ffn))
    dense, every = flags.number("first-k-dense-replace", 0), flags.text("moe-layer-freq") or "1"
    pattern = _pattern(every.replace(" ", ""))
    return {
        "sparse_layers": [
            n for n, layer in enumerate(layers) if layer >= dense and pattern[layer % len(pattern)]
        ],
        "experts": experts,
        "top_k": flags.number("moe-router-topk", 2),
        "expert_ffn": width,
        "shared_ffn": flags.number(
            "moe-shared-expert-intermediate-size", flags.number("n-shared-experts", 0) * width
        ),
        "shared_gate": flags.on("shared-expert-gate", "moe-shared-expert-gate"),
    }


def _pattern(text: str) -> list[int]:
    """Which layers have experts: every nth, or as in `([0]*3+[1]*58)`."""
    if re.fullmatch(r"-?[1-9]\d{0,3}", text):
        return [1] + [0] * (int(text) - 1)
    terms = [
        re.fullmatch(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?", term) for term in text.strip("()").split("+")
    ]
    if not all(terms):
        raise Error(f"--moe-layer-freq {text!r:.60} cannot be read. Write it as a sum, such as [0]*3+[1]*58.")
    return [int(bit) for term in terms if term for bit in term[1].split(",") * int(term[2] or 1)] or [0]
