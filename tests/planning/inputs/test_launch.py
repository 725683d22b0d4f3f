"""The training command that is found in a script, and the errors when it is unknown."""

import subprocess
import sys

import pytest

import nbpkg
from nbpkg.planning.inputs.launch import launch_of
from nbpkg.planning.inputs.recipe import read_recipe
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.text import UNKNOWN
from tests.planning.files import LLAMA_7B, LLAMA_70B
from tests.results.test_store import SAMPLES

SCRIPT = LLAMA_7B.read_text()


def launch(folder, code, **inputs):
    (folder / "a.sh").write_text(code)
    return launch_of(Script.open(folder / "a.sh", **inputs))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_encodings_and_windows_line_endings(tmp_path, encoding):
    text = SCRIPT.replace("TP=8", "TP=8  # 张量并行").replace("\n", "\r\n")
    (tmp_path / "a.sh").write_bytes(text.encode(encoding))
    assert read_recipe(tmp_path / "a.sh") == read_recipe(LLAMA_7B)


def test_a_script_may_end_in_a_backslash(tmp_path):
    assert launch(tmp_path, "torchrun a.py --num-layers 2 \\").program == {"num-layers": "2"}


def test_a_space_after_a_backslash_ends_the_command_as_in_bash(tmp_path):
    (tmp_path / "a.sh").write_text(SCRIPT.replace("5000 \\", "5000 \\ "))
    plan = nbpkg.plan(tmp_path / "a.sh", search=False)
    assert "cannot start: The backslash on line 45 has a space after it" in repr(plan)


def test_nothing_is_run_and_nothing_is_ignored(tmp_path):
    more = f"--save $(touch {tmp_path}/ran) --brand-new 3 --hybrid-attention-ratio 0.5 $EXTRA --lr"
    (tmp_path / "a.sh").write_text(f"touch {tmp_path}/ran\n" + SCRIPT.replace("--lr", more))
    recipe = read_recipe(tmp_path / "a.sh")
    assert (
        recipe.undecided == ["--brand-new", "--hybrid-attention-ratio"]
        and "$EXTRA not set" in recipe.assumptions
    )
    assert not recipe.params_exact and not (tmp_path / "ran").exists()


def test_the_environment_and_the_arguments_are_supplied_and_never_inherited(tmp_path, monkeypatch):
    monkeypatch.setenv("NODES", "9")
    code = 'srun torchrun --nproc_per_node 8 --nnodes $NODES a.py --num-layers ${1:-2} --seed $((NODES * 2)) "${@:2}"'
    assert (
        launch(tmp_path, code).devices is None
        and "$NODES on line 1" in launch(tmp_path, code).program["seed"]
    )
    found = launch(tmp_path, code, env={"NODES": 4}, args="16 --save 'a b'")
    assert (found.devices, found.program) == (32, {"num-layers": "16", "seed": "8", "save": "a b"})


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("torchrun --nproc-per-node=4 --nnodes=2 -m pkg.train", 8),
        ("torchrun a.py", 1),
        ("torchrun --nproc_per_node gpu a.py", None),
        ("torchrun --nproc_per_node 8 $DISTRIBUTED_ARGS a.py", None),
        ("nohup python3 -u -m torch.distributed.launch --use_env --nproc_per_node 2 a.py", 2),
        ("msrun --worker_num 16 --local_worker_num 8 --join=True a.py", 16),
        ("deepspeed --num_gpus 4 --num_nodes 3 a.py", 12),
        ("deepspeed --include a:0,1@b:0 a.py", 3),
        ("deepspeed --hostfile hosts --num_gpus 8 a.py", None),
        ("srun -N2 --ntasks-per-node 4 python a.py", 8),
        ("#SBATCH -N 3\n#SBATCH --ntasks-per-node=8\nsrun python a.py", 24),
        ("python a.py", None),
    ],
)
def test_each_launchers_process_count(tmp_path, launcher, devices):
    found = launch(tmp_path, f"{launcher} --num-layers 2")
    assert (found.devices, found.program) == (devices, {"num-layers": "2"})


@pytest.mark.parametrize(
    "line",
    [
        "if grep -q x y; then L=4; fi",
        "grep -q x y && L=4",
        "f() { [ -d x ] || return; L=4; }; f",
        "for each in *.json; do L=$((L + 1)); done",
        "while ! ping; do ((L++)); done",
        "case $(hostname) in a*) L=4;; esac",
        "read L < file",
        "source absent.sh",
        "echo L=4 > made.sh; source made.sh",
        'eval "$(tool)"',
        "export $(cat .env)",
        "L=${L@Q}",
        "L=`echo 1``echo 2`",
        "X=$(hostname); : ${X:+$((L=5))}",
        "$(tool) L=4",
        "X=$(hostname); : ${X:-${L:=4}}; : ${X:+$((L++))}",
        'declare -A m=([a]=1 [b]=2); for L in "${m[@]}"; do :; done',
        'declare -A m=([1]=a [2]=b); for L in "${!m[@]}"; do :; done',
        "mapfile -t L <<< 4",
        "builtin export L=4",
        "L=$(echo 0,1 | awk -F, '{print NF}')",
        "[[ a1 =~ ^a[[:digit:]]$ ]] && L=4",
    ],
)
def test_what_may_have_changed_is_unknown_and_names_its_line(tmp_path, line):
    (tmp_path / "made.sh").write_text("L=2")
    found = launch(tmp_path, f"L=2\n{line}\nH=8\ntorchrun a.py --num-layers $L --hidden-size $H").program
    assert (
        found["num-layers"].startswith(UNKNOWN)
        and "line 2" in found["num-layers"]
        and found["hidden-size"] == "8"
    )


def test_what_both_branches_agree_on_stays_known(tmp_path):
    code = """source /usr/local/Ascend/ascend-toolkit/set_env.sh; L=2; A="--bf16"; B=(--swiglu)
    cd /no/such/folder || exit; if [ -d x ]; then L=2; A="$A --load x"; B+=(--finetune); else mkdir x; fi
    while true; do torchrun a.py --num-layers $L $A "${B[@]}" && break; sleep 9; done"""
    found = launch(tmp_path, code).program
    assert {name: value[:1] for name, value in found.items()} == {
        "num-layers": "2",
        "bf16": "",
        "load": UNKNOWN,
        "swiglu": "",
        "finetune": UNKNOWN,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCRIPT.replace("layers 32", "layers $(cat depth)"), "--num-layers depends on .* on line 14"),
        (
            SCRIPT.replace("torchrun", 'grep -q x y && SPEED_ARGS+=" --qk-layernorm"\ntorchrun'),
            "--qk-layernorm depends",
        ),
        (SCRIPT.replace("layers 32", "layers $DEPTH"), "a variable on line 14 that is empty or not set"),
        (SCRIPT.replace("--lr", "$(cat more) --lr"), "Its flags depend on"),
        (SCRIPT.replace("layers 32", "layers 999999999"), "over the limit"),
        (SCRIPT.replace("--hidden-size 4096", ""), "--hidden-size is missing"),
        (SCRIPT.replace("pretrain_gpt", "inference"), "does not train"),
        (SCRIPT + SCRIPT.replace("TP=8", "TP=4"), "more than one way"),
        (SCRIPT + 'A="', "line 48, .* never closed"),
        ("[ $# = 1 ] || exit 1\n" + SCRIPT, "ends on line 1, before it starts training"),
        ("set -u; A=$B\n" + SCRIPT, r"needs \$B, which is not set, on line 1"),
        ("declare -n A=B\n" + SCRIPT, "line 1, it has `declare -n`"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 99, "limit of"),
        ("f() { f; }; f", "limit of 100 levels"),
        ("i=0; while :; do ((i++)); done", "limit of about 10,000 steps"),
        ("#" * 2**18 + "\n", "larger than the limit"),
        ("read $(tool) <<< 1\n" + SCRIPT, "line 1, it assigns to something other than"),
        ("time TP=2\n" + SCRIPT, "line 1, it times an assignment"),
        ("echo hello", "No command"),
        ('{"model_type": "lama"}', "Did you mean 'llama'"),
        ('{"model_type": "llama"}', "no `num_hidden_layers`"),
        ('{"model_type": ', "not a JSON object"),
    ],
    ids=range(22),
)
def test_a_script_that_cannot_be_read_is_refused(tmp_path, text, message):
    (tmp_path / "a.sh").write_text(text)
    with pytest.raises(nbpkg.Error, match=message):
        read_recipe(tmp_path / "a.sh")


@pytest.mark.parametrize("module", ["tree_sitter", "tree_sitter_bash"])
def test_without_the_parser_a_script_says_what_to_install(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(nbpkg.Error, match=r'pip install "nbpkg\[plan\]"'):
        nbpkg.plan(LLAMA_7B)


def test_configs_and_saved_plans_need_no_parser():
    config = LLAMA_70B | {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512}
    code = f"""
import sys
sys.modules["tree_sitter"] = sys.modules["tree_sitter_bash"] = None
import nbpkg, nbpkg.planning.plan
assert nbpkg.load({str(SAMPLES / "v3" / "plan.json")!r}).flags()
assert nbpkg.plan({config!r}, devices=1, progress=False).flags()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
