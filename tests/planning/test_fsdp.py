"""Plans for FSDP2: against real training and published logs, and how recipes are read and copied."""

import json
import warnings

import pytest
import torch
import yaml

import nbpkg
from nbpkg.cli import main
from tests.planning.files import TINY
from tests.planning.fsdp_training import real_peaks

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
}
QWEN3 = {**SMALL, "model_type": "qwen3", "head_dim": 32}
QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
RECIPE = """\
model:
  model_name_or_path: /not/here/  # the weights
data:
  cutoff_len: 128
  data_manager_type: mg
parallel:
  fsdp_size: 8
  recompute: True  # saves memory
training:
  stage: pt
  per_device_train_batch_size: 1
  lr: 1e-05
  output_dir: out
"""
LAUNCH = "torchrun --nproc_per_node 8 train_fsdp2.py recipes/run.yaml"


def log_text(*steps, batch=8):
    return "".join(
        f"INFO [2026-06-22 19:28:40] >>  iteration {number:8}/    2000 | consumed samples: {8 * number:10} | "
        f"elapsed time per iteration (ms): {ms:.2f} | global batch size: {batch:5} | lm loss: 1.3E+00 | "
        f"max_memory_allocated(GB): {gib:.2f} | max_memory_reserved(GB): 25.59 |\n"
        for number, (ms, gib) in enumerate(steps, 1)
    )


@pytest.fixture
def write(tmp_path):
    def write(text, name="recipes/run.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def plan(path, **options):
    return nbpkg.plan(path, **{"model": QWEN3, "search": False, "progress": False} | options)


def codes(result, level=None):
    return {each.code for each in result.verdict.findings if level in (None, each.level)}


@pytest.mark.slow
@pytest.mark.outside_ci
def test_peaks_are_those_of_real_training_on_two_processes():
    gpt2 = {"model_type": "gpt2", "n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 2048}
    gpt2 |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}  # the CPU's attention has no dropout
    models = [
        (QWEN3, 0),
        (gpt2, 0),
        ({**SMALL, "model_type": "mixtral"}, 0),
        ({**SMALL, "model_type": "llama"}, 8),
    ]
    options = {"devices": 2, "seq_length": 192, "global_batch": 4, "card": "H100", "progress": False}
    cases = []
    for config, lora in models:
        table = nbpkg.plan(config, backend="fsdp2", lora=lora or None, **options).table
        assert len(table) == 8
        rows = table.query("shard == 2 and (micro_batch == 1) == (recompute == 'full')")
        rows = [rows, table.query("shard == 1 and micro_batch == 1 and recompute == 'none'")]
        cases += [(config, row, 192, lora) for each in rows for row in each.to_dict("records")]
    assert [case[1]["peak_bytes"] for case in cases] == pytest.approx(real_peaks(cases), rel=0.02)


@pytest.mark.slow
@pytest.mark.old_torch
def test_lora_has_optimizer_state_only_for_its_adapters():
    options = {"devices": 2, "seq_length": 192, "global_batch": 2, "card": "H100", "progress": False}
    result = nbpkg.plan({**SMALL, "model_type": "llama"}, backend="fsdp2", lora=8, **options)
    adapters = 2 * 8 * (2 * (128 + 128) + 2 * (128 + 64) + 3 * (128 + 256))  # q and o, k and v, the MLP
    moments = 2 * adapters * (4 if torch.__version__ >= "2.8" else 2)
    assert set(result.table.shard) == {1, 2}
    assert list(result.stages.optimizer_bytes) == list(moments // result.table.shard)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "length", "logged"),
    [
        ({}, 4096, [(10520.6, 19.07), (1879.9, 19.65), (1769.99, 19.65)]),
        ({"pt": "sft"}, 100, [(7827, 19.07)] * 3),
    ],
)
def test_peaks_are_those_of_huaweis_qwen3_8b_logs(write, changes, length, logged):
    text = RECIPE.replace(": pt", f": {changes.get('pt', 'pt')}")
    result = plan(write(text), model=QWEN3_8B, seq_length=length, log=write(log_text(*logged), "a.log"))
    errors = result.against_log.set_index("figure").error
    assert errors[["first_step_peak_bytes", "peak_bytes"]].abs().max() < 0.005
    assert result.meta["params"] == 8_190_735_360
    assert length < 4096 or abs(errors["step_ms"]) < 0.25


def test_a_config_is_searched_and_saved(tmp_path):
    options = {"devices": 2, "seq_length": 128, "global_batch": 2, "progress": False}
    result = nbpkg.plan(QWEN3, backend="fsdp2", **options)
    layer = 2 * 128 * 128 + 2 * 64 * 128 + 3 * 128 * 256 + 2 * 128 + 2 * 32
    assert result.ok and result.meta["params"] == (params := 2 * layer + 2 * 2048 * 128 + 128)
    table, stages = result.table, result.stages
    assert sorted(zip(table.shard, table.recompute, strict=True)) == [
        (1, "full"),
        (1, "none"),
        (2, "full"),
        (2, "none"),
    ]
    assert list(stages.optimizer_bytes) == pytest.approx(list(8 * params / table.shard), rel=0.001)
    assert (stages.loc[:, "weights_bytes":"transient_bytes"] >= 0).all(axis=None)
    assert list(table.warning.str.contains("no replicas")) == list(table.shard == 1)
    loaded = nbpkg.load(result.save(tmp_path / "plan.json"))
    assert loaded.table.equals(table) and loaded.verdict == result.verdict
    assert "shard" in loaded._repr_html_() and loaded.plot(view="memory") and loaded.explore()


def test_a_config_says_which_backend_was_assumed():
    result = nbpkg.plan({**SMALL, "model_type": "llama"}, devices=1, global_batch=1, progress=False)
    assert 'Megatron as the backend (else pass backend="fsdp2")' in result.meta["assumptions"]


@pytest.mark.slow
def test_if_nothing_fits_it_finds_the_cards_that_would_do():
    options = {"backend": "fsdp2", "seq_length": 8, "memory_gib": 0.006, "progress": False}
    result = nbpkg.plan(QWEN3, devices=1, global_batch=1, **options)
    assert "does_not_fit" in codes(result, "fail")
    cards = result.meta["devices_needed"]
    assert nbpkg.plan(QWEN3, devices=cards, global_batch=cards, **options).ok


def test_a_scripts_flags_override_its_yaml(write):
    own = plan(write(RECIPE))
    assert own.ok and own.table.current.all() and own.meta["devices"] == own.meta["global_batch"] == 8
    write(RECIPE.replace("True", "no"))
    script = write(f"{LAUNCH} --parallel.recompute True", "recipes/run.sh")
    assert plan(script).table.equals(own.table)


@pytest.mark.parametrize(
    "flags",
    [
        "--parallel.ep_size 8",
        "--parallel.recompue False",
        "--training.recompute False",
        "--training.optimizer muon",
        "--model.model_id gpt_oss",
        "--model.quant_recipe_name mxfp8",
        "--optimization.of_next_year",
    ],
)
def test_what_is_not_modelled_is_named(write, flags):
    write(RECIPE)
    verdict = plan(write(f"{LAUNCH} {flags}", "run.sh")).verdict
    assert verdict.status == "inconclusive" and flags.partition(".")[2] in verdict.findings[0].text


@pytest.mark.slow
def test_another_trainers_format_is_named(write):
    path = write("model_name_or_path: /not/here\nfinetuning_type: lora\n")
    result = plan(path, devices=8, global_batch=8, seq_length=128, search=True)
    assert result.verdict.status == "inconclusive" and "not MindSpeed-LLM's" in result.meta["undecided"][0]


def test_fsdp_size_must_be_the_number_of_cards(write):
    write(RECIPE)
    assert "cannot_start" in codes(plan(write(f"{LAUNCH} --parallel.fsdp_size 4", "run.sh")), "fail")


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("True", "ture", {}, "must be True or False"),
        ("1e-05", "1e-O5", {}, "must be a number"),
        ("lr: 1e-05", "optimizer: adamW", {}, "Did you mean 'adamw'"),
        ("fsdp_size: 8", "fsdp_modules: []", {}, "cannot be empty"),
        ("128", "4k", {}, "must be an integer"),
        (": pt", ": pretrain", {}, "Choose from: pt, sft"),
        ("", "", {"model": None}, "/not/here/, is not on this machine. Pass `model=`"),
        ("", "", {"backend": "megatron"}, "not for the backend"),
        ("", "", {"lora": 8}, "has no LoRA"),
        ("", "", {"vocab_size": 8}, "is for Megatron's backend"),
        ("  fsdp_size: 8\n", "", {}, "Pass `devices=`"),
    ],
)
def test_bad_input_is_refused(write, old, new, options, message):
    with pytest.raises(nbpkg.Error, match=message):
        plan(write(RECIPE.replace(old, new)), **options)


def test_a_log_outranks_the_simulation(write):
    path, log = write(RECIPE), write(log_text((9000, 19.07), (1900, 19.65), (1770, 19.65)), "a.log")
    result = plan(path, log=log, memory_gib=19.5)
    assert "log_over_limit" in codes(result, "fail") and result.table.peak_bytes[0] == round(19.65 * 2**30)
    assert result.against_log.logged.dropna().tolist() == pytest.approx([19.07 * 2**30, 19.65 * 2**30, 1770])
    dump = "\n ModelArguments\n------\n  recompute                       False\n"
    others = [
        "stage      sft",
        "cp_size      2",
        "chunk_loss_size     1024",
        "model_name_or_path     /a/Qwen3-4B/",
    ]
    texts = [dump, *(dump.replace("recompute                       False", each) for each in others)]
    short = log_text((1, 1)).replace("| elapsed", "| consumed tokens: 800 | elapsed")
    for text in (log_text((1, 1), batch=16), short, *(each + log_text((1, 1)) for each in texts)):
        with pytest.raises(nbpkg.Error, match="is of another run"):
            plan(path, log=write(text, "a.log"))
    with pytest.raises(nbpkg.Error, match="its backend is fsdp2"):
        nbpkg.plan(TINY, search=False, log=write(log_text((1, 1)), "a.log"))


def test_a_log_with_its_arguments_settles_what_is_not_modelled(write):
    path = write(RECIPE + "optimization:\n  chunk_loss_size: 64\n")
    steps = log_text((9000, 6), (1900, 6), (1770, 6))
    dump = " ModelArguments\n  model_name_or_path   /not/here/\n  fsdp_size   8\n  chunk_loss_size   64\n"
    assert plan(path, log=write(steps, "a.log")).verdict.status == "inconclusive"
    result = plan(path, log=write(dump + steps, "a.log"))
    assert result.ok and result.table.fits.all()


def test_huaweis_recipes_with_fused_kernels_and_a_tied_model(write):
    write(RECIPE)
    fused = (
        "--model.model_id qwen3 --optimization.use_fused_rmsnorm True --optimization.use_fused_rotary_pos_emb"
    )
    tied = plan(write(f"{LAUNCH} {fused}", "run.sh"), model={**QWEN3, "tie_word_embeddings": True})
    assert tied.ok and tied.table.peak_bytes[0] == plan(write(RECIPE)).table.peak_bytes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "n_positions": 64},
            "64 rows is asked for row 64",
        ),
        ({**QWEN3, "num_key_value_heads": 3}, "heads"),
        ({"model_type": "mine"}, "own code is never run"),
    ],
)
def test_a_model_that_cannot_run_is_refused(config, message):
    with pytest.raises(nbpkg.Error, match=message):
        nbpkg.plan(config, backend="fsdp2", devices=1, seq_length=65, progress=False)


@pytest.mark.slow
@pytest.mark.old_torch
@pytest.mark.parametrize(
    "text",
    [RECIPE, RECIPE.replace("\n", "\r\n"), yaml.dump(yaml.safe_load(RECIPE), default_flow_style=None)],
    ids=["plain", "windows", "flow"],
)
def test_a_copy_of_the_yaml_plans_as_its_row(write, tmp_path, text):
    result = plan(write(text), search=True, global_batch=16)
    row = result.table.query("recompute == 'none' and micro_batch == 1").iloc[0]
    copy = result.write_script(tmp_path / "tuned.yaml", row)
    expected = yaml.safe_load(RECIPE)
    expected["parallel"]["recompute"], expected["training"]["gradient_accumulation_steps"] = False, 2
    assert yaml.safe_load(copy.read_text()) == expected and copy.read_text().count("#") == text.count("#")
    assert plan(copy).table.peak_bytes[0] == row.peak_bytes
    with pytest.raises(nbpkg.Error, match="one of the inputs"):
        result.write_script(tmp_path / "recipes/run.yaml")


def test_a_script_is_copied_or_its_yaml(write, tmp_path):
    write(RECIPE)
    script = write(f"{LAUNCH} \\\n  --parallel.fsdp_size 8\n", "run.sh")
    config = write(json.dumps(QWEN3), "config.json")
    arguments = ["plan", script, "--model", config, "--devices", 4, "-o", tmp_path / "plan.json"]
    assert main([*map(str, arguments), "--write-script", str(tmp_path / "tuned.sh")]) == 0
    result, again = nbpkg.load(tmp_path / "plan.json"), plan(tmp_path / "tuned.sh")
    assert again.ok and again.meta["devices"] == 4 and again.flags() == result.flags()
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        copy = result.write_script(tmp_path / "tuned.yaml", script=script)
    assert plan(copy).flags() == result.flags() and "Remove --parallel.fsdp_size" in str(notes[0].message)
