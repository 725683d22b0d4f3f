"""The model to train and the kernels that it uses, as read from a script or a config."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from nbpkg.errors import Error, check_count, suggest
from nbpkg.runtime.dtypes import dtype_name

DTYPE_FLAGS = {"float32": {}, "bfloat16": {"bf16": ""}, "float16": {"fp16": ""}}
_LIMITS = {
    "layers": 1024,
    "hidden": 2**17,
    "ffn": 2**20,
    "heads": 2**12,
    "groups": 2**12,
    "head_size": 2**12,
    "vocab": 2**22,
    "seq_length": 2**22,
    "positions": 2**26,
}


class LatentSizes(TypedDict):
    """The sizes of multi-latent attention, under Megatron's names."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int


class Lora(TypedDict):
    """Low-rank adapters. Every other weight is frozen."""

    rank: int
    targets: list[str]  # the names of linear layers, such as "linear_qkv"


@dataclass
class Workload:
    """A GPT in Megatron's terms. Every field is a plain value, so that it can be sent as JSON."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    groups: int  # the number of key-value heads
    head_size: int
    vocab: int
    seq_length: int
    positions: int
    vocab_multiple: int = 1
    learned_positions: bool = False
    tied: bool = False
    gated: bool = True
    rms_norm: bool = True
    qk_norm: bool = False
    post_norms: bool = False  # a second norm after attention and after the MLP, as in Gemma 2
    gelu: bool = False  # of a gated MLP, in place of SiLU
    rotary_share: float = 1.0  # the fraction of each head that is rotated
    window: int = 0  # the sliding window of `windowed_layers`
    windowed_layers: list[int] = field(default_factory=list)
    mtp_layers: int = 0  # of multi-token prediction
    lora: Lora | None = None
    biases: list[str] = field(default_factory=list)  # of "qkv", "proj" and "mlp"
    latent: LatentSizes | None = None
    sparse_layers: list[int] = field(default_factory=list)
    experts: int = 0
    top_k: int = 2
    expert_ffn: int = 0
    shared_ffn: int = 0
    shared_gate: bool = False
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    dtype: str = "bfloat16"
    flash: bool = True
    fused_norm: bool = True
    fused_activation: bool = True
    fused_rotary: bool = True
    softmax_in_fp32: bool = False
    fused_loss: bool = False  # Transformer Engine's, which works on the logits in place
    kernels: str = "torch"  # whose kernels run: "mindspeed", "transformer_engine" or "torch"
    legacy: bool = False  # Megatron's model from before megatron-core
    padded_head: int = 0  # the size to which latent attention's heads are padded
    capacity: float = (
        1.0  # the capacity factor: the tokens that experts get, as a multiple of those routed to them
    )

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            check_count(name, getattr(self, name))
            if getattr(self, name) > limit:
                raise Error(f"`{name}` is {getattr(self, name):,}, over the limit of {limit:,}.")
        if self.sparse_layers:
            for name in ("experts", "top_k", "expert_ffn"):
                check_count(name, getattr(self, name))
            if self.top_k > self.experts:
                raise Error(f"A token cannot go to {self.top_k} of {self.experts} experts.")
        if self.mtp_layers > 64:
            raise Error(f"{self.mtp_layers:,} layers of multi-token prediction are over the limit of 64.")
        if self.lora:
            check_count("LoRA's rank", self.lora["rank"])
        if self.heads % self.groups:
            raise Error(f"{self.heads} attention heads cannot be shared among {self.groups} key-value heads.")

    @property
    def shape(self) -> dict[str, int]:
        """The sizes that identify the model."""
        names = ["layers", "hidden", "ffn", "heads", "groups", "vocab", "gated", "tied"]
        names += ["experts", "expert_ffn", "shared_ffn"]
        return {name: int(getattr(self, name)) for name in names} | {
            "sparse_layers": len(self.sparse_layers),
            "mtp_layers": self.mtp_layers,
            "lora_rank": self.lora["rank"] if self.lora else 0,
        }

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def score_width(self) -> int:
        """The size of a head's queries and keys, as the attention kernel gets them."""
        if latent := self.latent:
            return self.padded_head or latent["qk_head_dim"] + latent["qk_pos_emb_head_dim"]
        return self.head_size

    @property
    def kinds(self) -> list[str]:
        """The kind of each layer: "sparse" if it has experts, and otherwise "dense"."""
        sparse = set(self.sparse_layers)
        return ["sparse" if index in sparse else "dense" for index in range(self.layers)]

    @property
    def distinct_kinds(self) -> list[str]:
        return list(dict.fromkeys(self.kinds))

    def with_dtype(self, dtype: Any) -> "Workload":
        """Returns it in `dtype`, or as it is if that is None. Megatron must be able to train in it."""
        name = dtype_name(dtype or self.dtype)
        if name not in DTYPE_FLAGS:
            raise Error(f"Megatron does not train in {name}. {suggest(name, DTYPE_FLAGS)}")
        return replace(self, dtype=name)

    def padded_vocab(self, tp: int) -> int:
        multiple = self.vocab_multiple * tp
        return math.ceil(self.vocab / multiple) * multiple

    def splits_over(self, tp: int) -> bool:
        """Returns whether `tp` divides every dimension that tensor parallelism shards."""
        widths = [self.groups, self.ffn, self.expert_ffn, self.shared_ffn]
        if latent := self.latent:  # Megatron shards both projections into the latent space
            widths += [latent["q_lora_rank"] or 0, latent["kv_lora_rank"] + latent["qk_pos_emb_head_dim"]]
        return all(width % tp == 0 for width in widths)

    def sp_choices(self, tp: int) -> list[bool]:
        """Returns the values of sequence parallelism that Megatron accepts with this `tp`."""
        if tp == 1:
            return [False]
        choices = [] if self.sparse_layers else [False]  # with tp > 1, experts need it
        return [*choices, True] if self.seq_length % tp == 0 else choices
