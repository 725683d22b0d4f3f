"""Which layers of each model chunk are recomputed or swapped to the host, as Megatron and MindSpeed choose them."""

from itertools import groupby
from typing import NamedTuple

from nbpkg.planning.costs.config import Options
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload


class Layer(NamedTuple):
    """A transformer layer, and how it saves activation memory."""

    kind: str  # "dense", "sparse" or "empty"
    windowed: bool = False
    checkpointed: bool = False
    swapped: bool = False  # attention's activations go to the host
    recomputed: tuple[str, ...] = ()  # Megatron's --recompute-modules, plus "activation" for that of any MLP


# A chunk's layers, run-length encoded. Each item is one layer, or those that share a checkpoint, with a repeat count.
ChunkLayout = tuple[tuple[tuple[Layer, ...], int], ...]


def chunk_layouts(
    workload: Workload, strategy: Strategy, options: Options, num_layers: int
) -> list[ChunkLayout]:
    """Returns the layers of each model chunk. `num_layers` is the value of --recompute-num-layers."""
    layers = [Layer(kind, index in workload.windowed_layers) for index, kind in enumerate(workload.kinds)]
    for number in strategy.empty_layers:
        layers.insert(number, Layer("empty"))
    is_uniform = strategy.recompute == "full" and not options.swap_attention
    per_checkpoint = strategy.recompute_layers if is_uniform else 1

    def configured(layer: Layer, chunk: int, index: int) -> Layer:
        priority = index * strategy.vpp + chunk // strategy.pp if options.layers_per_pp_rank else index
        is_selected = priority < num_layers or strategy.recompute == "full"
        if is_selected and options.swap_attention:
            return layer._replace(swapped=True, recomputed=("mlp", "moe"))
        if is_selected and strategy.recompute in ("full", "block"):
            is_exempt = options.recompute_in_advance and chunk == len(strategy.chunks) - 1
            return layer._replace(checkpointed=is_uniform or not is_exempt)
        modules = list(options.recompute_modules) if strategy.recompute == "selective" else []
        if 0 <= priority - num_layers < options.recompute_activation_layers:
            modules.append("activation")
        if 0 <= priority - num_layers < options.recompute_norm_layers:
            modules.append("layernorm")
        swapped = options.swap_attention and strategy.recompute != "block"
        return layer._replace(swapped=swapped, recomputed=tuple(modules))

    layouts = []
    for chunk, numbers in enumerate(strategy.chunks):
        own = tuple(configured(layers[number], chunk, index) for index, number in enumerate(numbers))
        groups = (own[start : start + per_checkpoint] for start in range(0, len(own), per_checkpoint))
        layouts.append(tuple((group, len(list(repeats))) for group, repeats in groupby(groups)))
    return layouts
