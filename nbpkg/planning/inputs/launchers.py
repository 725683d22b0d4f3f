"""The programs that start a process on each card, and the flags that tell them how many."""

import math
import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """The flags are spelled with dashes, whichever way a script spells them."""

    name: str
    per_node: str
    nodes: str = ""
    total: str = ""


TORCHRUN = Launcher("torchrun", "nproc-per-node", nodes="nnodes")
SRUN = Launcher("srun", "ntasks-per-node", nodes="nodes", total="ntasks")
_BY_COMMAND = {
    "torchrun": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "msrun": Launcher("msrun", "local-worker-num", total="worker-num"),
    "deepspeed": Launcher("deepspeed", "num-gpus", nodes="num-nodes"),
    "srun": SRUN,
}
SHORT_FLAGS = {"-N": "nodes", "-n": "ntasks"}  # srun's


def launcher_named(word: str) -> Launcher | None:
    return _BY_COMMAND.get(posixpath.basename(word))


def batch_directives(code: str) -> dict[str, str]:
    """Returns the counts in a script's #SBATCH lines, which srun takes for its own."""
    lines = " ".join(re.findall(r"(?m)^#SBATCH\b([^#\n]*)", code))
    found = re.findall(r"(-[Nn]|--(?:nodes|ntasks|ntasks-per-node))[= ]?\s*(\d+)(?=\s|$)", lines)
    return {SHORT_FLAGS.get(name, name[2:]): count for name, count in found}


def process_count(launcher: Launcher | None, flags: Mapping[str, str]) -> int | None:
    """Returns how many processes start, on all nodes, or None if the flags do not say."""
    if launcher is None:
        return None
    if launcher.total in flags:
        counts = [flags[launcher.total]]
    elif launcher.name == "deepspeed" and re.fullmatch(r"([\w.-]+:\d+(,\d+)*@?)+", flags.get("include", "")):
        return sum(host.count(",") + 1 for host in flags["include"].split("@"))
    else:
        by_default = "1" if launcher in (TORCHRUN, SRUN) else ""
        one_node = "" if "hostfile" in flags or not launcher.nodes else "1"
        counts = [flags.get(launcher.per_node, by_default), flags.get(launcher.nodes, one_node)]
        if launcher == SRUN and not {launcher.per_node, launcher.nodes} & flags.keys():
            return None
    counts = [re.sub(r"^(\d+):\1$", r"\1", count) for count in counts]  # as in --nnodes 2:2
    return math.prod(map(int, counts)) if all(re.fullmatch(r"\d{1,9}", count) for count in counts) else None
