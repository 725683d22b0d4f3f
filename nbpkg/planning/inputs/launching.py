"""A strategy as Megatron's flags, and as a changed copy of a launch script."""

import re
from collections.abc import Mapping

from nbpkg.errors import Error
from nbpkg.planning.inputs import known_flags
from nbpkg.planning.inputs.from_script import launch_flags
from nbpkg.planning.records import PlanMeta, StrategyRow

# A flag's value, as a script spells it.
_VALUE = r"""(?:[ \t]+|=)(\$\(\(.*?\)\)|"[^"\s]+"|'[^'\n]*'|(?:\$\{.*?\}|[\w$,.+*\[\]])+)"""
# The launch command, up to the end of the training program's name.
_PROGRAM = re.compile(r"""(?m)^(?!\s*(?:#|echo))[^#\n]*?\.py\b["']?(?=\s+(?:\\|"?\$|--))""")
_DTYPE_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}


def flags_of(row: StrategyRow, meta: PlanMeta) -> dict[str, str]:
    """Returns the flags that set a strategy, named without their dashes. A switch's value is empty."""
    flags: dict[str, int | str] = {
        "tensor-model-parallel-size": row["tp"],
        "pipeline-model-parallel-size": row["pp"],
    }
    if row["ep"] > 1:
        flags["expert-model-parallel-size"] = row["ep"]
    flags["micro-batch-size"] = row["micro_batch"]
    flags["global-batch-size"] = meta["global_batch"]
    flags["seq-length"] = meta["seq_length"]
    if row["sp"]:
        flags["sequence-parallel"] = ""
    if row["distributed_optimizer"]:
        flags["use-distributed-optimizer"] = ""
    if row["recompute"] != "none":
        flags["recompute-granularity"] = row["recompute"]
    if row["recompute"] == "full":
        flags["recompute-method"] = "uniform"
        flags["recompute-num-layers"] = 1
    layers = row["layers"].split(",")
    uneven = len(set(layers)) > 1
    if uneven and meta["mindspeed"]:
        flags["num-layer-list"] = row["layers"]
    elif uneven:
        flags["decoder-first-pipeline-num-layers"] = layers[0]
        flags["decoder-last-pipeline-num-layers"] = layers[-1]
    return {name: str(value) for name, value in flags.items()}


def spelled(flags: Mapping[str, str]) -> list[str]:
    """Returns each flag as a command line has it."""
    return [f"--{name} {value}".strip() for name, value in flags.items()]


def changed_script(script: str, row: StrategyRow, meta: PlanMeta) -> str:
    """Returns a script with a row's strategy. The copy is read back, and must differ in the strategy alone."""
    old = launch_flags(script)
    planned = flags_of(row, meta)
    planned["num-layers"] = str(sum(map(int, row["layers"].split(","))))
    positions = old.program.get("max-position-embeddings", "")
    if positions.isdecimal() and int(positions) < meta["seq_length"]:
        planned["max-position-embeddings"] = str(meta["seq_length"])

    program = {name: value for name, value in old.program.items() if not _is_stale(name, row)}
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


def _is_stale(name: str, row: StrategyRow) -> bool:
    """Returns whether a flag of the original is left out of the copy, unless the strategy sets it anew."""
    if name == "overlap-param-gather":
        return not row["distributed_optimizer"]
    if name in _DTYPE_FLAGS.values():
        return True
    return bool(known_flags.SEARCHED.fullmatch(name) or known_flags.OTHER_LAYOUTS.fullmatch(name))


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
