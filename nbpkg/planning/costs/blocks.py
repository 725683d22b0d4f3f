"""Which layers of a model chunk are recomputed or swapped to the host, and the cost of layers and chunks."""

from functools import cache
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from nbpkg.planning.costs.config import Options, RankConfig
from nbpkg.planning.costs.cost import Cost, Params, PassCost, sequential
from nbpkg.planning.costs.parallelism import routed_bytes, with_context_parallelism, with_expert_parallelism
from nbpkg.planning.costs.timing import ProfiledTimes, block_times, matmul_ms
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload


class Layer(NamedTuple):
    """A transformer layer, and how it saves activation memory."""

    kind: str  # "dense", "sparse" or "noop"
    windowed: bool = False
    checkpointed: bool = False
    swapped: bool = False  # attention's activations go to the host
    recomputed: tuple[str, ...] = ()  # Megatron's --recompute-modules, plus "activation" for that of any MLP


# A chunk's layers, run-length encoded. Each item is one layer, or those that share a checkpoint, with a repeat count.
ChunkLayout = tuple[tuple[tuple[Layer, ...], int], ...]


class Layout(NamedTuple):
    """A pipeline's layers. Most of its chunks and stages are alike, so each distinct one is listed once."""

    chunks: list[tuple[ChunkLayout, bool, bool]]  # each with whether it is the model's first, and its last
    stages: list[tuple[int, ...]]  # each as indices into `chunks`
    chunk_indices: np.ndarray  # into `chunks`, for each of `Strategy.chunks`
    stage_indices: list[int]


def pipeline_layout(workload: Workload, strategy: Strategy, options: Options, num_layers: int) -> Layout:
    """Returns each chunk's layers as Megatron and MindSpeed set them up. `num_layers` is --recompute-num-layers."""
    layers = [Layer(kind, index in workload.windowed_layers) for index, kind in enumerate(workload.kinds)]
    for number in strategy.noop_layers:
        layers.insert(number, Layer("noop"))
    is_uniform = strategy.recompute == "full" and not options.swap_attention
    per_checkpoint = strategy.recompute_layers if is_uniform else 1

    @cache
    def configured(layer: Layer, priority: int, is_last: bool) -> Layer:
        is_selected = priority < num_layers or strategy.recompute == "full"
        if is_selected and options.swap_attention:
            return layer._replace(swapped=True, recomputed=("mlp", "moe"))
        if is_selected and strategy.recompute in ("full", "block"):
            is_exempt = options.recompute_in_advance and is_last
            return layer._replace(checkpointed=is_uniform or not is_exempt)
        modules = list(options.recompute_modules) if strategy.recompute == "selective" else []
        if 0 <= priority - num_layers < options.recompute_activation_layers:
            modules.append("activation")
        if 0 <= priority - num_layers < options.recompute_norm_layers:
            modules.append("layernorm")
        swapped = options.swap_attention and strategy.recompute != "block"
        return layer._replace(swapped=swapped, recomputed=tuple(modules))

    chunks: dict[tuple[ChunkLayout, bool, bool], int] = {}
    stages: dict[tuple[int, ...], int] = {}
    indices, pp = [], strategy.pp
    for chunk, numbers in enumerate(strategy.chunks):
        priorities = count(chunk // pp, strategy.vpp) if options.layers_per_pp_rank else count()
        is_last = chunk == strategy.last_chunk
        own = tuple(configured(layers[number], next(priorities), is_last) for number in numbers)
        groups = (own[start : start + per_checkpoint] for start in range(0, len(own), per_checkpoint))
        layout = tuple((group, len(list(repeats))) for group, repeats in groupby(groups))
        indices.append(chunks.setdefault((layout, chunk == 0, is_last), len(chunks)))
    stage_indices = [stages.setdefault(tuple(indices[stage::pp]), len(stages)) for stage in range(pp)]
    return Layout([*chunks], [*stages], np.array(indices), stage_indices)


class BlockCosts:
    """The costs of layers and model chunks on one rank, cached for all the strategies that share its config."""

    def __init__(self, rank: RankConfig, profile: ProfiledTimes | None) -> None:
        self.rank, self._profile = rank, profile
        self.chunk = cache(self._chunk)
        self.layers = cache(self._layers)
        self.embedding, _ = self._traced("embedding", "embedding")
        self.post_process = cache(self._post_process)

    def _chunk(self, layout: ChunkLayout, first: bool, last: bool) -> Cost:
        """Returns the cost of a model chunk. The `first` one has the embedding, and the `last` one the head."""
        hidden = self.rank.hidden_bytes
        receive = Cost(PassCost(hidden, hidden))
        # The output is freed once it is sent. The gradient that is received stays until backward ends.
        send = Cost(PassCost(-hidden), PassCost(2 * hidden, 2 * hidden))
        layers = [self.layers(*group).times(repeats) for group, repeats in layout]
        start, end = self.embedding if first else receive, send
        if last:
            end = self.post_process(first or self.rank.options.dualpipe)
        return sequential([start, *layers, end])

    def _layers(self, *layers: Layer) -> Cost:
        """Returns the cost of one layer, or of several that share a checkpoint."""
        cost = sequential([self._layer(layer) for layer in layers])
        return cost.checkpointed(self.rank.hidden_bytes) if layers[0].checkpointed else cost

    def _traced(self, name: str, kind: str, window: int = 0) -> tuple[Cost, list[float]]:
        """Returns a block's cost as it was traced, and the time of flash attention's kernel in each pass."""
        block, experts = self.rank.trace.blocks[name], self.rank.local_experts
        total_ms, kernel_ms, measured = block_times(self.rank, self._profile, name, kind, window)
        forward = PassCost(block.forward.net, block.forward.peak, total_ms[0])
        backward = PassCost(block.backward.net, block.backward.peak, total_ms[1])
        total = block.params + experts * block.expert_params
        params = Params(total, block.trainable, experts * block.expert_trainable)
        return Cost(forward, backward, params, measured), kernel_ms

    def _layer(self, layer: Layer) -> Cost:
        if layer.kind == "noop":
            return Cost()
        rank, attention, mlp = self.rank, self._attention(layer), self._mlp(layer)
        if "layernorm" in layer.recomputed:
            norm_ms = rank.hardware.memory_ms(4 * rank.hidden_bytes)
            attention, mlp = (each.without_saved(rank.hidden_bytes, norm_ms) for each in (attention, mlp))
        cost = attention.then(mlp)
        if layer.swapped:  # newer releases leave the norms' inputs on the device
            size = attention.forward.net - (0 if rank.options.old else rank.hidden_bytes)
            copy_ms = rank.hardware.host_copy_ms(size)  # which overlaps with the MLP
            cost = cost.without_saved(size)
            cost = cost.with_time(max(0, copy_ms - mlp.forward.ms), max(0, copy_ms - mlp.backward.ms))
        return cost

    def _attention(self, layer: Layer) -> Cost:
        window = self.rank.workload.window if layer.windowed else 0
        cost, kernel_ms = self._traced("attention", layer.kind, window)
        cost = with_context_parallelism(cost, self.rank, kernel_ms)
        cost = self._with_latent_savings(cost)
        # Without flash attention, the dry run includes this recompute.
        return cost.with_time(0, kernel_ms[0]) if "core_attn" in layer.recomputed else cost

    def _with_latent_savings(self, cost: Cost) -> Cost:
        """Recomputes latent attention's queries, keys and values, and swaps its output, if the flags say so."""
        rank, workload = self.rank, self.rank.workload
        if not (latent := workload.latent):
            return cost
        query, value = workload.score_width, latent["v_head_dim"]
        if rank.options.recompute_up_projection:
            size = rank.sharded_bytes(workload.heads * (2 * query + value))
            weights = (latent["q_lora_rank"] or workload.hidden) * query
            weights += latent["kv_lora_rank"] * (latent["qk_head_dim"] + value)
            flops = 2 * rank.shape.tokens * weights * workload.heads / rank.shape.tp
            cost = cost.without_saved(size, matmul_ms(flops, rank) + rank.hardware.memory_ms(2 * size))
        if rank.options.swap_attention_output:
            cost = cost.without_saved(rank.sharded_bytes(workload.heads * value))
        return cost

    def _mlp(self, layer: Layer) -> Cost:
        rank, workload, modules = self.rank, self.rank.workload, layer.recomputed
        cost, _ = self._traced(layer.kind, layer.kind)
        name, activation, is_freed = "mlp", rank.sharded_bytes(workload.ffn), "activation" in modules
        if layer.kind == "sparse":
            cost = with_expert_parallelism(cost, rank)
            name, activation = "moe", routed_bytes(rank, workload.expert_ffn)
            is_freed = (is_freed or "moe_act" in modules) and not rank.options.moe_zero_memory
        if name in modules:
            return cost.checkpointed(rank.hidden_bytes).with_saved(rank.hidden_bytes)  # the norm's output
        return cost.without_saved(activation, rank.hardware.memory_ms(5 * activation)) if is_freed else cost

    def _post_process(self, has_embedding: bool) -> Cost:
        """Returns the cost of any multi-token prediction, then the head and the loss."""
        rank, workload = self.rank, self.rank.workload
        head, _ = self._traced("head", "head")
        if rank.options.old:  # the loss subtracts the largest logit into another float32 copy
            freed = workload.element_bytes if rank.options.mem_efficient_logits else 0
            head = head.with_workspace((4 - freed) * rank.shape.tokens * rank.local_vocab, 0)
        mtp, words = Cost(), self._weights(rank.word_embedding_params)
        if workload.mtp_layers:
            mtp = sequential([self._mtp_layer(head)] * workload.mtp_layers)
        if workload.mtp_layers and not has_embedding:  # it needs a copy of the embedding
            mtp = mtp.then(Cost(params=words))
        if workload.tied and (has_embedding or workload.mtp_layers):
            # The head has no weight of its own, and its gradient stays until the embedding's is added to it.
            net = head.backward.net + words.trainable * workload.element_bytes
            params = head.params.plus(words.times(-1))
            head = head._replace(params=params, backward=head.backward._replace(net=net))
        return mtp.then(head)

    def _mtp_layer(self, head: Cost) -> Cost:
        """Returns the cost of one depth of multi-token prediction: three norms, a projection, a layer and a loss."""
        rank, workload = self.rank, self.rank.workload
        layer = self.layers(Layer(workload.kinds[-1], checkpointed=rank.options.recompute_mtp_layer))
        params = self._weights(3 * workload.hidden + 2 * workload.hidden**2 // rank.shape.tp)
        fraction = params.total / rank.word_embedding_params  # of the head's FLOPs
        projection = Cost(params=params).with_saved(4 * rank.hidden_bytes)
        projection = projection.with_time(fraction * head.forward.ms, fraction * head.backward.ms)
        return sequential([projection, layer, head._replace(params=Params())])

    def _weights(self, count: int) -> Params:
        """Returns `count` dense parameters, which LoRA freezes."""
        return Params(count, 0 if self.rank.workload.lora else count)
