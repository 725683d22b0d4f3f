"""Step times and memory, against cases worked by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.planning.costs.cost import Cost, Params, PassCost, sequential
from tests.planning.files import llama

FREE = 1e12
EFFICIENCIES = {"efficiency": 1, "attention_efficiency": 1, "memory_efficiency": 1, "link_efficiency": 1}
INSTANT = EFFICIENCIES | dict.fromkeys(
    ["tflops", "memory_gbps", "node_gbps", "network_gbps", "host_gbps"], FREE
)
INSTANT |= {"latency_us": 1 / FREE, "launch_us": 1 / FREE, "overlap": 1 / FREE}

HIDDEN = 4096 * 4096 * 2  # bytes, for one sequence
MLP_ACTIVATION = 4096 * 11008 * 2
LAYER_PARAMS, PARAMS = 4 * 4096**2 + 3 * 4096 * 11008, 6_738_415_616
# Forward and backward of one sequence. Causal attention does half of 2 matmuls in forward, and of 5 in backward.
ATTENTION = 7 * 4096**3
LAYER, HEAD = 6 * 4096 * LAYER_PARAMS + ATTENTION, 6 * 4096 * 4096 * 32000


@pytest.fixture
def step_s(tmp_path):
    def step_s(hardware, flags="", cards=8, **sizes):
        plan = nbpkg.plan(llama(tmp_path, flags, cards, **sizes), search=False, hardware=INSTANT | hardware)
        return plan.table.step_ms[0] / 1e3

    return step_s


@pytest.fixture
def stages(tmp_path):
    def stages(flags="", cards=8, **sizes):
        return nbpkg.plan(
            llama(tmp_path, f"--ckpt-format torch {flags}", cards, **sizes), search=False
        ).stages

    return stages


def test_flops_alone(step_s, tmp_path):
    one_tflops = {"tflops": 1}
    assert step_s(one_tflops, gbs=16) == pytest.approx(2 * (32 * LAYER + HEAD) / 1e12, rel=1e-3)
    assert step_s(one_tflops, cp=4) == pytest.approx((32 * LAYER + HEAD) / 1e12, rel=1e-3)
    again = 32 * (2 * 4096 * LAYER_PARAMS + ATTENTION * 2 / 7)
    full = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    assert step_s(one_tflops, full) == pytest.approx((32 * LAYER + HEAD + again) / 1e12, rel=1e-3)
    # A window of a quarter leaves 7 of the 16 halves of the causal triangle's squares.
    windowed = 32 * (LAYER - ATTENTION * 9 / 16) + HEAD
    assert step_s(one_tflops, "--sliding-window 1024") == pytest.approx(windowed / 1e12, rel=1e-3)
    table = nbpkg.plan(llama(tmp_path), search=False, hardware=INSTANT | one_tflops).table
    assert table.mfu[0] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("flags", "bubble"), [("", 3), ("--num-layers-per-virtual-pipeline-stage 2", 3 / 4)])
def test_a_pipeline_waits_for_its_first_and_last_micro_batch(step_s, flags, bubble):
    seconds = step_s({"tflops": 1}, f"--vocab-size 1 {flags}", cards=4, pp=4, gbs=16)
    assert seconds == pytest.approx((16 + bubble) * 8 * LAYER / 1e12, rel=1e-3)


@pytest.mark.parametrize(("tp", "gbps"), [(8, 7), (2, 1)])
def test_a_group_in_a_mesh_has_one_link_to_each_peer(step_s, tp, gbps):
    # Half a layer gathers and scatters in each pass, and gathers its input again in backward. The ends add 5.
    volume = (32 * 10 + 5) * HIDDEN * (tp - 1) / tp
    seconds = step_s({"node_gbps": 7}, "--sequence-parallel", cards=tp, tp=tp, gbs=1)
    assert seconds == pytest.approx(volume / gbps / 1e9, rel=2e-3)


def test_mc2_hides_the_rest_of_the_collectives(step_s):
    hardware, sizes = {"node_gbps": 7000, "tflops": 1, "overlap": 1}, {"tp": 8, "gbs": 1}
    plain, fused = (
        step_s(hardware, f"--sequence-parallel {more}", **sizes) for more in ("", "--use-ascend-mc2")
    )
    assert plain - fused == pytest.approx((32 * 6 + 1) * HIDDEN * 7 / 8 / 7000e9, rel=0.01)


def test_gradients_between_nodes(step_s):
    slow_network = {"network_gbps": 1}
    each_way = 1 / 8 / 2 / 1e9  # a card carries an eighth, and half of that belongs to the other node
    assert step_s(slow_network, cards=16, gbs=16) == pytest.approx(2 * 4 * PARAMS * each_way, rel=1e-3)
    shared = step_s(slow_network, "--use-distributed-optimizer", cards=16, gbs=16)
    assert shared == pytest.approx((4 + 2) * PARAMS * each_way, rel=1e-3)


def test_the_exchanges_of_context_parallelism(step_s):
    def seconds(algorithm):
        flags = f"--context-parallel-algo {algorithm} --use-cp-send-recv-overlap"
        gradients = 2 * 4 * PARAMS * 3 / 4 / 3e9
        return step_s({"node_gbps": 7}, flags, cards=4, cp=4, gbs=1) - gradients

    share = HIDDEN / 4
    assert seconds("megatron_cp_algo") == pytest.approx(32 * 3 * (2 + 4) * share / 1e9, rel=1e-3)
    assert seconds("ulysses_cp_algo") == pytest.approx(32 * 8 * share * 3 / 4 / 3e9, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "gradient", "optimizer"),
    [
        ("", 4, 12),
        ("--reuse-fp32-param", 4, 10),
        ("--o2-optimizer", 4, 8),
        ("--use-distributed-optimizer --swap-optimizer", 4, 0),
        ("--grad-reduce-in-bf16", 2, 12),
    ],
)
def test_the_bytes_of_each_parameter(stages, flags, gradient, optimizer):
    stage = stages(flags, cards=1).iloc[0]
    assert (stage.gradients_bytes, stage.optimizer_bytes) == (gradient * PARAMS, optimizer * PARAMS)


@pytest.mark.parametrize(("flags", "gradient"), [("", 2), ("--accumulate-allreduce-grads-in-fp32", 4)])
def test_gradients_in_float16(tmp_path, flags, gradient):
    found = nbpkg.plan(llama(tmp_path, flags, cards=1), search=False, dtype="float16")
    assert found.stages.gradients_bytes[0] == gradient * PARAMS


@pytest.mark.parametrize(
    ("flags", "saved"),
    [
        ("--recompute-activation-function", 32 * MLP_ACTIVATION),
        ("--recompute-activation-function --recompute-activation-function-num-layers 5", 5 * MLP_ACTIVATION),
        ("--recompute-norm --recompute-norm-num-layers 3", 3 * 2 * HIDDEN),
        # A checkpointed layer keeps 1 of its 10 hidden states: the two before rotary are among them.
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 7",
            7 * (9 * HIDDEN + 3 * MLP_ACTIVATION),
        ),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 4",
            32 * (10 * HIDDEN + 3 * MLP_ACTIVATION) - 8 * HIDDEN,
        ),
    ],
)
def test_what_recompute_saves(stages, flags, saved):
    plain, lean = (stages(each).activation_bytes[0] for each in ("", flags))
    assert plain - lean == pytest.approx(saved, rel=0.025)


PASSES = st.builds(PassCost, st.integers(-99, 99), st.integers(0, 99), st.integers(0, 99))


@given(PASSES, PASSES, st.integers(1, 9))
def test_a_repeated_cost_equals_its_copies_in_sequence(forward, backward, count):
    cost = Cost(forward, backward, Params(8, 2, 1))
    assert cost.times(count) == sequential([cost] * count)
