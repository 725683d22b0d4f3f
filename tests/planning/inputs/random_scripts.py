"""Random launch scripts, generated from everyday constructs.

A template's <SLOT> is filled from the list of that name in `SLOTS`, whose entries are templates too. <V> and <W> are
variables, and stay the same within one template.
"""

import random
import re
from dataclasses import dataclass

VARIABLES = ["LAYERS", "HIDDEN", "TP", "GBS"]
MAX_DEPTH = 3  # below this, a slot that can hold itself takes the first entry of its list

NUMBERS = [
    "<N>",
    "$<V>",
    "${<V>}",
    "${UNSET:-<NUMBER>}",
    "${EMPTY:-<N>}",
    "${EMPTY-1}<N>",
    "${LATE:=<N>}",
    "<N>${FROM_ENV:+0}",
    "${FROM_ENV:-<N>}",
    "${1:-<N>}",
    "${2:-$<V>}",
    "$#",
    "${#MODEL}",
    "${MODEL##*-}",
    "${MODEL//[a-z-]/}",
    "${MODEL:5:1}",
    "${SIZES[1]}",
    "${SIZES[-1]}",
    "${#SIZES[@]}",
    "${PRESET[$SIZE]}",
    "${!POINTER}",
    "$((<SUM>))",
    "$(( <SUM> ))",
    "$[<V> + <N>]",
    "$(expr $<V> + <N>)",
    "`expr $<V> \\* <N>`",
    "$(echo $<V>)",
]
SUMS = [
    "<V> + <N>",
    "$<V> * ${<W>}",
    "(<SUM>) * <N>",
    "<V> + <W> * <N> - 1",
    "9 + (1 - <V>) / <N>",
    "9 + -<V> % <N>",
    "2 ** <N> / 2",
    "<V> << 1 | 1",
    "<V> > <N> ? <W> : <N>",
    "(<V> == <W> || !UNSET) + <N>",
    "010 + 0x10 + 10#08",
    "SIZES[0] + <V>",
]
TESTS = [
    '[ "$<V>" -gt <N> ]',
    '[ "$SIZE" = <SIZE> ]',
    '[ -z "$FROM_ENV" ]',
    '[ -n "$1" -a $<V> -ne <N> ]',
    "test $# -ge 1",
    "[[ $SIZE == s* ]]",
    '[[ $SIZE != "s*" && <V> -le <N> ]]',
    "[[ $MODEL =~ ^gpt2-[0-9]+$ ]]",
    "[[ -v FROM_ENV || $<V> < $<W> ]]",
    "(( <V> % 2 ))",
    "(( <SUM> > 8 ))",
    "$ENABLED",
    "! [ $<V> -eq <N> ]",
    "<TEST> && <TEST>",
    "<TEST> || <TEST>",
    "<UNKNOWN_TEST>",
]
UNKNOWN_TESTS = [
    "[ -d /dev ]",
    "[ -f /no/such/file ]",
    "command -v no_such_tool > /dev/null",
    '[ "$(date +%Y)" -gt 2000 ]',
    "grep -q word /dev/null",
]
SIMPLE_STATEMENTS = [
    "<V>=<NUMBER>",
    '<V>="<NUMBER>"',
    "export <V>=<NUMBER>",
    "declare <V>='<N>'",
    "<V>=<N> true",
    "(( <V> = <SUM> ))",
    "((<V> *= <N>))",
    "((<V>++))",
    'let "<V> += <N>"',
    "printf -v <V> %d <NUMBER>",
    'EXTRA="$EXTRA <FLAG>"',
    'EXTRA+=" <FLAG>"',
    "EXTRA=${EXTRA/--swiglu/}",
    "MORE+=(<FLAG>)",
    'MORE=("${MORE[@]}" <FLAG>)',
    "SIZES[1]=<NUMBER>",
    "PRESET[<SIZE>]=<NUMBER>",
    "SIZE=<SIZE>",
    "unset FROM_ENV",
    "unset EXTRA MORE",
    "shift",
    "set -- <N> <N>",
    'eval "<V>=\\$<W>"',
    "bash -c '<V>=<N>'",
    "echo <N> | read <V>",
    'read <V> <W> <<< "<N> <N>"',
    'echo "<V>=<N>; # --num-layers <N>"',
]
STATEMENTS = [
    *["<SIMPLE>"] * 8,
    "<SIMPLE>  # it's not <V>=<N>",
    "# <SIMPLE>\n<SIMPLE>; <SIMPLE>",
    "<TEST> && <SIMPLE>",
    "<TEST> && <SIMPLE> || <SIMPLE>",
    "<TEST> || { <SIMPLE>; <SIMPLE>; }",
    "if <TEST>; then\n<STATEMENT>\nfi",
    "if <TEST>\nthen\n<STATEMENT>\nelif <TEST>; then\n<STATEMENT>\nelse\n<STATEMENT>\nfi",
    'case "$SIZE" in\nsmall) <SIMPLE> ;;\nmedium | l*)\n<STATEMENT>\n;;\n*) <SIMPLE> ;;\nesac',
    "(\n<STATEMENT>\n)",
    "for i in 1 2; do\n<STATEMENT>\ndone",
    'for size in "${SIZES[@]}"; do\n<V>=$size\n<TEST> && break\ndone',
    "for i in {1..3}; do\n<TEST> && continue\n<V>=$((<V> + i))\ndone",
    "for ((i = 0; i < <N>; i++)); do EXTRA+=' '; ((<V> += 2)); done",
    "while [ $<V> -lt 9 ]; do <V>=$((<V> + 4)); done",
    "never_called() {\n<STATEMENT>\n}",
    "set_it() { <V>=${1:-<N>}; }\n<SIMPLE>\nset_it <NUMBER>",
    "function scoped {\nlocal <V>=$1\n<SIMPLE>\n<W>=$((<V> + 1))\n}\nscoped <NUMBER>",
    "early() {\n<TEST> && return\n<SIMPLE>\n}\nearly",
    "twice() { <W>=<N>; echo $(($1 * 2)); }\n<V>=$(twice <NUMBER>)",
    "cat > notes.txt <<EOF\n<V>=<N>\ntorchrun pretrain_gpt.py --num-layers $<V>\nEOF",
    "read -r -d '' EXTRA <<EOF\n<FLAG>\n<FLAG>\nEOF",
    "EXTRA=$(cat <<'END'\n--seed <N>\nEND\n)",
]
LAUNCHERS = [
    "torchrun --nproc_per_node $CARDS --nnodes $NODES --node_rank 0 pretrain_gpt.py",
    "torchrun $DISTRIBUTED pretrain_gpt.py",
    "torchrun --nnodes=<COUNT> --nproc-per-node=<COUNT> -m training.pretrain",
    'torchrun --standalone --nproc_per_node "$CARDS" pretrain_gpt.py',
    "python -m torch.distributed.run $DISTRIBUTED pretrain_gpt.py",
    "python3 -u -m torch.distributed.launch --nproc_per_node=${CARDS} pretrain_gpt.py",
    "msrun --worker_num $((CARDS * NODES)) --local_worker_num $CARDS --join=True pretrain_gpt.py",
    "deepspeed --num_nodes $NODES --num_gpus <COUNT> pretrain_gpt.py",
    "srun torchrun $DISTRIBUTED pretrain_gpt.py",
    "srun --nodes=$NODES --ntasks-per-node=$CARDS python pretrain_gpt.py",
]
LAUNCHES = [
    '<COMMAND> "${MORE[@]}"',
    "<COMMAND> ${MORE[@]} 2>&1 | tee train.log",
    "OMP_NUM_THREADS=1 <COMMAND> > train.log",
    "exec <COMMAND>",
    'train() {\nlocal <V>=$1\n<COMMAND> "${@:2}"\n}\n<SIMPLE>\ntrain <NUMBER> <FLAG>',
    "if <TEST>; then\n<COMMAND>\nelse\n<COMMAND>\nfi",
    "(\n<SIMPLE>\n<COMMAND>\n)",
    'CMD="<BARE_COMMAND>"\n<SIMPLE>\n<RUN_CMD>',
    'CMD=(<BARE_COMMAND>)\n"${CMD[@]}" <FLAG>',
]
SLOTS = {
    "N": ["2", "1", "3", "4", "8"],
    "COUNT": ["2", "1", "4", "8"],
    "SIZE": ["small", "medium", "large"],
    "BOOLEAN": ["true", "false"],
    "NUMBER": NUMBERS,
    "SUM": SUMS,
    "TEST": TESTS,
    "UNKNOWN_TEST": UNKNOWN_TESTS,
    "SIMPLE": SIMPLE_STATEMENTS,
    "STATEMENT": STATEMENTS,
    "FLAG": [
        "--swiglu",
        "--sequence-parallel",
        "--use-flash-attn",
        "--seed <N>",
        "--seq-length=$<V>",
        "--pipeline-model-parallel-size $<V>",
        "--tensor-model-parallel-size <N>",
    ],
    "TP": ["--tensor-model-parallel-size $TP", "--tensor-model-parallel-size=${TP}", "--bf16"],
    "SOURCE": ["", "", 'source "$(dirname "$0")/common.sh"', '. "$(dirname "${BASH_SOURCE[0]}")"/common.sh'],
    "LAUNCHER": LAUNCHERS,
    "BARE_COMMAND": ["<LAUNCHER> $SHAPE --global-batch-size $GBS <TP> $EXTRA"],
    "COMMAND": [
        "<BARE_COMMAND>",
        '<LAUNCHER> \\\n  $SHAPE \\\n  <TP> \\\n  --global-batch-size "$GBS" \\\n  <FLAG> \\\n  ${EXTRA}',
        "<LAUNCHER> --num-layers <NUMBER> <FLAG> `# note` --save 'my runs/$1' <TP> $EXTRA",
    ],
    "RUN_CMD": ["$CMD", "eval $CMD", 'eval "$CMD <FLAG>"', 'bash -c "$CMD"'],
    "LAUNCH": LAUNCHES,
}
OPENING = """\
#!/bin/bash
LAYERS=<N>
HIDDEN="<N>"
TP=${TP:-<N>}
GBS=$((TP * <N>))
CARDS=<COUNT> NODES=<COUNT>
SIZE=<SIZE>; MODEL=gpt2-<N>; ENABLED=<BOOLEAN>; EMPTY=; POINTER=<V>
SIZES=(<N> <N> <N>)
declare -A PRESET=([small]=<N> [medium]=<N> [large]=<N>)
<SOURCE>"""
ENDING = """\
DISTRIBUTED="--nproc_per_node $CARDS --nnodes $NODES --master_port 6000"
SHAPE="
    --num-layers $LAYERS \\
    --hidden-size ${HIDDEN}
"
SHAPE=${SHAPE//$'\\n'/ }
<LAUNCH>
"""


@dataclass(frozen=True)
class Case:
    """A script, the common.sh beside it, and what it is started with."""

    text: str
    common: str
    env: dict[str, str]
    args: list[str]


def case_of(seed):
    rng = random.Random(seed)
    body = ["<STATEMENT>"] * rng.randint(1, 5)
    return Case(
        text="\n".join(fill(template, rng) for template in [OPENING, *body, ENDING]),
        common=fill("<STATEMENT>\n<SIMPLE>\n", rng),
        env=rng.choice([{}, {"FROM_ENV": "6"}, {"TP": "4", "FROM_ENV": ""}]),
        args=rng.choice([[], ["5"], ["7", "6"]]),
    )


def fill(template, rng, depth=0):
    variables = dict(zip("VW", rng.sample(VARIABLES, 2), strict=True))

    def filled(match):
        slot = match[1]
        if slot in variables:
            return variables[slot]
        is_too_deep = depth > MAX_DEPTH and slot in ("NUMBER", "SUM", "TEST", "STATEMENT")
        return fill(SLOTS[slot][0] if is_too_deep else rng.choice(SLOTS[slot]), rng, depth + 1)

    return re.sub(r"<([A-Z_]+)>", filled, template)
