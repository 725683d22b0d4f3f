import json
import re

import pytest

import nbpkg
from nbpkg.cli import main
from nbpkg.planning.views import PARTS
from tests.planning.files import LLAMA_7B, TINY
from tests.planning.training import real_peaks


@pytest.fixture(scope="module")
def plan():
    return nbpkg.plan(LLAMA_7B)


def test_the_table_is_ranked_and_labels_its_estimates(plan):
    table = plan.table
    assert plan.meta["params"] == 6_738_415_616 and (table.tp * table.cp * table.pp * table.dp == 8).all()
    assert (table.dp * table.micro_batch * table.micro_batches == 128).all()
    starts = ~table.reason.str.startswith("cannot start")
    assert table.fits.equals(starts & (table.peak_bytes <= 56 * 2**30)) and table.fits.is_monotonic_decreasing
    assert table.step_ms[table.fits].is_monotonic_increasing and table.fits.equals(table.reason == "")
    assert set(table.time_source) == {"estimated"} and set(table.memory_source) == {"simulated"}
    assert {sum(map(int, layers.split(","))) for layers in table.layers} == {32}
    assert (table.held_bytes <= table.first_step_peak_bytes).all()
    assert (table.first_step_peak_bytes <= table.peak_bytes).all() and table.mfu.between(0.01, 0.66).all()
    parts = plan.stages[list(PARTS)]
    assert parts.sum(axis=1).equals(plan.stages.peak_bytes) and (parts >= 0).all(axis=None)


def test_the_search_marks_the_scripts_own_row_and_gives_the_gain(plan):
    (current,) = plan.table[plan.table.current].itertuples()
    alone = nbpkg.plan(LLAMA_7B, search=False).table
    assert (current.tp, current.pp, current.sp, current.micro_batch) == (8, 1, True, 1)
    assert alone[["peak_bytes", "step_ms"]].to_numpy().tolist() == [[current.peak_bytes, current.step_ms]]
    assert f"{current.step_ms / plan.table.step_ms[0]:.2f}× as fast as the script's own" in repr(plan)


def test_the_search_covers_context_virtual_stages_and_the_fewest_recomputed_layers(plan, tmp_path):
    assert {"ring", "ulysses", "hybrid"} < set(plan.table.cp_algorithm) and plan.table.vpp.max() == 8
    row = plan.table.query("recompute == 'block' and recompute_layers > 1").iloc[0]
    copy = plan.write_script(tmp_path / "a.sh", row)
    assert row.fits and nbpkg.plan(copy, search=False).table.peak_bytes[0] == row.peak_bytes
    fewer = f"--recompute-num-layers {row.recompute_layers - 1}"
    copy.write_text(re.sub(r"--recompute-num-layers \d+", fewer, copy.read_text()))
    assert nbpkg.plan(copy, search=False).table.peak_bytes[0] > 0.95 * 56 * 2**30


@pytest.mark.filterwarnings("ignore:.*may not fit")
def test_each_rows_copy_is_predicted_as_that_row(plan, tmp_path):
    for _, row in plan.table.sample(12, random_state=0).iterrows():
        again = nbpkg.plan(plan.write_script(tmp_path / f"{row.name}.sh", row), search=False).table.iloc[0]
        compared = [*plan._keys(), "peak_bytes", "step_ms", "fits"]
        assert again[compared].tolist() == row[compared].tolist()


def test_memory_against_the_arithmetic_of_a_llama(plan):
    def stages(query):
        (index,) = plan.table.query(
            f"micro_batch == cp == vpp == 1 and recompute == 'none' and {query}"
        ).index
        return plan.stages[plan.stages.strategy == index].reset_index()

    plain, sharded = (stages(f"dp == 8 and distributed_optimizer == {on}").iloc[0] for on in (False, True))
    assert plain[["weights_bytes", "gradients_bytes", "optimizer_bytes"]].tolist() == [
        n * plan.meta["params"]
        for n in (2, 4, 10)  # --reuse-fp32-param saves 2 of the 12
    ]
    assert sharded.optimizer_bytes * 8 == plain.optimizer_bytes
    # For each token, a layer keeps each norm's input and output, q, k, v, attention's output, and 3 of the MLP's.
    pipelined = stages("layers == '8,8,8,8' and tp == 2 and sp")
    one_layer = 4096 * 2 * (8 * 4096 + 3 * 11008) / 2
    assert (pipelined.activation_bytes[:3] / one_layer).tolist() == pytest.approx([32, 24, 16], rel=0.04)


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
    with pytest.raises(nbpkg.Error, match="one of the inputs"):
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
        assert main(command) == 1 and command[-1].removeprefix("./") in capsys.readouterr().err
    assert script.read_text() == TINY.read_text() and list(tmp_path.iterdir()) == [script]
    assert main([*plan, "--write-script", "b.sh"]) == 0 and (tmp_path / "b.sh").exists()
    assert nbpkg.load("plan.json").flags() in capsys.readouterr().out


def test_plots_and_the_explorer_draw_the_table(plan):
    bars = plan.plot(view="memory", row=2).containers
    assert max(bar.get_x() + bar.get_width() for bar in bars[-1]) == pytest.approx(
        plan.table.peak_bytes[2] / 2**30
    )
    row = plan.table.query("pp == 2 and vpp == 2 and micro_batches == 8").iloc[0]
    assert len(plan.plot(view="timeline", row=row).containers[0]) == 2 * 2 * 8
    explorer = plan.explore()
    explorer.controls["memory_gib"].value = 30
    assert plan.flags(plan.table.query("fits and peak_bytes <= 30 * 2**30").index[0]) in re.sub(
        "</?code>", "", explorer.output.value
    )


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
@pytest.mark.outside_ci
def test_real_training_on_two_processes_confirms_the_planned_memory():
    profile = nbpkg.launch(
        "profile", TINY, "--grid", "micro_batch=2", "--repeats", 1, "--no-operators", processes=2
    )
    assert profile.totals.tp.tolist() == [1, 2, 2] and profile.meta["ranks"] == 2
    assert {"all_reduce", "send", "optimize"} < set(profile.collectives.operation)
    table = nbpkg.plan(TINY, devices=2, memory_gib=1, global_batch=4, profile=profile).table
    rows = table.query(
        "micro_batch == 2 and not distributed_optimizer and not sp and recompute == 'none' and layers != '3,1'"
        " and vpp == 1"
    )
    assert len(rows) == 4 and set(rows.time_source) == {"measured parts"}
    assert rows.peak_bytes.tolist() == pytest.approx(real_peaks(TINY, rows), rel=0.02)
