"""A typo is an error, an assumption is a finding, and a log outranks the simulation."""

import re

import pytest

import nbpkg
from nbpkg.planning.costs.hardware import find_card
from nbpkg.planning.inputs.recipe import read_recipe
from tests.planning.files import llama, script
from tests.planning.inputs.test_log import dump, memory, step
from tests.planning.test_verdict import verdict

GIB = 2**30
GPT2_LARGE = "--num-layers 36 --hidden-size 1280 --num-attention-heads 20 --vocab-file gpt2-vocab.json --fp16"
FOUR_LAYERS = "--num-layers 4"


def finding(plan, code):
    return next(each for each in plan.verdict.findings if each.code == code)


def with_log(path, text, **options):
    (log := path.with_name("train.log")).write_text(text)
    return nbpkg.plan(path, log=log, **{"search": False, **options})


def steps(ms, count=4):
    return "".join(step(number, ms) for number in range(1, count + 1))


@pytest.fixture
def gpt2_large(tmp_path):
    return script(tmp_path, GPT2_LARGE, cards=1, mbs=4, gbs=64, seq=1024)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--normalization RMSNorm –swiglu", "'–swiglu' on line 2 is not a flag"),
        ("--data-path a b —swiglu", "Type --swiglu"),
        ("--lr 1e-4 -swiglu", "Type --swiglu"),
        ("--save out swiglu", "Type --swiglu"),
        ("--normalization rmsnorm", "Did you mean 'RMSNorm'"),
        ("--position-embedding-type RoPE", "Did you mean 'rope'"),
        ("--cp-comm-type p2p ring", "cannot be 'ring'"),
        ("--train-iters 5e3", "must be an integer"),
        ("--lr 3e-4,", "must be a number"),
    ],
)
def test_a_typo_is_an_error(tmp_path, flags, message):
    with pytest.raises(nbpkg.Error, match=message):
        read_recipe(llama(tmp_path, flags))


def test_a_placeholder_for_a_path_is_no_typo(tmp_path):
    assert read_recipe(llama(tmp_path, "--save your model save ckpt path")).workload.gated


def test_a_vocab_file_alone_is_gpt2s(gpt2_large):
    assert read_recipe(gpt2_large).workload.vocab == 50257


def test_card_variants():
    with pytest.raises(nbpkg.Error, match="A2-376T-64G, A2-313T-64G, A2-280T-64G"):
        find_card("910B", {})
    assert find_card("ATLAS_800_A3_560T_128G_DIE", {})[1].tflops == 280
    assert find_card("Atlas A2", {})[1].tflops == 376 and find_card("a2_280t_32g_pcie", {})[1].memory_gib < 32


def test_a_run_that_fits_only_with_fused_attention(gpt2_large):
    """Megatron-LM#525 reports that this ran out of memory on a V100, with 30 GiB for tensors."""
    plan = nbpkg.plan(gpt2_large, search=False, memory_gib=30)
    searched = nbpkg.plan(gpt2_large, memory_gib=30)
    assert verdict(plan) == verdict(searched) == ("inconclusive", "fused_attention")
    assert finding(nbpkg.plan(gpt2_large, search=False, memory_gib=70), "fused_attention").level == "note"
    assert nbpkg.plan(gpt2_large, search=False, memory_gib=30, megatron="0.12").ok
    assert nbpkg.plan(gpt2_large, search=False, memory_gib=30, megatron="0.3").verdict.status == "fail"
    for implementation, status in {"local": "fail", "transformer_engine": "pass"}.items():
        text = dump(transformer_impl=implementation, use_flash_attn=False, fp16=True) + steps(9, count=1)
        assert with_log(gpt2_large, text, memory_gib=30).verdict.status == status


def test_a_guessed_release_that_decides_the_answer(tmp_path):
    path = llama(tmp_path, f"{FOUR_LAYERS} --o2-gradient", seq=32768)  # later releases ignore the flag
    old, new = (nbpkg.plan(path, search=False, megatron=each).table.peak_bytes[0] for each in ("0.8", "0.12"))
    plan = nbpkg.plan(path, search=False, memory_gib=min(old, new) / 0.949 / GIB)
    assert verdict(plan) == ("inconclusive", "release")


def test_experts_need_more_room_and_say_what_imbalance_fits(tmp_path):
    flags = f"{FOUR_LAYERS} --num-experts 8 --moe-token-dispatcher-type alltoall --ckpt-format torch"
    path = llama(tmp_path, flags, ep=8, seq=16384)
    limit = nbpkg.plan(path, search=False).table.peak_bytes[0] / 0.945
    plan = nbpkg.plan(path, search=False, memory_gib=limit / GIB)
    assert verdict(plan) == ("inconclusive", "only_just_fits")
    more = int(re.search(r"(\d+)% more", finding(plan, "even_routing").text)[1]) / 100
    padded = f"{flags} --moe-pad-expert-input-to-capacity --moe-expert-capacity-factor {1 + more}"
    peak = nbpkg.plan(llama(tmp_path, padded, ep=8, seq=16384), search=False).table.peak_bytes[0]
    assert peak == pytest.approx(limit, rel=0.005)


@pytest.mark.parametrize(
    "argument", [{"swiglu": False}, {"recompute_granularity": "full"}, {"num_experts": 8}]
)
def test_a_log_with_other_arguments_is_refused(tmp_path, argument):
    with pytest.raises(nbpkg.Error, match="another run"):
        with_log(llama(tmp_path, FOUR_LAYERS, gbs=64), dump(**argument) + steps(9))


def test_the_logged_peak_decides(tmp_path):
    path = llama(tmp_path, FOUR_LAYERS, gbs=64)
    row = nbpkg.plan(path, search=False).table.iloc[0]
    held, first, steady = row[["held_bytes", "first_step_peak_bytes", "peak_bytes"]] / 2**20

    def judged(limit_mib, *peaks, ending="", count=1):
        reports = [memory(0, number, held, peak) for number, peak in enumerate(peaks, 1)]
        text = steps(row.step_ms, count) + "".join(reports) + ending
        return verdict(with_log(path, text, memory_gib=limit_mib / 1024, megatron="0.8"))

    assert judged(1.06 * steady, first) == ("pass",)
    assert judged(1.06 * steady, first, ending="Killed") == ("inconclusive", "log_error")
    assert judged(1.06 * steady, 1.05 * first) == ("inconclusive", "only_just_fits")
    assert judged(0.99 * steady, first, 1.02 * steady) == ("fail", "log_over_limit")
    assert judged(0.99 * steady, min(first, 0.97 * steady), 0.98 * steady) == ("pass",)
    lower = min(first, 0.93 * steady)
    assert judged(0.94 * steady, lower)[0] == "fail"
    assert judged(0.94 * steady, lower, count=4) == ("inconclusive", "log_differs")


def test_steps_that_overflowed_are_compared_without_the_moments(gpt2_large):
    plan = nbpkg.plan(gpt2_large, search=False)
    moments = 8 * plan.meta["params"]
    held, peak = (plan.table[["held_bytes", "peak_bytes"]].iloc[0] - moments) / 2**20
    plan = with_log(gpt2_large, step(10, 9, skipped=10) + memory(0, 10, held, peak))
    assert plan.ok and plan.against_log.error[:2].tolist() == pytest.approx([0, 0], abs=1e-3)
    first_node = with_log(gpt2_large, dump(fp16=True, log_interval=10) + memory(0, 10, held, peak))
    assert first_node.ok and first_node.table.peak_bytes[0] > peak * 2**20 + 0.99 * moments


def test_a_gain_is_claimed_only_beyond_the_error_in_time(tmp_path):
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    path = llama(tmp_path, f"{FOUR_LAYERS} {recompute}", cards=2, tp=2, gbs=64)
    plan = nbpkg.plan(path)
    own_ms = plan.table.step_ms[plan.table.current].item()
    assert "as fast" in repr(with_log(path, steps(own_ms), search=True))
    for ms in (own_ms * 12 / 26, own_ms * 26 / 12):
        plan = with_log(path, steps(ms), search=True)
        assert verdict(plan) == ("inconclusive", "gain_unknown") and "as fast" not in repr(plan)
    close = nbpkg.plan(plan.write_script(tmp_path / "second.sh", 1))
    assert close.ok and "clearly faster" in close.verdict.headline and "as fast" not in repr(close)


def test_the_explorers_call_and_the_copy_of_a_row_that_does_not_fit(tmp_path):
    long = nbpkg.plan(llama(tmp_path, FOUR_LAYERS), search=False, memory_gib=1)
    explorer = long.explore()
    explorer.controls["row"].value = "0"
    assert "long.write_script(" in explorer.output.value
    with pytest.warns(UserWarning, match="may not fit"):
        long.write_script(tmp_path / "copy.sh")
