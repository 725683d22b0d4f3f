"""Words as bash expands them, and what is said when they cannot be known."""

import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.planning.inputs.launch import launch_of
from nbpkg.planning.inputs.recipe import read_recipe
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.interpreter import Interpreter
from nbpkg.planning.inputs.shell.text import UNKNOWN
from tests.planning.files import LLAMA_7B, LLAMA_70B
from tests.results.test_store import SAMPLES

SCRIPT = LLAMA_7B.read_text()
SNIPPETS = [
    "A=2; export B=$((A * (3 + $A) / 4))\nrun $B ${B}x '$B' \"$B y\" \\\n  ${C:-7} ${A:-7} ${A:+on} # a 'comment",
    'L=(\n --a 1  # isn\'t (this)\n "b c"\n)\nL+=(--d)\nrun "${L[@]}" ${L[@]} ${L[1]} ${#L[@]} "${L[*]}" ${L[-1]}',
    'X="\n --a \\\n --b=1\n"\nX="$X --c"; X+=" --d"\nrun $X $UNSET 2>&1 | cat',
    'N=3\nif [ "$N" -gt 4 ]; then M=a\nelif [[ $N == 3 && ! -z $N ]]; then\n M=b\nelse M=c; fi\nrun $M',
    '[ -z "$V" ] && V=1\n[ "$V" = 1 ] || V=2\nlet W=V+2\nrun $V $W $(expr $W \\* 2) $[W-5] $((10#08))',
    "cat <<EOF >/dev/null\nrun 'not this\nEOF\nrun a#b a\\\nb \"a $ b\" '' $'x\\ty' `# no` c \\ ",
    'f() { local a=$1; g; b=$a; }\ng() { a=${a}g; }\na=0; f "x y" z; run $a "$b"',
    'f() { shift; for each; do [ $each = c ] && break; r+=$each; done; return 1; }\nf a b bb c d || run $r "$@"',
    "case ab in a|b) x=1;; a*) x=2;& c) y=3;; *) x=4;; esac; case 1 in 1) z=a;;& *) z+=b;; esac; run $x $y $z",
    "x=1; (x=2; exit); x=3 true; echo 4 | read x; y=$(x=5; echo $x) ; { z=6; } & run $x $y $z",
    'declare -A m=([tp]=2 [pp]=4 ["a b"]=1); m[cp]=8; unset "m[pp]"\n'
    'for k in tp pp cp "a b"; do r+=" $k=${m[$k]}"; done; run $r ${#m[@]}',
    "p=/a/b.c.sh; run ${p##*/} ${p%.*} ${p%%.*} ${p/b/x} ${p//./_} ${p:1:3} ${p: -2} ${#p} ${p^^} ${p/#\\//x}",
    'IFS=, read -ra d <<< "0,1,,3"; read a b <<EOF\n 1 2 ${#d[@]}\nEOF\nn=b; run "${d[@]}" $a "$b" "${!n}"',
    "n=7; eval \"v$n=\\$((n * 2))\"; export E=1; H=2; bash -c 'run $0 $1 $E $H '$v7 zero one",
    "for ((i = 0; i < 5; i++)); do ((i % 2)) && continue; r+=$i; done\n"
    "until ((i < 2)); do i=$((i - 2)); done; run $r $i",
    'set -- -t 4 -v rest; while getopts "t:v" o; do r+=$o$OPTARG; done; shift $((OPTIND - 1)); run $r $# $1',
    'declare -i n=2+3; n+=1; printf -v s "%s-%d" a $n; run $s $(seq -s, 0 3) {1..3} $(echo a,b | cut -d, -f2)',
    '[[ llama-13b =~ -([0-9]+)b$ ]] && run ${BASH_REMATCH[1]} $(echo 0,1 | tr , " " | wc -w)',
    'while read -r k v; do r+="--$k=$v "; done <<-EOF\n\ta 1\n\tb 2\n\tEOF\nrun $r',
    'IFS=, read a b <<< "1,2,"; IFS=, read c d <<< "1,2,3,"; read <<< " x "; run "$a" "$b" "$d" "$REPLY"',
    'f() { run $# "$@"; }; a="$UNSET"; b=; f $a $b "$a" x$b',
    "for i in 1 2; do for j in a b; do r+=$i$j; [ $i = 2 ] && break 2; continue 2; done; done; run $r",
    "f() { { echo no; return; } > /dev/null; }; g() { echo yes; }; export -f g; run $(f) $(bash -c g)",
    'a=(x y z); unset "a[1]"; a+=(w); s=abcabc; run ${!a[@]} ${a[@]:0:1} ${s//?c/-} ${s#*b} ${s%b*} ${s^}',
]


def words_of(code, folder):
    shell = Interpreter(code, folder / "a.sh", {}, None)
    shell.run()
    (command,) = (each for each in shell.commands if each.words[0].string == "run")
    return [word.string for word in command.words[1:] if not word.is_placeholder]


def by_bash(code):
    program = f'run() {{ printf "%s\\0" "$@"; }}; export -f run\n{code}'
    done = subprocess.run(
        [shutil.which("bash"), "-c", program], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}
    )
    return done.stdout.split("\0")[:-1]


def launch(folder, code, **inputs):
    (folder / "a.sh").write_text(code)
    return launch_of(Script.open(folder / "a.sh", **inputs))


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_words_expand_as_in_bash(code, tmp_path):
    assert words_of(code, tmp_path) == by_bash(code) != []


SIGNS = ["+", "-", "*", "/", "%", "<<", ">>", "<", "==", "&", "|", "^", "&&", "||", "**"]
EXPRESSIONS = st.recursive(
    st.sampled_from(["7", "-3", "A", "$A", "${B}", "!A", "0x10"]),
    lambda each: (
        st.builds("{} {} {}".format, each, st.sampled_from(SIGNS), each)
        | st.builds("({} ? {} : {})".format, each, each, each)
    ),
    max_leaves=6,
)


@given(EXPRESSIONS)
def test_arithmetic_is_that_of_bash(tmp_path_factory, expression):
    code = f"A=5\nB=12\nrun $(({expression}))"
    assert words_of(code, tmp_path_factory.getbasetemp()) == (by_bash(code) or [UNKNOWN])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_as_people_save_it(tmp_path, encoding):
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
def test_each_launcher_counts_its_own_way(tmp_path, launcher, devices):
    found = launch(tmp_path, f"{launcher} --num-layers 2")
    assert (found.devices, found.program) == (devices, {"num-layers": "2"})


@pytest.mark.parametrize(
    "doubtful",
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
def test_what_may_have_changed_is_unknown_and_names_its_line(tmp_path, doubtful):
    (tmp_path / "made.sh").write_text("L=2")
    found = launch(tmp_path, f"L=2\n{doubtful}\nH=8\ntorchrun a.py --num-layers $L --hidden-size $H").program
    assert (
        found["num-layers"].startswith(UNKNOWN)
        and "line 2" in found["num-layers"]
        and found["hidden-size"] == "8"
    )


def test_what_holds_either_way_stays_known(tmp_path):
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
        ("echo hello", "No command"),
        ('{"model_type": "lama"}', "Did you mean 'llama'"),
        ('{"model_type": "llama"}', "no `num_hidden_layers`"),
        ('{"model_type": ', "not a JSON object"),
    ],
    ids=range(21),
)
def test_what_cannot_be_known_is_not_guessed(tmp_path, text, message):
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
