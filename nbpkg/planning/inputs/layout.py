"""The strategy that a script's own flags set."""

import re

from nbpkg.errors import Error
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.strategy import Strategy


def listed_numbers(flags: Flags, name: str) -> tuple[int, ...]:
    text = flags.text(name) or ""
    if not re.fullmatch(r"[\d, ]*", text):
        raise Error(f"--{name} must be numbers with commas between them, and is {text!r:.60}.")
    return tuple(map(int, re.findall(r"\d+", text)))


def own_strategy(flags: Flags, devices: int, global_batch: int, old: bool) -> Strategy:
    """Returns the strategy of a script on so many cards. If its sizes do not go together, the error says how."""
    tp, cp, pp, dp = parallel_sizes(flags, devices)
    micro_batch = flags.number("micro-batch-size")
    if not micro_batch or global_batch % (dp * micro_batch):
        raise Error(
            f"A global batch of {global_batch} is no multiple of dp {dp} × micro-batch {micro_batch}."
        )
    layers, empty_layers = _layers(flags, pp)
    sparse = flags.number("num-experts", 0) > 0
    extends = sparse and tp > 1 and flags.on("moe-tp-extend-ep")
    etp = flags.number("expert-tensor-parallel-size", tp) if sparse else tp
    recompute, recompute_layers = _recompute(flags)
    return Strategy(
        layers,
        empty_layers,
        tp=tp,
        cp=cp,
        ulysses=_ulysses(flags, cp, old),
        vpp=_virtual_stages(flags, layers),
        dp=dp,
        ep=flags.number("expert-model-parallel-size"),
        etp=1 if extends else etp,
        tp_extends_ep=extends,
        sp=tp > 1 and flags.on("sequence-parallel"),
        micro_batch=micro_batch,
        micro_batches=global_batch // (dp * micro_batch),
        recompute=recompute,
        recompute_layers=recompute_layers,
        distributed_optimizer=flags.on("use-distributed-optimizer"),
    )


def parallel_sizes(flags: Flags, devices: int) -> tuple[int, int, int, int]:
    """Returns tp, cp, pp and dp."""
    names = ("tensor-model-parallel-size", "context-parallel-size", "pipeline-model-parallel-size")
    tp, cp, pp = map(flags.number, names)
    if not tp * cp * pp or devices % (tp * cp * pp):
        raise Error(f"{devices} cards are no multiple of tp {tp} × cp {cp} × pp {pp}.")
    return tp, cp, pp, devices // (tp * cp * pp)


def _layers(flags: Flags, pp: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns how many layers each stage has, and which of them are empty."""
    total, empty = flags.number("num-layers"), tuple(sorted(set(listed_numbers(flags, "noop-layers"))))
    if listed := listed_numbers(flags, "num-layer-list"):
        if len(listed) != pp or sum(listed) != total:
            raise Error(f"--num-layer-list must have {pp} counts that add up to {total}.")
        return listed, empty
    if flags.on("account-for-embedding-in-pipeline-split"):  # it takes the place of a layer, as the loss may
        total, empty = total + 1, (0, *(number + 1 for number in empty))
    if flags.on("account-for-loss-in-pipeline-split"):
        total, empty = total + 1, (*empty, total)
    first, last = (
        (flags.number(name),) if flags.on(name) else ()
        for name in ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
    )
    rest, stages = total - sum(first + last), pp - len(first + last)
    if stages < 0 or rest < 0 or (rest % stages if stages else rest):
        raise Error(f"{rest} layers cannot be dealt out evenly to {max(stages, 0)} stages.")
    return first + (rest // max(stages, 1),) * stages + last, empty


def _virtual_stages(flags: Flags, layers: tuple[int, ...]) -> int:
    if each := flags.number("num-layers-per-virtual-pipeline-stage", 0):
        if layers[0] % each:
            raise Error(f"A stage of {layers[0]} layers cannot be cut into virtual ones of {each}.")
        return layers[0] // each
    return flags.number("num-virtual-stages-per-pipeline-rank", 1)


def _ulysses(flags: Flags, cp: int, old: bool) -> int:
    """Returns the factor of `cp` that exchanges heads."""
    if cp == 1:
        return 1
    if flags.mindspeed:
        by_default = "ulysses_cp_algo" if old else "megatron_cp_algo"
        algorithm = flags.text("context-parallel-algo") if flags.on("context-parallel-algo") else by_default
        if algorithm == "hybrid_cp_algo":
            return flags.number("ulysses-degree-in-cp")
        return cp if algorithm == "ulysses_cp_algo" else 1
    if flags.text("cp-comm-type") == "a2a+p2p":
        return (*listed_numbers(flags, "hierarchical-context-parallel-sizes"), 1)[0]
    return cp if flags.text("cp-comm-type") == "a2a" else 1


def _recompute(flags: Flags) -> tuple[str, int]:
    granularity = "selective" if flags.on("recompute-activations") else flags.text("recompute-granularity")
    if granularity in (None, "selective"):
        return granularity or "none", 0
    method = flags.text("recompute-method")
    if granularity != "full" or method not in ("uniform", "block"):
        raise Error("--recompute-granularity is selective, or full with --recompute-method uniform or block.")
    count = flags.number("recompute-num-layers")
    if method == "block":
        return ("block", count) if count else ("none", 0)
    return "full", count
