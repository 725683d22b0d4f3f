"""Builds the cost of layers and model chunks from the traced blocks."""

from functools import cache

from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Cost, Params, PassCost, sequential
from nbpkg.planning.costs.parallelism import routed_bytes, with_context_parallelism, with_expert_parallelism
from nbpkg.planning.costs.recompute import ChunkLayout, Layer
from nbpkg.planning.costs.timing import ProfiledTimes, block_times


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
        return sequential(
            [self.embedding if first else receive, *layers, self.post_process(first) if last else send]
        )

    def _layers(self, *layers: Layer) -> Cost:
        """Returns the cost of one layer, or of several that share a checkpoint."""
        cost = sequential([self._layer(layer) for layer in layers])
        return cost.checkpointed(self.rank.hidden_bytes) if layers[0].checkpointed else cost

    def _traced(self, name: str, kind: str, window: int = 0) -> tuple[Cost, list[float]]:
        """Returns a block's cost as it was traced, and the time of flash attention's kernel in each pass."""
        block, experts = self.rank.trace.blocks[name], self.rank.local_experts
        (forward_ms, backward_ms), kernel_ms, measured = block_times(
            self.rank, self._profile, name, kind, window
        )
        cost = Cost(
            PassCost(block.forward.net, block.forward.peak, forward_ms),
            PassCost(block.backward.net, block.backward.peak, backward_ms),
            Params(
                block.params + experts * block.expert_params,
                block.trainable,
                experts * block.expert_trainable,
            ),
            measured,
        )
        return cost, kernel_ms

    def _layer(self, layer: Layer) -> Cost:
        if layer.kind == "empty":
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
        cost, kernel_ms = self._traced(
            "attention", layer.kind, self.rank.workload.window if layer.windowed else 0
        )
        cost = with_context_parallelism(cost, self.rank, kernel_ms)
        # Without flash attention, the dry run includes this recompute.
        return cost.with_time(0, kernel_ms[0]) if "core_attn" in layer.recomputed else cost

    def _mlp(self, layer: Layer) -> Cost:
        rank, workload, modules = self.rank, self.rank.workload, layer.recomputed
        cost, _ = self._traced(layer.kind, layer.kind)
        if layer.kind == "sparse":
            cost, name = with_expert_parallelism(cost, rank), "moe"
            activation = routed_bytes(rank, workload.expert_ffn)
            frees_activation = (
                "activation" in modules or "moe_act" in modules
            ) and not rank.options.moe_zero_memory
        else:
            name, activation, frees_activation = (
                "mlp",
                rank.sharded_bytes(workload.ffn),
                "activation" in modules,
            )
        if name in modules:
            return cost.checkpointed(rank.hidden_bytes).with_saved(rank.hidden_bytes)  # the norm's output
        return (
            cost.without_saved(activation, rank.hardware.memory_ms(5 * activation))
            if frees_activation
            else cost
        )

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
            head = head._replace(
                params=head.params.plus(words.times(-1)), backward=head.backward._replace(net=net)
            )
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
