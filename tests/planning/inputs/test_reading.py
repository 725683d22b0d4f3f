import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbpkg
from nbpkg.planning.inputs import shell
from nbpkg.planning.inputs.command import launch_flags
from nbpkg.planning.inputs.launching import changed_script
from nbpkg.planning.inputs.reading import read_recipe
from nbpkg.planning.strategy import Strategy
from tests.planning.files import LLAMA_7B

SCRIPT = LLAMA_7B.read_text()
SNIPPETS = [
    "A=2; export B=$((A * (3 + $A) / 4))\nrun $B ${B}x '$B' \"$B y\" \\\n  ${C:-7} ${A:-7} ${A:+on} # a 'comment",
    'L=(\n --a 1  # isn\'t (this)\n "b c"\n)\nL+=(--d)\nrun "${L[@]}" ${L[@]} ${L[1]} ${#L[@]}',
    'X="\n --a \\\n --b=1\n"\nX="$X --c"; X+=" --d"\nrun $X $UNSET 2>&1 | cat',
    'N=3\nif [ "$N" -gt 4 ]; then M=a\nelif [[ $N == 3 ]]; then\n M=b\nelse M=c; fi\nrun $M',
    '[ -z "$V" ] && V=1\n[ "$V" = 1 ] || V=2\nlet W=V+2\nrun $V $W $(expr $W \\* 2)',
    "cat <<EOF >/dev/null\nrun 'not this\nEOF\nrun a#b",
]


def read(tmp_path, text, encoding="utf-8", name="a.sh"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_recipe(tmp_path / name)


def words_of(script):
    (words,) = (words[1:] for words in shell.commands(script) if words[:1] == ["run"])
    return [word for word in words if word != "2>&1"]


def by_bash(script):
    program = 'run() { printf "%s\\n" "$@"; }\n' + script
    return subprocess.run(
        [shutil.which("bash"), "-c", program], capture_output=True, text=True
    ).stdout.splitlines()


@pytest.mark.parametrize("script", SNIPPETS, ids=range(len(SNIPPETS)))
def test_words_expand_as_in_bash(script):
    assert words_of(script) == by_bash(script) != []


TERMS = st.sampled_from(["7", "A", "$A", "${B}"])


@given(
    st.recursive(
        TERMS,
        lambda each: (
            st.builds("({}{}{})".format, each, st.sampled_from("+*"), each) | st.builds("{}/3".format, each)
        ),
        max_leaves=6,
    )
)
def test_arithmetic_is_that_of_bash(expression):
    script = f"A=5\nB=12\nrun $(({expression}))"
    assert words_of(script) == by_bash(script)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_as_people_save_it(tmp_path, encoding):
    text = SCRIPT.replace("TP=8", "TP=8  # 张量并行").replace(" \\\n", " \\ \n").replace("\n", "\r\n")
    recipe = read(tmp_path, text, encoding)
    assert recipe == read_recipe(LLAMA_7B)
    assert (recipe.flags.number("global-batch-size"), recipe.workload.ffn, recipe.devices) == (128, 11008, 8)


def test_nothing_is_run_and_nothing_is_ignored(tmp_path):
    more = f"--save $(touch {tmp_path}/ran) --brand-new 3 --hybrid-attention-ratio 0.5 --lr"
    recipe = read(tmp_path, SCRIPT.replace("--lr", more))
    assert recipe.undecided == ["--brand-new", "--hybrid-attention-ratio"]
    assert not recipe.params_exact and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCRIPT.replace("layers 32", "layers $(cat depth)"), "--num-layers depends on a command"),
        (
            SCRIPT.replace("torchrun", 'if grep -q x y; then SPEED_ARGS+=" --fp16"; fi\ntorchrun').replace(
                "--bf16", ""
            ),
            "--fp16 depends",
        ),
        (SCRIPT.replace("layers 32", "layers $DEPTH"), "Is its variable set"),
        (SCRIPT.replace("layers 32", "layers 999999999"), "over the limit"),
        (SCRIPT.replace("--hidden-size 4096", ""), "--hidden-size is missing"),
        (SCRIPT + 'A="', "never closed"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 99, "limit of 1 MiB"),
        ("echo hello", "No command"),
        ('{"model_type": "lama"}', "Did you mean 'llama'"),
        ('{"model_type": "llama"}', "no `num_hidden_layers`"),
        ('{"model_type": ', "not a JSON object"),
    ],
    ids=range(11),
)
def test_what_cannot_be_known_is_not_guessed(tmp_path, text, message):
    with pytest.raises(nbpkg.Error, match=message):
        read(tmp_path, text)


@given(
    st.sampled_from([1, 2]),
    st.sampled_from(["32", "16,16", "7,9,9,7"]),
    st.sampled_from(["none", "full"]),
    st.booleans(),
)
def test_bash_gives_the_copy_the_planned_flags(tp, layers, recompute, sp):
    stages = tuple(map(int, layers.split(",")))
    sp = sp and tp > 1
    strategy = Strategy(
        stages,
        tp=tp,
        etp=tp,
        sp=sp,
        micro_batches=64,
        recompute=recompute,
        recompute_layers=int(recompute == "full"),
    )
    meta = {"global_batch": 64, "seq_length": 4096, "mindspeed": False, "dtype": "bfloat16", "devices": 16}
    copy = changed_script(SCRIPT, strategy.flags(False), [], meta)
    launcher, flags, *_ = launch_flags(
        " ".join(by_bash(copy.replace("torchrun", "run").replace("tee train.log", "cat")))
    )
    assert (launcher["nnodes"], flags["tensor-model-parallel-size"], flags["global-batch-size"]) == (
        "2",
        str(tp),
        "64",
    )
    assert ("sequence-parallel" in flags, flags.get("recompute-granularity", "none")) == (sp, recompute)
    assert flags.get("decoder-first-pipeline-num-layers") == ("7" if "7" in layers else None)
    assert flags["data-path"] == "corpus_text_document"
