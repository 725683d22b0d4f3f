"""Which layers of a pipeline's chunk are recomputed or swapped, as Megatron and MindSpeed choose them."""

from typing import NamedTuple

from nbpkg.planning.costs.options import Options
from nbpkg.planning.strategy import Strategy


class Treatment(NamedTuple):
    """What one layer does without until backward."""

    whole: bool = False  # it is checkpointed
    joined: bool = False  # it shares that checkpoint with the layer before
    swapped: bool = False  # what attention keeps goes to the host
    modules: tuple[str, ...] = ()  # of Megatron's --recompute-modules, with "activation" for any MLP's


def treatments(strategy: Strategy, options: Options, chunk: int) -> list[Treatment]:
    """Returns the treatment of each layer of a chunk."""
    virtual, count = chunk // strategy.pp, len(strategy.chunks[chunk])
    if strategy.recompute == "full" and not options.swaps_attention:
        return [Treatment(whole=True, joined=index % strategy.recompute_layers > 0) for index in range(count)]
    spared = options.spares_last_chunk and chunk == len(strategy.chunks) - 1
    return [
        _treatment(
            strategy, options, index * strategy.vpp + virtual if options.per_stage_priority else index, spared
        )
        for index in range(count)
    ]


def _treatment(strategy: Strategy, options: Options, priority: int, spared: bool) -> Treatment:
    among_the_first = priority < options.first_layers
    if options.swaps_attention and (among_the_first or strategy.recompute == "full"):
        return Treatment(swapped=True, modules=("mlp", "moe"))
    if strategy.recompute == "block" and among_the_first:
        return Treatment(whole=not spared)
    modules = list(options.recomputed_modules) if strategy.recompute == "selective" else []
    if 0 <= priority - options.first_layers < options.activation_layers:
        modules.append("activation")
    if 0 <= priority - options.first_layers < options.norm_layers:
        modules.append("layernorm")
    return Treatment(
        swapped=options.swaps_attention and strategy.recompute != "block", modules=tuple(modules)
    )
