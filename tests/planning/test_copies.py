"""Copies of a script, byte by byte."""

import json

import pytest

import nbpkg
from nbpkg.cli import main
from nbpkg.planning.copies import copy_of
from nbpkg.planning.inputs.script import Script
from tests.planning.files import TINY
from tests.results.test_store import SAMPLES

TP = "tensor-model-parallel-size"
MODEL = "a.py --num-layers 8"


def copied(folder, content, changes, devices=1, **inputs):
    (folder / "a.sh").write_bytes(content if isinstance(content, bytes) else content.encode())
    return copy_of(Script.open(folder / "a.sh", **inputs), changes, devices, cards_per_node=8)


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        (
            f"TP=2 # was 1\ntorchrun {MODEL} --{TP} ${{TP}}",
            {TP: "4"},
            f"TP=4 # was 1\ntorchrun {MODEL} --{TP} ${{TP}}",
        ),
        (f"TP=$2\ntorchrun {MODEL} --{TP} $TP", {TP: "4"}, f"TP=$2\ntorchrun {MODEL} --{TP} 4"),
        (
            f"T=2\ntorchrun {MODEL} --{TP}=$T --load tp$T",
            {TP: "4"},
            f"T=2\ntorchrun {MODEL} --{TP}=4 --load tp$T",
        ),
        (
            f"# --swiglu\ntorchrun {MODEL} \\\n  --swiglu \\\n  --bf16",
            {"swiglu": None},
            f"# --swiglu\ntorchrun {MODEL} \\\n  --bf16",
        ),
        (f"torchrun {MODEL} \\\n  --swiglu\necho done", {"swiglu": None}, f"torchrun {MODEL}\necho done"),
        (
            f'A=("--swiglu" --bf16)\ntorchrun {MODEL} "${{A[@]}}"',
            {"swiglu": None},
            f'A=(--bf16)\ntorchrun {MODEL} "${{A[@]}}"',
        ),
        (
            f"A=(\n  --{TP} 2\n)\ntorchrun {MODEL} ${{A[@]}}",
            {"bf16": ""},
            f"A=(\n  --{TP} 2\n  --bf16\n)\ntorchrun {MODEL} ${{A[@]}}",
        ),
        (
            "torchrun a.py --num_layers 8",
            {"micro-batch-size": "2"},
            "torchrun a.py --num_layers 8 --micro_batch_size 2",
        ),
    ],
    ids=range(8),
)
def test_edits_are_minimal(tmp_path, before, changes, after):
    assert copied(tmp_path, before, changes).content.decode() == after


@pytest.mark.parametrize(
    ("before", "devices", "after"),
    [
        ("torchrun --nproc_per_node 8 --nnodes $SLURM_NNODES", 16, "torchrun --nproc_per_node 8 --nnodes 2"),
        ("torchrun --standalone --nproc_per_node 8", 64, "torchrun --nproc_per_node 8 --nnodes 8"),
        ("torchrun --nproc_per_node 2", 8, "torchrun --nproc_per_node 8"),
        ("torchrun --nproc_per_node 16 --nnodes 4", 32, "torchrun --nproc_per_node 16 --nnodes 2"),
        ("msrun --worker_num 8 --local_worker_num 8", 24, "msrun --worker_num 24 --local_worker_num 8"),
        ("deepspeed --num_gpus 8", 16, "deepspeed --num_gpus 8 --num_nodes 2"),
        ("srun -N1 -n 8 --ntasks-per-node=8 python", 16, "srun -N2 -n 16 --ntasks-per-node=8 python"),
    ],
)
def test_each_launchers_counts_are_updated(tmp_path, before, devices, after):
    assert copied(tmp_path, f"{before} {MODEL}", {}, devices).content.decode() == f"{after} {MODEL}"


@pytest.mark.parametrize(
    ("encoding", "path"),
    [("gb18030", "数据/語料"), ("windows-1252", "données"), ("utf-16", "数据"), ("utf-8-sig", "é")],
)
def test_the_encoding_and_the_line_endings_are_preserved(tmp_path, encoding, path):
    text = f"# {path}\r\nTP=2\r\ntorchrun {MODEL} \\\r\n  --{TP} $TP \\\r\n  --data-path /{path}/x\r\n"
    wanted = text.replace("TP=2", "TP=16").replace("$TP \\", "$TP \\\r\n  --bf16 \\")
    assert copied(tmp_path, text.encode(encoding), {TP: "16", "bf16": ""}).content == wanted.encode(encoding)


@pytest.mark.parametrize("line", ["S=$(tool $TP)", "S=1; [ -d x ] && [ $TP -gt 2 ] && exit"])
def test_a_variable_is_not_edited_if_an_unknown_value_may_depend_on_it(tmp_path, line):
    text = f"TP=2\n{line}\ntorchrun {MODEL} --seed $S --{TP} "
    assert copied(tmp_path, f"{text}$TP", {TP: "4"}).content.decode() == f"{text}4"


def test_no_empty_argument_is_left(tmp_path):
    with pytest.raises(nbpkg.Error, match="By hand"):
        copied(tmp_path, f'X="--swiglu"; torchrun {MODEL} "$X"', {"swiglu": None})


def test_what_cannot_be_updated_is_reported(tmp_path):
    text = "#SBATCH --nodes=1\n#SBATCH --time=1\nexport ASCEND_RT_VISIBLE_DEVICES=0,1\n"
    text += f"torchrun --nproc_per_node 2 {MODEL}"
    notes = copied(tmp_path, text, {}, devices=16).notes
    assert [note[:6] for note in notes] == ["Line 1", "Line 3", "It is "] and not copied(
        tmp_path, text, {}, devices=2
    ).notes
    (tmp_path / "common.sh").write_text(f"A='--swiglu --{TP} 2'")
    text = f". ./common.sh; torchrun {MODEL} $A"
    assert copied(tmp_path, text, {TP: "4"}).content.decode() == f"{text} --{TP} 4"  # the last counts
    with pytest.raises(nbpkg.Error, match="By hand, give it: no --swiglu"):
        copied(tmp_path, text, {"swiglu": None})


def test_a_script_for_another_model_is_refused(tmp_path):
    plan, other = nbpkg.load(SAMPLES / "v3" / "plan.json"), tmp_path / "other.sh"
    other.write_text(TINY.read_text().replace("--hidden-size 256", "--hidden-size 512"))
    with pytest.raises(nbpkg.Error, match="another model than the plan's: its `hidden` is 512"):
        plan.write_script(tmp_path / "copy.sh", script=other)
    other.write_text(TINY.read_text().replace("--num-layers 4", "--num-layers 5"))
    with pytest.raises(nbpkg.Error, match="another model"):
        nbpkg.load(SAMPLES / "v1" / "plan.json").write_script(tmp_path / "copy.sh", script=other)
    assert list(tmp_path.iterdir()) == [other]
    other.write_text(TINY.read_text().replace("--mic", "--overlap-grad-reduce --mic"))
    with pytest.warns(UserWarning, match="They differ in --overlap-grad-reduce"):
        plan.write_script(tmp_path / "copy.sh", script=other)


def test_the_difference_is_shown_as_text(tmp_path):
    (tmp_path / "a.sh").write_text(
        TINY.read_text().replace("--global-batch-size 8", "--global-batch-size 8 # <b>")
    )
    shown = nbpkg.load(SAMPLES / "v3" / "plan.json").diff(script=tmp_path / "a.sh")
    assert "-    --micro-batch-size 1 --global-batch-size 8 # <b>" in repr(shown).splitlines()
    assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()


def test_the_command_takes_a_scripts_inputs_and_its_tokenizer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({str(n): n for n in range(300)}))
    text = TINY.read_text().replace("node 2", "node $CARDS").replace("layers 4", "layers $2")
    (tmp_path / "a.sh").write_text(
        text.replace("--vocab-size 2048", "--tokenizer-type GPT2BPETokenizer --vocab-file $1")
    )
    assert main(["plan", "a.sh", "--env", "CARDS=2", "--args", "vocab.json 6", "--write-script", "b.sh"]) == 0
    meta = nbpkg.load("plan.json").meta
    assert (meta["devices"], meta["shape"]["layers"], meta["shape"]["vocab"]) == (2, 6, 300)
    assert "+++ copy" in capsys.readouterr().out and "--num-layers $2" in (tmp_path / "b.sh").read_text()
