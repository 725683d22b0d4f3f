"""Start-up rules. Each verdict is that of a check in Megatron-LM 0.12 or in MindSpeed(-LLM)."""

from dataclasses import replace

import pytest

from nbpkg.planning import needs
from nbpkg.planning.inputs.flags import Flags, table
from nbpkg.planning.inputs.shell.text import UNKNOWN
from nbpkg.planning.rules import checkpoint_warning, environment_warning, start_up
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload

DENSE = Workload(
    layers=12,
    hidden=1536,
    ffn=4096,
    heads=24,
    groups=4,
    head_size=64,
    vocab=32000,
    seq_length=4096,
    positions=4096,
)
SPARSE = replace(DENSE, experts=8, expert_ffn=1024, sparse_layers=list(range(12)))
EXPERTS = "--num-experts 8 --moe-grouped-gemm --moe-permutation-async-comm"
OVERLAP = f"{EXPERTS} --moe-alltoall-overlap-comm --moe-zero-memory level0 --moe-token-dispatcher-type"
MINDSPEED = "--use-fused-rmsnorm"


def parsed(line):
    pairs = [part.strip().partition(" ") for part in line.split("--")[1:]]
    return Flags({name: value for name, _, value in pairs})


def start(line="", model=DENSE, layers=(12,), searched=True, old=False, **sizes):
    flags, strategy = parsed(line), Strategy(layers, **sizes)
    return start_up(flags.with_strategy(strategy.flags(flags.mindspeed)), strategy, model, searched, old)


def test_every_need_in_the_table_can_be_read():
    for row in table().values():
        _, requirements = needs.parse(row.needs)
        assert all(need.reason for need in requirements)


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("", {}),
        ("", {"tp": 4, "sp": True, "cp": 2, "layers": (6, 6), "vpp": 3, "micro_batches": 4}),
        ("", {"layers": (2, 4, 4, 2)}),
        ("", {"model": SPARSE, "tp": 2, "etp": 2, "sp": True, "dp": 8, "ep": 8}),
        (MINDSPEED, {"layers": (1, 5, 4, 2)}),
        (MINDSPEED, {"tp": 4, "cp": 2, "ulysses": 2}),  # it repeats the key-value heads
        (f"{MINDSPEED} --mtp-num-layers 1", {"cp": 2}),
        ("--mtp-num-layers 0", {"cp": 2}),
        ("--first-k-dense-replace 3", {"model": SPARSE, "layers": (4, 4, 4)}),
        ("--sliding-window 4096", {"cp": 2}),
        ("--moe-zero-memory disable", {}),
        (f"{OVERLAP} alltoall", {"model": SPARSE, "tp": 2, "etp": 2, "sp": True, "dp": 2, "ep": 2}),
        (
            f"{OVERLAP} alltoall_seq",
            {"model": SPARSE, "tp": 2, "sp": True, "dp": 2, "ep": 2, "tp_extends_ep": True},
        ),
    ],
)
def test_valid_strategies_start_with_all_their_flags(line, sizes):
    assert start(line, **sizes) == ({}, [])


@pytest.mark.parametrize(
    ("line", "sizes", "rule"),
    [
        ("", {"tp": 8}, "key-value heads (4)"),
        ("", {"tp": 4, "model": replace(DENSE, ffn=4098)}, "MLP's width"),
        ("--padded-vocab-size 32001", {"tp": 2}, "padded vocabulary"),
        ("", {"cp": 3}, "sequence length (4,096) that 6 divides"),
        ("", {"tp": 4, "sp": True, "model": replace(DENSE, seq_length=4098)}, "Sequence parallelism"),
        ("--max-position-embeddings 2048", {}, "--max-position-embeddings"),
        (MINDSPEED, {"tp": 4, "cp": 4, "ulysses": 4}, "attention heads (24)"),
        ("", {"tp": 4, "cp": 2, "ulysses": 2}, "key-value heads"),
        (f"{MINDSPEED} --use-mcore-models", {"tp": 4, "cp": 2, "ulysses": 2, "old": True}, "key-value heads"),
        (MINDSPEED, {"cp": 2, "old": True}, "--use-mcore-models"),
        ("--transformer-impl local", {"cp": 2}, "Transformer Engine"),
        ("--mtp-num-layers 1", {"cp": 2}, "--mtp-num-layers needs cp = 1"),
        ("--sliding-window 1024", {"cp": 2}, "--sliding-window"),
        ("--no-pad-to-seq-lengths --is-instruction-dataset", {"cp": 8}, "a multiple of 8"),
        ("", {"dp": 2, "ep": 2}, "a model with experts"),
        ("", {"model": SPARSE, "dp": 3, "ep": 3}, "8 experts"),
        ("", {"model": SPARSE, "tp": 2, "etp": 2}, "sequence parallelism"),
        ("--moe-token-dispatcher-type alltoall_seq", {"model": SPARSE, "tp": 2, "sp": True}, "expert tp"),
        ("--fp16", {"model": SPARSE, "dp": 2, "ep": 2}, "--fp16 needs ep = 1"),
        (MINDSPEED + " --num-experts 8", {"model": SPARSE, "tp_extends_ep": True}, "--moe-grouped-gemm"),
        ("--first-k-dense-replace 3", {"model": SPARSE, "layers": (3, 3, 3, 3)}, "--first-k-dense-replace"),
        (
            "--moe-router-load-balancing-type group_limited_greedy --topk-group 2",
            {"model": SPARSE, "dp": 2, "ep": 2},
            "group top-k",
        ),
        ("--use-torch-fsdp2", {"layers": (6, 6)}, "--use-torch-fsdp2 needs pp = 1"),
        ("--use-torch-fsdp2", {"distributed_optimizer": True}, "cannot go with --use-distributed-optimizer"),
        ("", {"layers": (6, 6), "vpp": 2, "micro_batches": 3}, "micro-batches (3)"),
        ("", {"layers": (2, 3, 4, 3)}, "first and the last"),
        ("", {"layers": (7, 7), "noop_layers": (0, 13)}, "MindSpeed"),
        (MINDSPEED, {"layers": (4, 8), "vpp": 2, "micro_batches": 2}, "--num-layer-list"),
        ("", {"layers": (6, 6), "recompute": "full", "recompute_layers": 4}, "Uniform recompute"),
        ("--rampup-batch-size 16 8 1000", {"dp": 16}, "--rampup-batch-size"),
    ],
)
def test_each_invalid_strategy_breaks_one_rule(line, sizes, rule):
    [broken] = start(line, **sizes).broken
    assert rule in broken


@pytest.mark.parametrize(
    ("line", "sizes", "dropped"),
    [
        ("--use-mc2", {}, {"use-mc2": "needs tp > 1"}),
        ("--use-ascend-mc2", {"tp": 2}, {"use-ascend-mc2": "needs sequence parallelism"}),
        (
            "--swap-optimizer-times 8 --swap-optimizer",
            {},
            {
                "swap-optimizer": "needs --use-distributed-optimizer",
                "swap-optimizer-times": "needs --swap-optimizer",
            },
        ),
        (
            f"{OVERLAP} alltoall",
            {"model": SPARSE},
            {
                "moe-alltoall-overlap-comm": "needs ep > 1",
                "moe-zero-memory": "needs --moe-alltoall-overlap-comm or --moe-fb-overlap",
            },
        ),
        ("--cp-window-size 2", {"cp": 2}, {"cp-window-size": "needs a ring of two or more whole windows"}),
        ("--tp-2d", {"tp": 4}, {"tp-2d": "needs the script's own layout"}),
        (f"--tp-comm-overlap {UNKNOWN}", {}, {"tp-comm-overlap": "needs sequence parallelism"}),
    ],
)
def test_an_option_is_dropped_with_all_that_depends_on_it(line, sizes, dropped):
    assert start(line, **sizes) == (dropped, [])


@pytest.mark.parametrize(("dispatcher", "old"), [("alltoall_seq", False), ("alltoall", True)])
def test_the_sequential_dispatcher_overlaps_under_tp_only_if_that_extends_ep(dispatcher, old):
    sizes = {"model": SPARSE, "tp": 2, "sp": True, "dp": 2, "ep": 2, "old": old}
    assert "moe-alltoall-overlap-comm" in start(f"{OVERLAP} {dispatcher}", etp=2, **sizes).dropped
    assert start(f"{OVERLAP} {dispatcher}", tp_extends_ep=True, **sizes) == ({}, [])


def test_a_scripts_own_strategy_loses_only_what_the_framework_ignores():
    assert start("--swap-optimizer --use-cp-send-recv-overlap", searched=False) == (
        {"use-cp-send-recv-overlap": "needs ring attention"},
        ["--swap-optimizer needs --use-distributed-optimizer."],
    )


def test_a_scripts_own_strategy_is_not_held_to_a_rule_of_some_versions():
    assert start("--mtp-num-layers 1", cp=2, searched=False) == ({}, [])
    assert start(tp=8, searched=False) == ({}, [])


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        (f"{MINDSPEED} --load weights", True),
        (f"{MINDSPEED} --load {UNKNOWN}", True),
        ("--load weights --ckpt-format torch", True),
        ("--load weights", False),
        (f"{MINDSPEED} --load weights --ckpt-format torch_dist", False),
        ("--load weights --enable-hf2mg-convert", False),
        (MINDSPEED, False),
    ],
)
def test_only_a_checkpoint_in_torch_format_depends_on_the_layout(line, warns):
    assert bool(checkpoint_warning(parsed(line), Strategy((12,)), Strategy((6, 6)))) is warns


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        ({"tp": 2, "etp": 2}, "tied to tp 1."),
        ({"vpp": 2}, "tied to vpp 1."),
        ({"ep": 2}, "tied to ep 1."),
        ({"layers": (5, 7)}, "tied to stages of equal length."),
        ({"distributed_optimizer": True}, "--no-load-optim"),
    ],
)
def test_the_warning_names_what_changed(change, tied):
    own = Strategy((6, 6), dp=2)
    assert tied in checkpoint_warning(parsed(f"{MINDSPEED} --load weights"), own, replace(own, **change))


def test_weights_are_not_tied_to_the_batch_or_to_context_parallelism():
    other = Strategy((12,), cp=2, dp=4, micro_batch=2, recompute="selective", distributed_optimizer=True)
    assert not checkpoint_warning(parsed(f"{MINDSPEED} --load weights --finetune"), Strategy((12,)), other)


def test_tensor_and_context_parallelism_need_cuda_device_max_connections():
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    assert name in environment_warning(parsed(""), Strategy((12,), tp=2), {})
    assert name in environment_warning(parsed(""), Strategy((12,), cp=2), {name: "8"})
    assert not environment_warning(parsed(""), Strategy((12,), tp=2), {name: "1"})
    assert not environment_warning(parsed(""), Strategy((6, 6), dp=2), {})
    assert not environment_warning(parsed("--use-torch-fsdp2"), Strategy((12,), tp=2), {})
