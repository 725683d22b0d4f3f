"""Whether a strategy can start, by the rules of Megatron 0.12 and of MindSpeed-LLM.

A script's own strategy may be meant for any version, so it is checked only against the rules that all of them have.
A searched strategy is checked against all the rules of the version that it is for.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nbpkg.planning import needs
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.needs import RunConfig
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload


class StartUp(NamedTuple):
    dropped: dict[str, str]  # why, by the flag as it was typed, without dashes
    broken: list[str]  # a sentence for each rule that stops the start


def start_up(
    flags: Flags, strategy: Strategy, workload: Workload, searched: bool = True, old: bool = False
) -> StartUp:
    """Returns the options that this strategy must drop, and the rules that it breaks.

    `flags` holds the strategy's flags. For a script's own strategy, pass `searched=False`: `dropped` then has only
    the flags that the framework itself ignores. `old` adds the rules of a MindSpeed-LLM on Megatron 0.8 or earlier.
    """
    run = RunConfig(flags, strategy, workload, searched, old)
    broken = _drop_unsupported(run)
    for rules in (_tensor_rules, _context_rules, _expert_rules, _pipeline_rules, _batch_rules, _ramp_rules):
        broken.extend(rules(run))
    dropped = {flags.typed[name]: why for name, why in run.dropped.items()}
    return StartUp(dropped, broken)


def _drop_unsupported(run: RunConfig) -> list[str]:
    """Drops options until all that are left have what they need. Returns what is wrong with those that must stay."""
    wanted = {name: needs.parse(cell) for name, cell in run.flags.needs().items()}
    while True:
        broken, dropped_before = [], len(run.dropped)
        for name, (essential, each) in wanted.items():
            if name in run.dropped:
                continue
            for need in each:
                if (need.mark == "~" and not run.searched) or need.is_met(run):
                    continue
                if not essential and (run.searched or need.mark == "?"):
                    run.dropped[name] = need.reason
                else:
                    broken.append(f"{run.flags.spelling(name)} {need.reason}.")
                break
        if len(run.dropped) == dropped_before:
            return broken


def _tensor_rules(run: RunConfig) -> Iterator[str]:
    model, tp = run.workload, run.strategy.tp
    if tp == 1 or run.has("unaligned-linear") or run.has("tp-2d"):
        return
    sizes = {"attention heads": model.heads, "shared experts' width": model.shared_ffn}
    shares_groups = tp % model.groups == 0 and not run.searched and not run.flags.mindspeed  # new in Megatron
    if model.groups != model.heads and not shares_groups:
        sizes["key-value heads"] = model.groups
    if len(model.sparse_layers) < model.layers:
        sizes["MLP's width"] = model.ffn
    if run.has("padded-vocab-size"):
        sizes["padded vocabulary"] = run.flags.number("padded-vocab-size")
    if model.latent and run.searched and not run.flags.mindspeed:  # MindSpeed keeps these projections whole
        sizes["queries' latent width"] = model.latent["q_lora_rank"] or 0
        sizes["keys' latent width"] = model.latent["kv_lora_rank"] + model.latent["qk_pos_emb_head_dim"]
    for what, size in sizes.items():
        if size % tp:
            yield f"tp {tp} must divide the {what} ({size:,})."


def _context_rules(run: RunConfig) -> Iterator[str]:
    flags, strategy, model = run.flags, run.strategy, run.workload
    if strategy.cp == 1:
        return
    tp, ulysses = strategy.tp, strategy.ulysses
    if ulysses > 1 and model.heads % (tp * ulysses) and not run.has("tp-2d"):
        yield f"tp {tp} × Ulysses degree {ulysses} must divide the attention heads ({model.heads})."
    elif ulysses > 1 and model.groups % (tp * ulysses) and run.searched:
        repeats_heads = run.has("kv-head-repeat-before-uly-alltoall") if run.old else flags.mindspeed
        if not repeats_heads or model.groups > tp * ulysses:
            yield f"tp {tp} × Ulysses degree {ulysses} must divide the key-value heads ({model.groups})."
    lacks_window = model.kernels == "mindspeed" or strategy.cp_algorithm != "ulysses"
    # A window that --sliding-window sets is checked by that flag's needs.
    if 0 < model.window < model.seq_length and lacks_window and not run.has("sliding-window"):
        yield "This context parallelism does not support a sliding window."
    if not flags.mindspeed:
        is_local = flags.text("transformer-impl") == "local"
        if is_local or flags.text("attention-backend") in ("local", "unfused"):
            yield "Context parallelism needs Transformer Engine's flash or fused attention."
    elif run.searched and run.old and not run.has("use-mcore-models"):
        yield "Context parallelism needs --use-mcore-models."


def _expert_rules(run: RunConfig) -> Iterator[str]:
    strategy, model = run.strategy, run.workload
    if not model.experts:
        if strategy.ep > 1:
            yield "Expert parallelism needs a model with experts."
        return
    if "mlp" in model.biases and (run.flags.mindspeed or run.searched):  # newer Megatron accepts biases
        yield "Experts need --disable-bias-linear."
    if model.experts % strategy.expert_group.size:
        yield f"The {model.experts} experts cannot be divided evenly among {strategy.expert_group.size} cards."
    if model.expert_ffn % strategy.etp:
        yield f"Expert tp {strategy.etp} must divide the experts' width ({model.expert_ffn:,})."
    if strategy.tp > 1 and not strategy.sp and (run.searched or strategy.ep > 1):
        yield "Experts need sequence parallelism when tp > 1."
    etp_differs = strategy.etp != strategy.tp and not strategy.tp_extends_ep
    if etp_differs and run.flags.text("moe-token-dispatcher-type") == "alltoall_seq":
        yield "The alltoall_seq dispatcher needs an expert tp equal to tp."
    elif etp_differs and run.searched and run.old:
        yield "Megatron 0.8 and earlier need an expert tp equal to tp."


def _pipeline_rules(run: RunConfig) -> Iterator[str]:
    strategy = run.strategy
    if run.has("pipeline-model-parallel-layout") or run.has("pipeline-num-transformer-layers"):
        return
    batches, pp = strategy.micro_batches, strategy.pp
    if strategy.vpp > 1 and batches % pp and not run.has("microbatch-group-size-per-virtual-pipeline-stage"):
        yield f"Virtual stages need a number of micro-batches ({batches}) that pp {pp} divides."
    yield from _mindspeed_stage_rules(run) if run.flags.mindspeed else _megatron_stage_rules(run)
    if not run.searched:
        return
    if min(strategy.layers) == 0:
        yield "Every pipeline stage needs a layer."
    shared = strategy.recompute_layers
    if strategy.recompute == "full" and any(count // strategy.vpp % shared for count in strategy.layers):
        yield f"Uniform recompute of {shared} layers at a time must divide the layers of every (virtual) stage."


def _mindspeed_stage_rules(run: RunConfig) -> Iterator[str]:
    strategy = run.strategy
    if run.has("num-layer-list"):
        if strategy.pp == 1:
            yield "--num-layer-list needs pp > 1."
        if strategy.vpp > 1:
            yield "--num-layer-list cannot be combined with virtual stages."
        if strategy.noop_layers and run.searched:
            yield "--num-layer-list is ignored with --noop-layers."
    if strategy.noop_layers and run.workload.lora and run.searched:
        noop = set(strategy.noop_layers)
        if any(noop.issuperset(chunk) for chunk in strategy.chunks):
            yield "LoRA needs a layer that is not a no-op in every (virtual) stage."


def _megatron_stage_rules(run: RunConfig) -> Iterator[str]:
    strategy = run.strategy
    if run.has("noop-layers"):
        yield "No-op layers need MindSpeed."
    if len(set(strategy.layers[1:-1])) > 1:
        yield "Only the first and the last pipeline stage may differ from the others in their layers."
    sets_both = run.has("decoder-first-pipeline-num-layers") and run.has("decoder-last-pipeline-num-layers")
    if strategy.pp == 2 and sets_both and run.searched:  # 0.12 divides by the number of stages between them
        yield "With pp 2, the layers of only one stage may be set."


def _batch_rules(run: RunConfig) -> Iterator[str]:
    flags, strategy, length = run.flags, run.strategy, run.workload.seq_length
    # Ring attention gives each rank two pieces of a sequence, to balance the causal mask.
    splits_in_two = strategy.cp > 1 and (run.searched or strategy.cp_algorithm != "ulysses")
    over_context = 2 * strategy.cp if splits_in_two else strategy.cp
    over_tensor = strategy.cp * strategy.tp if strategy.sp else 1
    if length % over_context:
        yield f"cp {strategy.cp} needs a sequence length ({length:,}) that {over_context} divides."
    elif length % over_tensor:
        yield f"Sequence parallelism needs a sequence length ({length:,}) that tp × cp ({over_tensor}) divides."
    if flags.number("max-position-embeddings", length) < length:
        yield f"--max-position-embeddings must be at least the sequence length ({length:,})."
    if not run.searched:
        return
    pads_each_batch = run.has("no-pad-to-seq-lengths") or run.has("variable-seq-lengths")
    if pads_each_batch and run.has("is-instruction-dataset"):
        multiple = flags.number("pad-to-multiple-of")
        if multiple % over_context or multiple % over_tensor:
            yield f"Sequences padded to a multiple of {multiple} cannot be split by this tp and cp."


def _ramp_rules(run: RunConfig) -> Iterator[str]:
    if not run.has("rampup-batch-size"):
        return
    strategy = run.strategy
    step = strategy.dp * strategy.micro_batch * (strategy.pp if strategy.vpp > 1 else 1)
    if any(int(word) % step for word in run.flags.words("rampup-batch-size")[:2] if word.isdecimal()):
        yield f"Each batch of --rampup-batch-size must be a multiple of {step} with this strategy."


def checkpoint_warning(flags: Flags, own: Strategy, other: Strategy) -> str:
    """Returns why a checkpoint that the script loads under `own` would not load under `other`, or ""."""
    if not any(map(flags.in_effect, ("load", "pretrained-checkpoint", "lora-load"))):
        return ""
    if flags.in_effect("enable-hf2mg-convert"):  # it is converted at each start
        return ""
    is_resharded = flags.text("ckpt-format") != "torch" or flags.in_effect("use-dist-ckpt")
    if is_resharded and not flags.in_effect("use-legacy-models"):
        return ""
    before, after = _checkpoint_layout(flags, own), _checkpoint_layout(flags, other)
    if changed := [part for part, new in zip(before, after, strict=True) if part != new]:
        return (
            f"A checkpoint that the script loads is in torch format, and tied to {', '.join(changed)}. "
            "Convert it first."
        )
    resumes_optimizer = not (flags.in_effect("finetune") or flags.in_effect("no-load-optim"))
    if resumes_optimizer and own.distributed_optimizer != other.distributed_optimizer:
        return (
            "A checkpoint's optimizer state in torch format is tied to --use-distributed-optimizer. "
            "Load it with --no-load-optim."
        )
    return ""


def _checkpoint_layout(flags: Flags, strategy: Strategy) -> list[str]:
    is_even = len(set(strategy.layers)) == 1
    split = "stages of equal length" if is_even else f"stages of {'+'.join(map(str, strategy.layers))} layers"
    if strategy.noop_layers:
        split += f" with no-op layers {'+'.join(map(str, strategy.noop_layers))}"
    experts = f"ep {strategy.ep}"
    if strategy.tp_extends_ep:
        experts += " extended by tp"
    elif strategy.etp != strategy.tp and flags.in_effect("num-experts"):
        experts += f" with expert tp {strategy.etp}"
    return [f"tp {strategy.tp}", f"pp {strategy.pp}", f"vpp {strategy.vpp}", experts, split]


def environment_warning(flags: Flags, strategy: Strategy, variables: Mapping[str, str]) -> str:
    """Returns what this strategy needs in the environment, beyond the exported `variables`, or ""."""
    if strategy.tp == 1 and strategy.cp == 1:
        return ""
    fsdp = ("use-torch-fsdp2", "use-custom-fsdp", "use-megatron-fsdp")
    exempt = (*fsdp, "overlap-moe-expert-parallel-comm")
    if variables.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1" or any(map(flags.in_effect, exempt)):
        return ""
    return "With tp > 1 or cp > 1, Megatron needs `export CUDA_DEVICE_MAX_CONNECTIONS=1`, which the script lacks."
