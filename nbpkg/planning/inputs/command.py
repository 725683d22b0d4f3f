"""The command in a script that starts training."""

import math
import re
from typing import NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs import shell


class Launch(NamedTuple):
    """The command that starts training. Flags are named without their dashes, and a switch's value is empty."""

    launcher: dict[str, str]  # the flags of torchrun or msrun
    program: dict[str, str]  # the flags of the training program
    assumptions: list[str]
    variables: dict[str, str]

    @property
    def devices(self) -> int | None:
        """How many processes the launcher starts, on all nodes, if the script says."""
        given = {name.replace("-", "_"): value for name, value in self.launcher.items()}
        counts = (
            [given["worker_num"]]
            if "worker_num" in given
            else [given.get("nproc_per_node", ""), given.get("nnodes", "1")]
        )
        return math.prod(map(int, counts)) if all(count.isdecimal() for count in counts) else None


def launch_flags(script: str) -> Launch:
    """Returns the flags with which a script starts training. Of a flag given twice, the last counts."""
    variables: dict[str, list[str]] = {}
    commands = [words for words in shell.commands(script, variables) if words]
    launches = [
        words
        for words in commands
        if words[0] != "echo" and any(word.startswith("--num-layers") for word in words)
    ]
    if not launches:
        raise Error("No command in it has --num-layers. If the flags lie in another file, paste them in.")
    if len(launches) > 1:
        raise Error(f"It has {len(launches)} commands with --num-layers. Keep the one to plan.")
    launch = Launch({}, {}, [], {name: " ".join(values) for name, values in variables.items()})
    in_program = not any(word.endswith(".py") for word in launches[0])
    name = ""  # of the flag that the next words belong to
    for word in launches[0]:
        flags = launch.program if in_program else launch.launcher
        if not in_program and word.endswith(".py"):
            in_program, name = True, ""
        elif re.match(r"\d*>", word):  # a redirection
            name = ""
        elif word.startswith("--"):
            name, _, value = word[2:].partition("=")
            flags[name] = value
        elif name:
            flags[name] = f"{flags[name]} {word}".strip()
        elif in_program and shell.UNKNOWN in word and not flags:
            flags[word] = ""
    for words in commands:
        if words[0] in ("source", ".") and len(words) > 1:
            file = words[1].rpartition("/")[2].replace(shell.UNKNOWN, "…")
            launch.assumptions.append(f"{file}, which it sources, sets no flag")
    return launch
