"""A Megatron or MindSpeed-LLM launch script."""

import re
from typing import Any, NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs import known_flags, shell
from nbpkg.planning.workload import LatentSizes, Recipe, Workload

_TOKENIZERS = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
_NEUTRAL = {"context-parallel-size": "1", "mtp-num-layers": "0", "optimizer": "adam"}


class Launch(NamedTuple):
    """The command that starts training. Flags are named without their dashes, and a switch's value is empty."""

    launcher: dict[str, str]  # the flags of torchrun or msrun
    program: dict[str, str]  # the flags of the training program
    assumptions: list[str]


def launch_flags(script: str) -> Launch:
    """Returns the flags with which a script starts training. Of a flag given twice, the last counts."""
    commands = [words for words in shell.commands(script) if words]
    launches = [
        words
        for words in commands
        if words[0] != "echo" and any(word.startswith("--num-layers") for word in words)
    ]
    if not launches:
        raise Error("No command in it has --num-layers. If the flags lie in another file, paste them in.")
    if len(launches) > 1:
        raise Error(f"It has {len(launches)} commands with --num-layers. Keep the one to plan.")
    launch = Launch({}, {}, [])
    in_program = not any(word.endswith(".py") for word in launches[0])
    name = ""  # of the flag that the next words belong to
    for word in launches[0]:
        flags = launch.program if in_program else launch.launcher
        if not in_program and word.endswith(".py"):
            in_program, name = True, ""
        elif re.match(r"\d*>", word):  # a redirection
            name = ""
        elif word.startswith("--"):
            name, _, value = word[2:].partition("=")
            flags[name] = value
        elif name:
            flags[name] = f"{flags[name]} {word}".strip()
        elif in_program and shell.UNKNOWN in word and not flags:
            flags[word] = ""
    for words in commands:
        if words[0] in ("source", ".") and len(words) > 1:
            file = words[1].rpartition("/")[2].replace(shell.UNKNOWN, "…")
            launch.assumptions.append(f"{file}, which it sources, sets no flag")
    return launch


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
        """Returns whether any of these flags is given. All of them count as used."""
        values = [self.text(name) for name in names]
        return any(value is not None for value in values)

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
    """Returns what a launch script asks to train. `seq_length` and `vocab_size` override its own."""
    launch = launch_flags(script)
    flags = _Flags(launch.program)
    recipe = Recipe(
        _workload(flags, seq_length, vocab_size, launch.assumptions),
        global_batch=flags.number("global-batch-size", 0) or None,
        tp=flags.number("tensor-model-parallel-size", 1) or 1,
        assumptions=launch.assumptions,
        is_script=True,
        mindspeed=any(map(known_flags.MINDSPEED.fullmatch, flags.given)),
    )
    for name, value in flags.given.items():
        plain = name.replace(shell.UNKNOWN, "")
        if plain in flags.used or known_flags.FREE.fullmatch(plain) or known_flags.SEARCHED.fullmatch(plain):
            continue
        if _NEUTRAL.get(name) == value or (name == "spec" and known_flags.PLAIN_SPECS.fullmatch(value)):
            continue
        recipe.unmodelled.append(f"--{plain}" if plain else "flags that a command prints")
        if name == "spec" or known_flags.STRUCTURAL.fullmatch(plain):
            recipe.params_exact = False
    return recipe


def _workload(
    flags: _Flags, seq_length: int | None, vocab_size: int | None, assumptions: list[str]
) -> Workload:
    hidden, heads = flags.number("hidden-size"), flags.number("num-attention-heads")
    gated, own_length = flags.on("swiglu", "geglu"), flags.number("seq-length", seq_length)
    default_ffn = int(4 * hidden * 2 / 3 / 64) * 64 if gated else 4 * hidden
    ffn = flags.number("ffn-hidden-size", default_ffn)
    groups = flags.number("num-query-groups", 1)
    biases = _biases(flags)
    positions = flags.text("position-embedding-type") or "learned_absolute"
    numbered = range(min(flags.number("num-layers"), 2**11))
    noops = re.findall(r"\d+", flags.given.get("noop-layers", ""))
    layers = [number for number in numbered if str(number) not in noops]
    return Workload(
        layers=len(layers),
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        groups=groups if flags.on("group-query-attention") else heads,
        head_size=flags.number("kv-channels", hidden // max(heads, 1)),
        seq_length=seq_length or own_length,
        positions=flags.number("max-position-embeddings", own_length),
        learned_positions=(
            not flags.on("use-rotary-position-embeddings", "no-position-embedding")
            and positions == "learned_absolute"
        ),
        tied=not flags.on("untie-embeddings-and-output-weights"),
        gated=gated,
        rms_norm=flags.text("normalization") == "RMSNorm",
        qk_norm=flags.on("qk-layernorm"),
        biases=biases,
        latent=_latent(flags),
        hidden_dropout=flags.number("hidden-dropout", 0.1, float),
        attention_dropout=flags.number("attention-dropout", 0.1, float),
        dtype=_dtype(flags),
        flash=flags.on("use-flash-attn") or flags.text("attention-backend") in ("flash", "fused", "auto"),
        fused_norm=flags.on("use-fused-rmsnorm")
        or flags.given.get("transformer-impl") == "transformer_engine",
        fused_activation=_fuses_activation(flags, gated),
        softmax_in_fp32=flags.on("attention-softmax-in-fp32"),
        overlap=flags.on("overlap-grad-reduce"),
        **_vocabulary(flags, vocab_size, assumptions),
        **_experts(flags, layers, ffn),
    )


def _biases(flags: _Flags) -> list[str]:
    added = []
    if flags.on("add-qkv-bias"):
        added.append("qkv")
    if flags.on("add-dense-bias"):
        added.append("proj")
    return added if flags.on("disable-bias-linear") else ["qkv", "proj", "mlp"]


def _dtype(flags: _Flags) -> str:
    if flags.on("bf16"):
        return "bfloat16"
    return "float16" if flags.on("fp16") else "float32"


def _fuses_activation(flags: _Flags, gated: bool) -> bool:
    asked_for = flags.on("use-fused-swiglu")
    turned_off = flags.on("no-bias-swiglu-fusion" if gated else "no-bias-gelu-fusion")
    return asked_for or not turned_off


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


def _latent(flags: _Flags) -> LatentSizes | None:
    if not flags.on("multi-latent-attention", "multi-head-latent-attention"):
        return None
    return LatentSizes(
        q_lora_rank=flags.number("q-lora-rank", 0) or None,
        kv_lora_rank=flags.number("kv-lora-rank", 32),
        qk_head_dim=flags.number("qk-head-dim", 128),
        qk_pos_emb_head_dim=flags.number("qk-pos-emb-head-dim", 64),
        v_head_dim=flags.number("v-head-dim", 128),
    )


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
