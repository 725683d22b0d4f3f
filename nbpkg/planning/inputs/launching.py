"""A strategy as Megatron's flags, and as a changed copy of a launch script."""

import re
from collections.abc import Collection, Mapping

from nbpkg.errors import Error
from nbpkg.planning.inputs.command import launch_flags
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.records import PlanMeta

# A flag's value, as a script spells it.
_VALUE = r"""(?:[ \t]+|=)(\$\(\(.*?\)\)|"[^"\s]+"|'[^'\n]*'|(?:\$\{.*?\}|[\w$,.+*\[\]])+)"""
# The launch command, up to the end of the training program's name.
_PROGRAM = re.compile(r"""(?m)^(?!\s*(?:#|echo))[^#\n]*?\.py\b["']?(?=\s+(?:\\|"?\$|--))""")
_DTYPE_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}


def run_flags(flags: Flags, seq_length: int) -> dict[str, str]:
    """Returns those of a run's flags that set its strategy, and its length, named without their dashes."""
    others = flags.with_strategy({}).given
    planned = {name: value for name, value in flags.given.items() if name not in others}
    return planned | {"seq-length": str(seq_length)}


def spelled(flags: Mapping[str, str]) -> list[str]:
    """Returns each flag as a command line has it."""
    return [f"--{name} {value}".strip() for name, value in flags.items()]


def unspelled(text: str) -> dict[str, str]:
    """Returns the flags in a text that `spelled` made."""
    pairs = (flag.strip().partition(" ") for flag in f" {text}".split(" --")[1:])
    return {name: value for name, _, value in pairs}


def changed_script(script: str, planned: Mapping[str, str], dropped: Collection[str], meta: PlanMeta) -> str:
    """Returns a script with the `planned` strategy. The copy is read back, and must differ in the strategy alone."""
    old, planned = launch_flags(script), dict(planned)
    positions = old.program.get("max-position-embeddings", "")
    if positions.isdecimal() and int(positions) < meta["seq_length"]:
        planned["max-position-embeddings"] = str(meta["seq_length"])

    staying = Flags(old.program).with_strategy({}).given
    gone = {*dropped, *_DTYPE_FLAGS.values()}
    program = {name: value for name, value in staying.items() if name not in gone}
    program.update(planned)
    if meta["dtype"] in _DTYPE_FLAGS:
        program[_DTYPE_FLAGS[meta["dtype"]]] = ""
    launcher = old.launcher | _card_counts(old.launcher, meta["devices"])
    added = spelled({name: value for name, value in program.items() if name not in old.program})
    added_lines = "".join(f" \\\n    {flag}" for flag in added)

    before, after = old.program | old.launcher, program | launcher
    for through_variables in (True, False):
        text = script
        for name, value in before.items():
            if name not in after:
                text = _without_flag(text, name, bool(value))
            elif after[name] != value:
                text = _with_value(text, name, bool(value), after[name], through_variables)
        text = _PROGRAM.sub(lambda found: found[0] + added_lines, text, count=1)
        copy = launch_flags(text)
        if copy.launcher == launcher and copy.program == program:
            return text
    raise Error(
        f"This script cannot be changed safely. Set these flags by hand: {' '.join(spelled(planned))}"
    )


def _card_counts(launcher: Mapping[str, str], devices: int) -> dict[str, str]:
    """Returns new values for torchrun's or msrun's counts of processes and nodes."""
    names = [name for name in ("nproc_per_node", "nproc-per-node", "local_worker_num") if name in launcher]
    if not names or not launcher[names[0]].isdecimal():
        return {}
    counts_nodes = "nnodes" in launcher or "worker_num" in launcher
    most = int(launcher[names[0]]) if counts_nodes else devices
    per_node = max(count for count in range(1, max(most, 1) + 1) if devices % count == 0)
    counts = {names[0]: per_node, "nnodes": devices // per_node, "worker_num": devices}
    return {name: str(count) for name, count in counts.items() if name in launcher}


def _flag_pattern(name: str, has_value: bool) -> str:
    pattern = rf"(?<![\w-])--{re.escape(name)}(?![\w-])"
    return pattern + _VALUE if has_value else pattern


def _without_flag(script: str, name: str, has_value: bool) -> str:
    flag = _flag_pattern(name, has_value)
    on_its_own_line = rf"(?m)^[ \t]*{flag}[ \t]*\\?[ \t]*\n(?=[ \t]*\S)"
    return re.sub(flag, "", re.sub(on_its_own_line, "", script))


def _with_value(script: str, name: str, has_value: bool, value: str, through_variables: bool) -> str:
    """Returns a script in which a flag has a new value, or with `through_variables` the variable that it reads."""
    flag = _flag_pattern(name, has_value)
    found = re.search(flag, script)
    if found and has_value and through_variables:
        variable = re.fullmatch(r'"?\$\{?(\w+)\}?"?', found[1])
        if variable:
            assignment = rf"(?m)^([ \t]*(?:export )?{variable[1]}=)(\d+|\$\{{\w+:-\d+\}})(?=\s|;|$)"
            if re.search(assignment, script):
                return re.sub(assignment, rf"\g<1>{value}", script)
    return re.sub(flag, f"--{name} {value}", script)
