"""From the traced blocks of one setting to the chunks of a pipeline."""

from collections.abc import Iterable
from functools import cache
from itertools import groupby
from typing import NamedTuple

from nbpkg.planning.costs import experts
from nbpkg.planning.costs.attention import over_the_context
from nbpkg.planning.costs.part import Effort, Params, Part, in_turn
from nbpkg.planning.costs.profiled import ProfiledTimes
from nbpkg.planning.costs.recompute import Treatment
from nbpkg.planning.costs.setting import Setting
from nbpkg.planning.costs.timing import Timed, timed
from nbpkg.planning.tracing.traces import ShardTrace


class Layer(NamedTuple):
    """A layer in its place in a pipeline."""

    kind: str  # "dense", "sparse" or "empty"
    windowed: bool
    treatment: Treatment


class Repeated(NamedTuple):
    """Layers that share a checkpoint, or else one layer, and how many of their like follow each other."""

    layers: tuple[Layer, ...]
    repeats: int


def in_runs(layers: Iterable[Layer]) -> tuple[Repeated, ...]:
    checkpoints: list[tuple[Layer, ...]] = []
    for layer in layers:
        checkpoints.append((*checkpoints.pop(), layer) if layer.treatment.joined else (layer,))
    return tuple(Repeated(together, len(list(alike))) for together, alike in groupby(checkpoints))


class Blocks:
    """The costs of one setting's layers and chunks, each worked out once."""

    def __init__(self, setting: Setting, trace: ShardTrace, profile: ProfiledTimes | None) -> None:
        self.setting, self.trace, self._profile = setting, trace, profile
        self.chunk = cache(self._chunk)
        self.layer = cache(self._layer)
        self.largest_matrix = cache(self._largest_matrix)
        self._start = cache(self._one_start)
        self._together = cache(self._one_checkpoint)
        self._end = cache(self._one_end)

    @property
    def word_params(self) -> int:
        """The parameters in one card's share of the word embedding."""
        workload, tp = self.setting.workload, self.setting.shard.tp
        return workload.padded_vocab(tp) // tp * workload.hidden

    def _largest_matrix(self, first: bool, last: bool) -> int:
        """Returns the size of the largest trained matrix on a stage."""
        absent = {"embedding": not first, "head": not last}
        present = (block for name, block in self.trace.blocks.items() if not absent.get(name))
        return max((size for block in present for size in block.matrices), default=0)

    def _chunk(self, runs: tuple[Repeated, ...], first: bool, last: bool, alone: bool) -> Part:
        """Returns a chunk, with the model's `first` or `last` blocks. One that is `alone` has both on one card."""
        layers = [self._together(run.layers).times(run.repeats) for run in runs]
        return in_turn([self._start(first), *layers, self._end(last, alone)])

    def _one_start(self, first: bool) -> Part:
        hidden = self.setting.hidden_bytes
        return self._traced("embedding", "embedding")[0] if first else Part(Effort(hidden, hidden))

    def _one_checkpoint(self, layers: tuple[Layer, ...]) -> Part:
        part = in_turn([self.layer(layer) for layer in layers])
        return part.checkpointed(self.setting.hidden_bytes) if layers[0].treatment.whole else part

    def _one_end(self, last: bool, alone: bool) -> Part:
        if last:
            return self._ending(alone)
        # It frees its output once sent, and keeps the gradient that it receives until backward ends.
        hidden = self.setting.hidden_bytes
        return Part(Effort(-hidden), Effort(2 * hidden, 2 * hidden))

    def _traced(self, name: str, row: str, window: int = 0) -> tuple[Part, Timed]:
        setting, block = self.setting, self.trace.blocks[name]
        times = timed(block, row, setting, self.trace, self._profile, window)
        local_experts = setting.workload.experts // setting.experts.size
        part = Part(
            Effort(block.forward.net, block.forward.peak, times.ms[0]),
            Effort(block.backward.net, block.backward.peak, times.ms[1]),
            Params(block.params, block.expert_params * local_experts),
            Params(block.trained, block.expert_trained * local_experts),
            times.measured,
        )
        return part, times

    def _layer(self, layer: Layer) -> Part:
        setting, hidden = self.setting, self.setting.hidden_bytes
        if layer.kind == "empty":
            return Part()
        attention, mlp = self._attention(layer), self._mlp(layer)
        whole = attention.then(mlp)
        if layer.treatment.swapped:  # newer releases leave the norms' inputs on the card
            size = attention.forward.net - (0 if setting.options.old else hidden)
            copy_ms = setting.transfers.host_ms(size)
            whole = whole.dropping(size).slower(
                max(0, copy_ms - mlp.forward.ms), max(0, copy_ms - mlp.backward.ms)
            )
        return whole

    def _attention(self, layer: Layer) -> Part:
        workload, modules = self.setting.workload, layer.treatment.modules
        part, times = self._traced("attention", layer.kind, workload.window if layer.windowed else 0)
        part = over_the_context(part, self.setting, times.attention_ms)
        if "core_attn" in modules:  # without flash attention, the dry run has done this
            part = part.slower(0, times.attention_ms[0])
        return self._without_norm(part) if "layernorm" in modules else part

    def _mlp(self, layer: Layer) -> Part:
        setting, modules, sparse = self.setting, layer.treatment.modules, layer.kind == "sparse"
        part, _ = self._traced(layer.kind, layer.kind)
        if sparse:
            part = experts.dispatched(part, setting)
        if ("moe" if sparse else "mlp") in modules:
            part = part.checkpointed(setting.hidden_bytes).keeping(setting.hidden_bytes)  # the norm's output
        elif "activation" in modules or (sparse and "moe_act" in modules):
            size = (
                experts.activation_bytes(setting) if sparse else setting.sharded_bytes(setting.workload.ffn)
            )
            if not (sparse and setting.options.zero_memory):
                part = part.dropping(size, setting.transfers.memory_ms(5 * size))
        return self._without_norm(part) if "layernorm" in modules else part

    def _without_norm(self, part: Part) -> Part:
        hidden = self.setting.hidden_bytes
        return part.dropping(hidden, self.setting.transfers.memory_ms(4 * hidden))

    def _ending(self, alone: bool) -> Part:
        """Returns the head with its loss, after any layers that predict further tokens."""
        workload = self.setting.workload
        head = self._head()
        words = Params(self.word_params)
        ending = in_turn([self._prediction(head)] * workload.mtp_layers)
        if workload.mtp_layers and not alone:  # they need the embedding too
            ending = ending.then(Part(weights=words, trained=Params() if workload.lora else words))
        if workload.tied and (alone or workload.mtp_layers):
            head = head._replace(weights=Params(head.weights.dense - words.dense))
            if not workload.lora:  # the head's gradient waits for the embedding's
                waiting = words.dense * workload.element_bytes
                head = head._replace(
                    trained=head.weights, backward=head.backward._replace(net=head.backward.net + waiting)
                )
        return ending.then(head)

    def _head(self) -> Part:
        setting = self.setting
        part, _ = self._traced("head", "head")
        logits = setting.shard.tokens * self.word_params // setting.workload.hidden
        if setting.options.old:  # the largest logit is subtracted into another float32 copy
            freed = setting.workload.element_bytes if setting.options.frees_logits else 0
            part = part.with_scratch((4 - freed) * logits, 0)
        return part

    def _prediction(self, head: Part) -> Part:
        """Returns one depth of multi-token prediction: three norms, a projection, a layer, and a loss of its own."""
        setting, hidden = self.setting, self.setting.hidden_bytes
        workload = setting.workload
        layer = self.layer(Layer(workload.kinds[-1], False, Treatment()))
        if setting.options.recomputes_prediction:
            layer = layer.checkpointed(hidden)
        weights = Params(3 * workload.hidden + 2 * workload.hidden**2 // setting.shard.tp)
        share = weights.dense / self.word_params  # of the head's arithmetic
        projection = Part(weights=weights, trained=Params() if workload.lora else weights)
        projection = projection.keeping(4 * hidden).slower(share * head.forward.ms, share * head.backward.ms)
        return in_turn([projection, layer, head._replace(weights=Params(), trained=Params())])
