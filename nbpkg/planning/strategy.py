"""One way to split a model and its batch over cards."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from nbpkg.errors import Error, check_count, suggest

RECOMPUTES = ("none", "selective", "full", "block")
_SIZES = ("tp", "cp", "ulysses", "vpp", "dp", "ep", "etp", "micro_batch", "micro_batches")
_MINDSPEED_ALGORITHMS = {"ring": "megatron_cp_algo", "ulysses": "ulysses_cp_algo", "hybrid": "hybrid_cp_algo"}
_MEGATRON_ALGORITHMS = {"ring": "p2p", "ulysses": "a2a", "hybrid": "a2a+p2p"}


class Group(NamedTuple):
    """A process group: `size` ranks that are `stride` apart."""

    size: int
    stride: int = 1

    @property
    def span(self) -> int:
        """The number of consecutive ranks that it extends over."""
        return self.size * self.stride


@dataclass(frozen=True)
class Strategy:
    """The parallel sizes, the batch and the recomputation of a run. Ranks are ordered as in Megatron.

    It validates only itself. `rules` says whether a given model and script can start with it.
    """

    layers: tuple[int, ...]  # of each pipeline stage, no-op layers included
    noop_layers: tuple[int, ...] = ()  # their numbers, from 0
    tp: int = 1
    cp: int = 1
    ulysses: int = 1  # the factor of `cp` that uses all-to-all; the rest is ring attention
    vpp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int = 1  # the expert tensor-parallel size
    tp_extends_ep: bool = False  # MindSpeed's --moe-tp-extend-ep: tensor-parallel ranks get whole experts too
    sp: bool = False
    micro_batch: int = 1
    micro_batches: int = 1
    recompute: str = "none"
    recompute_layers: int = 0  # under "full", how many share a checkpoint; under "block", how many have one
    distributed_optimizer: bool = False
    dualpipe: bool = False  # DualPipeV: `vpp` is 2, and the model's second half runs back to the first stage

    def __post_init__(self) -> None:
        for name in _SIZES:
            if type(size := getattr(self, name)) is not int or size < 1:  # a search makes thousands
                check_count(name, size)
        if self.recompute not in RECOMPUTES:
            raise Error(f"There is no recompute {self.recompute!r}. {suggest(self.recompute, RECOMPUTES)}")
        if (self.recompute in ("full", "block")) != (self.recompute_layers > 0):
            raise Error(f"Recompute {self.recompute!r} cannot be of {self.recompute_layers} layers.")
        if not self.layers or min(self.layers) < 0:
            raise Error(f"The stages cannot have {self.layers} layers.")
        if any(count % self.vpp for count in self.layers):
            raise Error(f"Stages of {self.layers} layers cannot each be split into {self.vpp} virtual ones.")
        if any(not 0 <= number < sum(self.layers) for number in self.noop_layers):
            raise Error(f"The no-op layers {self.noop_layers} are not among the {sum(self.layers)} layers.")
        if self.vpp > 1 and self.pp == 1:
            raise Error("Virtual stages need a pipeline of two stages or more.")
        if self.cp % self.ulysses:
            raise Error(f"A Ulysses degree of {self.ulysses} does not divide cp {self.cp}.")
        if self.sp and self.tp == 1:
            raise Error("Sequence parallelism needs tensor parallelism.")
        if self.cards_per_stage % (self.expert_group.size * self.etp):
            raise Error(
                f"The {self.cards_per_stage} cards of a stage cannot hold whole sets of experts at ep {self.ep}."
            )

    @property
    def pp(self) -> int:
        return len(self.layers)

    @property
    def cards_per_stage(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def devices(self) -> int:
        return self.cards_per_stage * self.pp

    @property
    def global_batch(self) -> int:
        return self.dp * self.micro_batch * self.micro_batches

    @property
    def cp_algorithm(self) -> str:
        if self.cp == 1:
            return "none"
        return {1: "ring", self.cp: "ulysses"}.get(self.ulysses, "hybrid")

    @property
    def ulysses_group(self) -> Group:
        return Group(self.ulysses, self.tp)

    @property
    def ring_group(self) -> Group:
        return Group(self.cp // self.ulysses, self.tp * self.ulysses)

    @cached_property
    def dp_group(self) -> Group:
        """The ranks with the same weights, which reduce their gradients and may shard their optimizer state."""
        return Group(self.dp * self.cp, self.tp)

    @cached_property
    def expert_group(self) -> Group:
        """The ranks over which one set of experts is distributed."""
        return Group(self.ep * self.tp if self.tp_extends_ep else self.ep, self.etp)

    @cached_property
    def expert_dp_group(self) -> Group:
        return Group(self.cards_per_stage // self.expert_group.span, self.expert_group.span)

    @property
    def pipeline_group(self) -> Group:
        return Group(self.pp, self.cards_per_stage)

    @property
    def embedding_group(self) -> Group:
        """A rank of the first stage and one of the last, which all-reduce the gradients of tied weights."""
        return Group(2, self.devices // 2)

    @cached_property
    def chunks(self) -> list[range]:
        """The layers of each model chunk (virtual stage). Chunk `n` is on stage `n % pp`."""
        counts = [count // self.vpp for count in self.layers] * self.vpp
        chunks = [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
        return chunks[: self.pp] + chunks[self.pp :][::-1] if self.dualpipe else chunks

    @property
    def has_even_stages(self) -> bool:
        """Whether all stages have the same even number of layers."""
        return len(set(self.layers)) == 1 and self.layers[0] % 2 == 0

    @property
    def last_chunk(self) -> int:
        """The chunk with the head."""
        return self.pp if self.dualpipe else self.pp * self.vpp - 1

    @property
    def real_layers(self) -> list[int]:
        """How many layers each stage has besides its no-op layers."""
        counts = list(self.layers)
        for index, chunk in enumerate(self.chunks if self.noop_layers else ()):
            counts[index % self.pp] -= sum(number in chunk for number in self.noop_layers)
        return counts

    def flags(self, mindspeed: bool) -> dict[str, str]:
        """Returns the flags that set it, named without their dashes. A switch's value is empty."""
        flags: dict[str, object] = {
            "tensor-model-parallel-size": self.tp,
            "pipeline-model-parallel-size": self.pp,
            **(self._context_flags(mindspeed) if self.cp > 1 else {}),
        }
        if self.ep > 1:
            flags["expert-model-parallel-size"] = self.ep
        if self.tp_extends_ep:
            flags["moe-tp-extend-ep"] = ""
        elif self.etp != self.tp:
            flags["expert-tensor-parallel-size"] = self.etp
        flags |= {"micro-batch-size": self.micro_batch, "global-batch-size": self.global_batch}
        if self.sp:
            flags["sequence-parallel"] = ""
        if self.distributed_optimizer:
            flags["use-distributed-optimizer"] = ""
        if self.recompute != "none":
            flags["recompute-granularity"] = "selective" if self.recompute == "selective" else "full"
        if self.recompute_layers > 0:
            flags["recompute-method"] = "uniform" if self.recompute == "full" else "block"
            flags["recompute-num-layers"] = self.recompute_layers
        return {name: str(value) for name, value in (flags | self._layer_flags(mindspeed)).items()}

    def _context_flags(self, mindspeed: bool) -> dict[str, object]:
        flags: dict[str, object] = {"context-parallel-size": self.cp}
        if mindspeed:
            flags["context-parallel-algo"] = _MINDSPEED_ALGORITHMS[self.cp_algorithm]
        else:
            flags["cp-comm-type"] = _MEGATRON_ALGORITHMS[self.cp_algorithm]
        if self.cp_algorithm == "hybrid" and mindspeed:
            flags["ulysses-degree-in-cp"] = self.ulysses
        elif self.cp_algorithm == "hybrid":
            flags["hierarchical-context-parallel-sizes"] = f"{self.ulysses} {self.ring_group.size}"
        return flags

    def _layer_flags(self, mindspeed: bool) -> dict[str, object]:
        flags: dict[str, object] = {}
        if len(set(self.layers)) == 1:
            if self.vpp > 1:
                flags["num-layers-per-virtual-pipeline-stage"] = self.layers[0] // self.vpp
        elif mindspeed:
            flags["num-layer-list"] = ",".join(map(str, self.layers))
        else:
            flags["decoder-first-pipeline-num-layers"] = self.layers[0]
            if self.pp > 2:  # Megatron wants one stage left for the remainder
                flags["decoder-last-pipeline-num-layers"] = self.layers[-1]
            if self.vpp > 1:
                flags["num-virtual-stages-per-pipeline-rank"] = self.vpp
        if self.noop_layers:
            flags["noop-layers"] = ",".join(map(str, self.noop_layers))
        return flags
