"""Step times and memory, against cases worked by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.planning.costs.cost import Cost, Params, PassCost, sequential
from nbpkg.results import display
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


PACKED, UNPADDED = "--reset-attention-mask", "--is-instruction-dataset --no-pad-to-seq-lengths"
EXPERTS = "--num-layers 2 --num-experts 16 --moe-grouped-gemm --moe-token-dispatcher-type alltoall"
DUALPIPE = "--schedules-method dualpipev"


@pytest.mark.parametrize(("flags", "share"), [(PACKED, 1), (UNPADDED, 1 / 8)])
def test_attention_stays_within_a_sample(tmp_path, flags, share):
    path, options = llama(tmp_path, flags), {"search": False, "hardware": INSTANT | {"tflops": 1}}
    short, full, unknown = (nbpkg.plan(path, sample_length=each, **options) for each in (512, 4096, None))
    flops = share * (32 * (LAYER - ATTENTION * 7 / 8) + HEAD)
    assert short.table.step_ms[0] == pytest.approx(flops / 1e9, rel=1e-3)
    assert full.table.step_ms[0] == pytest.approx((32 * LAYER + HEAD) / 1e9, rel=1e-3)
    assert short.table.mfu[0] == pytest.approx(1, rel=1e-3)
    assert short.table.peak_bytes[0] == full.table.peak_bytes[0]
    assert "samples of" not in repr(short)
    (finding,) = (each for each in unknown.verdict.findings if each.code == "sample_length")
    assert f"to {display.duration(full.table.step_ms[0])} with 4,096" in finding.text


@pytest.mark.parametrize(
    ("flags", "length", "message"), [("", 512, "packs"), (PACKED, 0, "1 or more"), (PACKED, 4097, "4,096")]
)
def test_a_sample_length_that_cannot_apply(tmp_path, flags, length, message):
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.plan(llama(tmp_path, flags), search=False, sample_length=length)


def test_a_pack_has_no_mask(stages):
    packed = stages(f"{PACKED} --attention-mask-type general --stage sft")
    assert packed.peak_bytes[0] == stages().peak_bytes[0]


def test_lora_has_no_weight_gradients(step_s):
    seconds = step_s({"tflops": 1}, "--lora-r 1 --lora-target-modules linear_qkv")
    assert seconds == pytest.approx(
        (32 * (4 * 4096 * LAYER_PARAMS + ATTENTION) + HEAD * 2 / 3) / 1e12, rel=1e-3
    )


def test_the_dispatcher_handles_a_slice_for_each_expert(step_s):
    few, many = (step_s({"launch_us": 1e6}, f"{EXPERTS} --num-experts {count}", ep=8) for count in (16, 32))
    assert many - few == pytest.approx(2 * 4 * 16)  # two sorts in each pass of two layers


@pytest.mark.parametrize(
    ("flags", "exposed"),
    [("", 4), ("--moe-alltoall-overlap-comm --moe-zero-memory level0", 2), ("--moe-fb-overlap", 0)],
)
def test_the_all_to_alls_that_overlap_hides(step_s, flags, exposed):
    hardware, flags = {"tflops": 1e-2, "overlap": 1}, f"{EXPERTS} {flags}"
    slow, fast = (step_s(hardware | {"node_gbps": gbps}, flags, ep=8) for gbps in (1, FREE))
    gradients = 2 * 4 * (2 * 4 * 4096**2 + 2 * 32000 * 4096)
    assert slow - fast == pytest.approx((2 * exposed * 2 * HIDDEN + gradients) * 7 / 8 / 1e9, rel=1e-3)


def test_level_1_frees_the_experts_fc1(stages):
    flags = f"{EXPERTS} --moe-alltoall-overlap-comm --moe-zero-memory"
    zero, one = (stages(f"{flags} level{level}", ep=8).activation_bytes[0] for level in (0, 1))
    assert zero - one == 2 * 2 * 2 * MLP_ACTIVATION  # layers, top-k, and the gate


def test_dualpipev_has_both_ends_on_the_first_stage(stages):
    found = stages(f"{DUALPIPE} --noop-layers 31", cards=4, pp=4, gbs=16)
    assert found.layers.tolist() == [7, 8, 8, 8]
    weights = [7 * LAYER_PARAMS + 2 * 32000 * 4096, *[8 * LAYER_PARAMS] * 3]
    assert (found.weights_bytes / 2).tolist() == pytest.approx(weights, rel=1e-3)
    assert found.activation_bytes[1] == pytest.approx(9 * 4 * (10 * HIDDEN + 3 * MLP_ACTIVATION), rel=0.025)


def test_recomputing_latent_attentions_up_projections(stages):
    flags = "--num-layers 2 --multi-latent-attention --q-lora-rank 1536 --mla-fa-without-pad"
    plain, lean = (stages(f"{flags} {more}").activation_bytes[0] for more in ("", "--recompute-mla-up-proj"))
    assert plain - lean == 2 * 4096 * 32 * (192 + 192 + 128) * 2


def test_the_error_in_time_is_that_of_similar_runs(tmp_path):
    def stated(flags="", **sizes):
        findings = nbpkg.plan(llama(tmp_path, flags, **sizes), search=False).verdict.findings
        return next(each.text for each in findings if each.code == "error").partition(" and ")[2]

    assert stated() == "10% in time."
    assert stated(EXPERTS, ep=8) == "17% in time."
    assert stated(f"{EXPERTS} --is-instruction-dataset", ep=8) == "43% in time."
    assert stated("--context-parallel-algo megatron_cp_algo", cp=4).startswith("25% in time. No published")


PASSES = st.builds(PassCost, st.integers(-99, 99), st.integers(0, 99), st.integers(0, 99))


@given(PASSES, PASSES, st.integers(1, 9))
def test_a_repeated_cost_equals_its_copies_in_sequence(forward, backward, count):
    cost = Cost(forward, backward, Params(8, 2, 1))
    assert cost.times(count) == sequential([cost] * count)
