"""A strategy as Megatron's flags, and as a changed copy of a launch script."""

import re
from collections.abc import Mapping
from typing import Any

from nbpkg.errors import Error
from nbpkg.planning.inputs import known_flags
from nbpkg.planning.inputs.from_script import launch_flags

_VALUE = r"""(?:[ \t]+|=)(\$\(\(.*?\)\)|"[^"\s]+"|'[^'\n]*'|(?:\$\{.*?\}|[\w$,.+*\[\]])+)"""
_PROGRAM = re.compile(r"""(?m)^(?!\s*(?:#|echo))[^#\n]*?\.py\b["']?(?=\s+(?:\\|"?\$|--))""")


def flags_of(row: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, str]:
    flags = {"tensor-model-parallel-size": row["tp"], "pipeline-model-parallel-size": row["pp"]}
    flags |= {"expert-model-parallel-size": row["ep"]} if row["ep"] > 1 else {}
    flags |= {
        "micro-batch-size": row["micro_batch"],
        "global-batch-size": meta["global_batch"],
        "seq-length": meta["seq_length"],
    }
    flags |= {
        name: ""
        for name, on in [
            ("sequence-parallel", row["sp"]),
            ("use-distributed-optimizer", row["distributed_optimizer"]),
        ]
        if on
    }
    flags |= {"recompute-granularity": row["recompute"]} if row["recompute"] != "none" else {}
    flags |= {"recompute-method": "uniform", "recompute-num-layers": 1} if row["recompute"] == "full" else {}
    if len(set(layers := row["layers"].split(","))) > 1:
        ends = {
            "decoder-first-pipeline-num-layers": layers[0],
            "decoder-last-pipeline-num-layers": layers[-1],
        }
        flags |= {"num-layer-list": row["layers"]} if meta["mindspeed"] else ends
    return {name: str(value) for name, value in flags.items()}


def spelled(flags: Mapping[str, str]) -> list[str]:
    return [f"--{name} {value}".strip() for name, value in flags.items()]


def changed_script(script: str, row: Mapping[str, Any], meta: Mapping[str, Any]) -> str:
    """The copy is read back, and must differ from the original in the strategy alone."""
    launcher, old, _ = launch_flags(script)
    new = flags_of(row, meta) | {"num-layers": str(sum(map(int, row["layers"].split(","))))}
    types = {"bfloat16": {"bf16": ""}, "float16": {"fp16": ""}}.get(meta["dtype"], {})
    if (
        old.get("max-position-embeddings", "").isdecimal()
        and int(old["max-position-embeddings"]) < meta["seq_length"]
    ):
        new["max-position-embeddings"] = str(meta["seq_length"])
    stale = {"bf16", "fp16", *["overlap-param-gather"] * (not row["distributed_optimizer"])}
    stale |= {
        name
        for name in old
        if known_flags.SEARCHED.fullmatch(name) or known_flags.OTHER_LAYOUTS.fullmatch(name)
    }
    wanted = {name: value for name, value in old.items() if name not in stale} | new | types
    cards = _cards(launcher, meta["devices"])
    for through_variables in (True, False):
        text = script
        for name, value in (old | launcher).items():
            if (wanted | launcher | cards).get(name) != value:
                text = _edited(text, name, bool(value), (wanted | cards).get(name), through_variables)
        added = "".join(
            f" \\\n    {flag}" for flag in spelled({k: v for k, v in wanted.items() if k not in old})
        )
        text = _PROGRAM.sub(r"\g<0>" + added.replace("\\", "\\\\"), text, count=1)
        if launch_flags(text)[:2] == (launcher | cards, wanted):
            return text
    raise Error(f"This script cannot be changed safely. Set these flags by hand: {' '.join(spelled(new))}")


def _cards(launcher: Mapping[str, str], devices: int) -> dict[str, str]:
    """New values for torchrun's or msrun's counts."""
    names = [name for name in ("nproc_per_node", "nproc-per-node", "local_worker_num") if name in launcher]
    if not names or not launcher[names[0]].isdecimal():
        return {}
    most = int(launcher[names[0]]) if launcher.keys() & {"nnodes", "worker_num"} else devices
    each = max(count for count in range(1, max(most, 1) + 1) if devices % count == 0)
    counts = {names[0]: each, "nnodes": devices // each, "worker_num": devices}
    return {name: str(count) for name, count in counts.items() if name in launcher}


def _edited(script: str, name: str, has_value: bool, value: str | None, through_variables: bool) -> str:
    flag = rf"(?<![\w-])--{re.escape(name)}(?![\w-]){_VALUE * has_value}"
    if value is None:
        script = re.sub(rf"(?m)^[ \t]*{flag}[ \t]*\\?[ \t]*\n(?=[ \t]*\S)", "", script)
        return re.sub(flag, "", script)
    found = re.search(flag, script)
    variable = (
        re.fullmatch(r'"?\$\{?(\w+)\}?"?', found[1]) if found and has_value and through_variables else None
    )
    assignment = variable and rf"(?m)^([ \t]*(?:export )?{variable[1]}=)(\d+|\$\{{\w+:-\d+\}})(?=\s|;|$)"
    if assignment and re.search(assignment, script):
        return re.sub(assignment, rf"\g<1>{value}", script)
    return re.sub(flag, f"--{name} {value}", script)
