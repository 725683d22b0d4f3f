"""The interpreter expands words as bash does."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbpkg.planning.inputs.shell.interpreter import Interpreter
from nbpkg.planning.inputs.shell.text import UNKNOWN

SNIPPETS = [
    "A=1 A=2 true; f() { break; }; for i in 1 2; do f; done; run x$A $i $(bash -ec 'false; echo no')",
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
