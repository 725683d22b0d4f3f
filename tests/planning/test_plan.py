import json
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.cli import main
from nbpkg.planning import schedule
from tests.planning.files import LLAMA_7B, TINY
from tests.planning.training import real_peaks

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 101, "max_position_embeddings": 16}
CONFIGS = {
    "llama": SIZES | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen2_moe": SIZES | {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "qwen3": SIZES,
    "mixtral": SIZES,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16},
}


@pytest.fixture(scope="module")
def plan():
    return nbpkg.plan(LLAMA_7B, devices=8, memory_gib=56)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_parameters_are_those_of_transformers(family, tmp_path):
    (config := transformers.AutoConfig.for_model(family, **CONFIGS[family])).save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    found = nbpkg.plan(tmp_path, devices=2, memory_gib=1, global_batch=2)
    assert found.meta["params"] == expected
    assert set(found.table.ep) == ({1, 2} if family in ("mixtral", "qwen2_moe") else {1})


def test_latent_attention(tmp_path):
    latent = "--multi-latent-attention --q-lora-rank 16 --kv-lora-rank 8 --qk-head-dim 4"
    latent += " --qk-pos-emb-head-dim 2 --v-head-dim 6"
    (tmp_path / "a.sh").write_text(
        TINY.read_text().replace(
            "--mic", f"{latent} --disable-bias-linear --qk-layernorm --normalization RMSNorm --mic"
        )
    )
    attention = 256 * 16 + 16 + 16 * 4 * 6 + 256 * 10 + 8 + 8 * 4 * 10 + 4 * 6 * 256
    expected = 4 * (attention + 2 * 256 + 8 * 256**2) + 256 + 2 * 2048 * 256
    found = nbpkg.plan(tmp_path / "a.sh", devices=4, memory_gib=1, global_batch=4)
    assert found.meta["params"] == expected
    assert set(found.table.tp) == {1, 2}  # the latent width of 8 + 2 cannot be split four ways


def test_the_table_is_ranked_and_says_what_it_is(plan):
    table = plan.table
    assert plan.meta["params"] == 6_738_415_616 and "--reuse-fp32-param" in repr(plan)
    assert (table.tp * table.pp * table.dp == 8).all() and (
        table.dp * table.micro_batch * table.micro_batches == 128
    ).all()
    assert table.fits.equals(table.peak_bytes <= 56 * 2**30) and table.fits.is_monotonic_decreasing
    assert table.step_ms[table.fits].is_monotonic_increasing and table.fits.equals(table.reason == "")
    assert set(table.time_source) == {"estimated"} and set(table.memory_source) == {"simulated"}
    assert {sum(map(int, layers.split(","))) for layers in table.layers} == {32} and "7,8,9,8" not in set(
        table.layers
    )


def test_memory_against_the_arithmetic_of_a_llama(plan):
    def stages(query):
        (index,) = plan.table.query(f"micro_batch == 1 and recompute == 'none' and {query}").index
        return plan.stages[plan.stages.strategy == index].reset_index()

    plain, sharded = (stages(f"dp == 8 and distributed_optimizer == {on}").iloc[0] for on in (False, True))
    assert plain[["weights_bytes", "gradients_bytes", "optimizer_bytes"]].tolist() == [
        n * plan.meta["params"] for n in (2, 4, 12)
    ]
    assert sharded.optimizer_bytes * 8 == plain.optimizer_bytes
    # For each token, a layer keeps 8 hidden vectors, the fused qkv around its values, and 3 of the MLP's.
    pipelined = stages("layers == '8,8,8,8' and tp == 2 and sp")
    one_layer = 4096 * 2 * (10 * 4096 + 3 * 11008) / 2
    assert (pipelined.activation_bytes[:3] / one_layer).tolist() == pytest.approx([32, 24, 16], rel=0.02)


def test_when_nothing_fits_it_says_how_many_cards_would():
    small = nbpkg.plan(LLAMA_7B, devices=8, memory_gib=8)
    needed = small.meta["devices_needed"]
    assert not small.table.fits.any() and f"{needed} cards would do" in repr(small)
    assert nbpkg.plan(LLAMA_7B, devices=needed, memory_gib=8).table.fits[0]


def test_the_script_is_copied_and_never_overwritten(plan, tmp_path):
    row = plan.table.query("pp == 4 and recompute == 'full'").iloc[0]
    assert "--pipeline-model-parallel-size 4" in plan.flags(
        row
    ) and "--recompute-granularity full" in plan.flags(row.name)
    assert "PP=4" in plan.write_script(tmp_path / "a.sh", row).read_text()
    (tmp_path / "link.sh").symlink_to(tmp_path / "a.sh")
    with pytest.raises(nbpkg.Error, match="is the original"):
        plan.write_script(tmp_path / "link.sh", script=tmp_path / "a.sh")
    assert str(LLAMA_7B.parent) not in plan.save(tmp_path / "a.json").read_text()


@pytest.mark.slow
def test_the_commands_write_a_plan_and_never_over_what_they_read(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "a.sh").write_text(TINY.read_text())
    plan = ["plan", "a.sh", "--devices", "2", "--memory-gib", "8"]
    for command in (
        ["profile", "a.sh", "-o", str(script)],
        [*plan, "-o", "./a.sh"],
        [*plan, "--profile", "plan.json"],
        [*plan, "--write-script", "a.sh"],
        [*plan, "--write-script", "plan.json"],
    ):
        assert main(command) == 1 and "already uses" in capsys.readouterr().err
    assert script.read_text() == TINY.read_text() and list(tmp_path.iterdir()) == [script]
    assert main([*plan, "--write-script", "b.sh"]) == 0 and (tmp_path / "b.sh").exists()
    assert nbpkg.load("plan.json").flags() in capsys.readouterr().out


def test_plots_and_the_explorer_draw_the_table(plan):
    bars = plan.plot(view="memory", row=2).containers
    assert max(bar.get_x() + bar.get_width() for bar in bars[-1]) == pytest.approx(
        plan.table.peak_bytes[2] / 2**30
    )
    assert (
        len(plan.plot(view="timeline", row=2).containers[0]) == plan.table.pp[2] * plan.table.micro_batches[2]
    )
    explorer = plan.explore()
    explorer.controls["memory_gib"].value = 30
    assert plan.flags(plan.table.query("peak_bytes <= 30 * 2**30").index[0]) in re.sub(
        "</?code>", "", explorer.output.value
    )


@given(st.integers(1, 6), st.integers(1, 40), st.randoms())
def test_the_pipeline(stages, count, random):
    assert schedule.finish_times([(1, 2)] * stages, count)[0] == 3 * (count + stages - 1)
    times = [(random.uniform(1, 1.3), random.uniform(2, 2.6)) for _ in range(stages)]
    slots = schedule.timeline(times, count)
    assert len(slots) == 2 * stages * count
    assert schedule.finish_times(times, count)[0] == pytest.approx(max(slot.end for slot in slots), rel=0.03)


def test_any_profile_at_the_real_width_gives_the_times(tmp_path):
    model, inputs = nbpkg.example("llama", num_hidden_layers=1, micro_batch=1, seq_length=32)
    profile = nbpkg.profile(model, inputs, repeats=1)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"num_hidden_layers": 10}))
    options = {"devices": 1, "memory_gib": 1, "global_batch": 1, "seq_length": 32}
    found = nbpkg.plan(tmp_path, **options, profile=profile)
    assert found.stages.forward_ms[0] == pytest.approx(profile.table.forward_ms @ [1, 10, 1, 1], rel=0.01)
    other = nbpkg.profile(*nbpkg.example("llama", hidden_size=64, seq_length=8), repeats=1)
    with pytest.raises(nbpkg.Error, match="real width"):
        nbpkg.plan(tmp_path, **options, profile=other)


@pytest.mark.slow
def test_from_two_processes_to_a_plan_whose_memory_real_training_confirms():
    profile = nbpkg.launch(
        "profile", TINY, "--grid", "micro_batch=2", "--repeats", 1, "--no-operators", processes=2
    )
    assert profile.totals.tp.tolist() == [1, 2, 2] and profile.meta["ranks"] == 2
    assert {"all_reduce", "send", "optimize"} < set(profile.collectives.operation)
    table = nbpkg.plan(TINY, devices=2, memory_gib=1, global_batch=4, profile=profile).table
    rows = table.query(
        "micro_batch == 2 and not distributed_optimizer and not sp and recompute == 'none' and layers != '3,1'"
    )
    assert len(rows) == 4 and set(rows.time_source) == {"measured parts"}
    assert rows.peak_bytes.tolist() == pytest.approx(real_peaks(TINY, rows), rel=0.02)
