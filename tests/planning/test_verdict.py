"""A plan claims only what it knows."""

import json
from pathlib import Path

import pytest

import nbpkg
from nbpkg.cli import main
from nbpkg.planning.inputs.flags import table
from tests.planning.files import LLAMA_SHAPE, SIZES_OF_7B, llama, script
from tests.results.test_store import SAMPLES

SPLIT = "--sequence-parallel --use-distributed-optimizer"


def verdict(plan):
    """Returns the status, and the codes that decide it."""
    found = plan.verdict
    return found.status, *(each.code for each in found.findings if each.level in ("fail", "inconclusive"))


def warnings_of(plan):
    return {each.code: each for each in plan.verdict.findings if each.level == "warning"}


def as_version_3(result, folder):
    """Returns a result as the release before findings and codes saved it."""
    path = result.save(folder / "old.json")
    document = json.loads(path.read_text()) | {"format_version": 3}
    del document["tables"]["codes"], document["tables"]["findings"]
    path.write_text(json.dumps(document))
    return nbpkg.load(path)


def test_out_of_memory_in_the_second_step(tmp_path):
    path = llama(tmp_path, SPLIT, pp=2)
    held, first, steady = (
        nbpkg.plan(path, search=False).table.iloc[0][["held_bytes", "first_step_peak_bytes", "peak_bytes"]]
        / 2**30
    )
    assert steady - first == pytest.approx(8 * 6.738e9 / 8 / 2**30, rel=0.01)  # a card's share of the moments
    limits = {
        steady * 1.1: ("pass",),
        steady * 1.01: ("inconclusive", "only_just_fits"),
        steady * 0.99: ("inconclusive", "just_over"),
        first * 1.01: ("fail", "second_step"),
        held * 0.9: ("fail", "does_not_fit"),
    }
    for limit, expected in limits.items():
        assert verdict(nbpkg.plan(path, search=False, memory_gib=limit)) == expected


def test_a_search_passes_if_some_strategy_has_room_and_warns_of_the_scripts_own(tmp_path):
    path = llama(tmp_path, "--num-layers 4", cards=2, gbs=2)
    table = nbpkg.plan(path).table
    own, smallest = table.peak_bytes[table.current].item() / 2**30, table.peak_bytes.min() / 2**30
    plan = nbpkg.plan(path, memory_gib=own * 0.6)
    assert verdict(plan) == ("pass",) and "after a change" in plan.verdict.headline
    assert warnings_of(plan).keys() & {"does_not_fit", "second_step"}
    assert verdict(nbpkg.plan(path, memory_gib=smallest * 1.01)) == ("inconclusive", "only_just_fits")
    assert nbpkg.plan(path, memory_gib=smallest * 0.9).verdict.status == "fail"


@pytest.mark.parametrize("memory_gib", [1, 1000])
@pytest.mark.parametrize(
    "flags",
    [
        "--use-torch-fsdp2",
        "--data-parallel-sharding-strategy optim_grads_params",
        "--qlora",
        "--stage dpo",
        "--hybrid-attention-ratio 0.1",
        "--a-flag-of-next-year",
    ],
)
def test_an_unmodelled_option_is_inconclusive(tmp_path, flags, memory_gib):
    plan = nbpkg.plan(llama(tmp_path, flags), search=False, memory_gib=memory_gib)
    assert verdict(plan) == ("inconclusive", "not_modelled") and not plan.table.fits.any()
    assert (
        plan.verdict.headline.startswith("Cannot tell") and flags.split()[0] in plan.verdict.findings[0].text
    )


def test_sequences_of_unknown_length(tmp_path):
    path = llama(tmp_path, "--no-pad-to-seq-lengths --sequence-parallel", tp=8, mbs=8, seq=32768)
    assert verdict(nbpkg.plan(path, search=False)) == ("inconclusive", "lengths_vary")


def test_every_flag_that_is_called_modelled_is_read():
    package = Path(nbpkg.__file__).parent / "planning"
    source = "".join(path.read_text() for path in [package / "megatron.py", *package.glob("*/*.py")])
    names = {row.name.partition("=")[0] for row in table().values() if row.cost == "modelled"}
    unread = {
        name
        for name in names
        if f'"{name.removesuffix("-num-layers")}"' not in source and f'"{name}"' not in source
    }
    assert unread == {"spec"}  # each plain one is a model that the other flags describe


def test_a_script_that_cannot_start(tmp_path):
    plan = nbpkg.plan(llama(tmp_path, "--swap-optimizer", tp=8), search=False)
    assert "cannot start: --swap-optimizer needs --use-distributed-optimizer" in repr(plan)
    assert verdict(plan) == verdict(as_version_3(plan, tmp_path)) == ("fail", "cannot_start")
    plan.table["reason"] = "other words"
    assert verdict(plan) == ("fail", "cannot_start")
    with pytest.raises(nbpkg.Error, match="multiple of tp 3"):
        nbpkg.plan(llama(tmp_path, tp=3), search=False)
    with pytest.raises(nbpkg.Error, match="is a switch and takes no value"):
        nbpkg.plan(llama(tmp_path, "--group-query-attention 2"))


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--sequence-parallel --use-ascend-mc2 --use-ascend-coc", "cannot go with --use-ascend-mc2"),
        ("--swap-attention --lora-target-modules linear_qkv", "cannot go with --lora-target-modules"),
        ("--lora-fusion --overlap-param-gather", "--lora-fusion cannot go with --overlap-param-gather"),
        ("--fp16", "cannot go with --bf16"),
        ("--recompute-granularity selective --recompute-method block", "cannot go with selective"),
        ("--rampup-batch-size 3 3 100", "multiple of 4"),
    ],
)
def test_flags_that_do_not_go_together(tmp_path, flags, rule):
    assert rule in nbpkg.plan(llama(tmp_path, flags, tp=2), search=False).table.reason[0]


@pytest.mark.slow
def test_a_failed_dry_run_says_why_and_does_not_affect_the_next(tmp_path):
    with pytest.raises(nbpkg.Error, match="name none of the model's layers"):
        nbpkg.plan(llama(tmp_path, "--lora-target-modules q_proj"), search=False)
    legacy = nbpkg.plan(llama(tmp_path, "--lora-r 2 --lora-target-modules query_key_value"), search=False)
    assert legacy.stages.gradients_bytes[0] == 4 * 32 * 2 * (4096 + 3 * 4096)


def test_a_row_drops_what_it_cannot_keep_and_warns_of_the_checkpoint(tmp_path):
    flags = f"{SPLIT} --num-layers 4 --use-ascend-mc2 --ckpt-format torch --load weights"
    plan = nbpkg.plan(llama(tmp_path, flags, cards=2, tp=2, gbs=1))
    row = plan.table.query("tp == 1 and pp == 2").iloc[0]
    assert row.fits and "--use-ascend-mc2 needs tp > 1" in row.dropped and "tied to tp 2" in row.warning
    with pytest.warns(UserWarning, match="Left out: --use-ascend-mc2|Convert it first"):
        assert "mc2" not in plan.write_script(tmp_path / "copy.sh", row).read_text()
    assert b"mc2" not in as_version_3(plan, tmp_path).diff(row, script=tmp_path / "run.sh").copy
    assert plan.table[plan.table.current][["dropped", "warning"]].to_numpy().tolist() == [["", ""]]


def test_megatrons_own_default_is_transformer_engines_flash_attention(tmp_path):
    def activations(more):
        path = script(tmp_path, f"{LLAMA_SHAPE} {SIZES_OF_7B} --bf16 {more}")
        return nbpkg.plan(path, search=False).stages.activation_bytes[0]

    scores = 32 * 32 * 4096**2 * 2
    assert (
        activations("") == activations("--use-flash-attn") < activations("--transformer-impl local") - scores
    )


def log(folder, held_mib, peak_mib, rank=0):
    steps = "".join(
        f" iteration {n}/ 9 | elapsed time per iteration (ms): {ms} |\n"
        for n, ms in enumerate([9e3, 800, 820, 810], 1)
    )
    memory = (
        f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: {held_mib} | max allocated: {peak_mib}"
    )
    memory += " | reserved: 1 | max reserved: 1\n"
    (path := folder / "train.log").write_text(steps.replace("\n", f"\n{memory}", 1))
    return path


def test_a_log_is_compared_with_the_prediction(tmp_path):
    path = llama(tmp_path, SPLIT, pp=2)
    last = nbpkg.plan(path, search=False).stages.iloc[1]
    held, peak = round(last.held_bytes / 2**20 / 1.02), round(last.first_step_peak_bytes / 2**20)
    plan = nbpkg.plan(path, search=False, log=log(tmp_path, held, peak, rank=4))
    beside = nbpkg.load(plan.save(tmp_path / "a.json")).against_log.set_index("figure")
    assert beside.error[["held_bytes", "first_step_peak_bytes"]].tolist() == pytest.approx(
        [0.02, 0], abs=1e-3
    )
    assert beside.logged["step_ms"] == 810 and "810 ms logged" in repr(plan) and plan.ok

    assert "log_time_differs" in warnings_of(plan)

    above = nbpkg.plan(path, search=False, memory_gib=100, log=log(tmp_path, held, 1.78 * peak, rank=4))
    assert verdict(above) == ("inconclusive", "log_differs") and not above.ok
    over = nbpkg.plan(path, search=False, log=log(tmp_path, held, 57 * 1024, rank=4))
    assert verdict(over)[:2] == ("fail", "log_over_limit")
    other = log(tmp_path, held, peak)
    other.write_text(other.read_text().replace(" |\n", " | global batch size: 64 |\n"))
    with pytest.raises(nbpkg.Error, match="another run: its global-batch-size is 64"):
        nbpkg.plan(path, search=False, log=other)


@pytest.mark.parametrize("search", [False, True])
def test_a_log_that_ran_out_of_memory_fails_whatever_is_estimated(tmp_path, search):
    (path := tmp_path / "train.log").write_text(
        "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB\n"
    )
    plan = nbpkg.plan(llama(tmp_path, "--num-layers 4", cards=2, gbs=2), search=search, log=path)
    assert plan.against_log.predicted[:3].max() < 56 * 2**30 and verdict(plan) == (
        "fail",
        "log_out_of_memory",
    )
    simulated = plan.stages.groupby("strategy").peak_bytes.max()
    assert not plan.table.fits[simulated >= simulated[plan.table.current].item()].any()


def test_the_exit_code_follows_the_verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codes = [
        main(["plan", str(llama(tmp_path, f"{SPLIT} {more}", tp=8)), "--no-search"])
        for more in ("", "--qlora")
    ]
    assert codes == [0, 1]


def test_a_plan_from_an_earlier_release_gives_flags_and_can_be_compared():
    old, new = (nbpkg.load(SAMPLES / version / "plan.json") for version in ("v1", "v3"))
    row = old.table.query("tp == 2 and sp and recompute == 'full'").iloc[0]
    assert "--sequence-parallel --recompute-granularity full --recompute-method uniform" in old.flags(row)
    assert len(old.compare(new).dropna(subset=["step_ms", "step_ms_other"])) > len(old.table) / 2


@pytest.mark.parametrize(
    ("megatron", "spare_gib", "passes"), [("0.8", 15, False), ("0.8", 17, True), ("0.12", 15, True)]
)
def test_a_long_context_on_an_old_release_needs_extra_headroom(tmp_path, megatron, spare_gib, passes):
    flags = "--num-layers 2 --context-parallel-algo megatron_cp_algo"
    path = llama(tmp_path, flags, cp=8, seq=65536)  # a float32 mask of this length squared is 16 GiB
    peak_gib = nbpkg.plan(path, search=False, megatron=megatron).table.peak_bytes[0] / 2**30
    plan = nbpkg.plan(path, search=False, megatron=megatron, memory_gib=peak_gib + spare_gib)
    assert verdict(plan) == (("pass",) if passes else ("inconclusive", "long_context"))
