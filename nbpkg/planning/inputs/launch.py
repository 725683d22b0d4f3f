"""Find the command in a script that starts training, and parse its launcher's and its program's flags."""

import math
import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs.flags import UNKNOWN_ADVICE, newest_name, table
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.interpreter import Interpreter
from nbpkg.planning.inputs.shell.shell import Command
from nbpkg.planning.inputs.shell.text import UNKNOWN, Text, join, why_unknown


class Launcher(NamedTuple):
    """A program that starts a process on each device, and its flags for their counts, spelled with dashes."""

    name: str
    per_node: str
    nodes: str = ""
    total: str = ""


TORCHRUN = Launcher("torchrun", "nproc-per-node", nodes="nnodes")
SRUN = Launcher("srun", "ntasks-per-node", nodes="nodes", total="ntasks")
_LAUNCHERS = {
    "torchrun": TORCHRUN,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
    "msrun": Launcher("msrun", "local-worker-num", total="worker-num"),
    "deepspeed": Launcher("deepspeed", "num-gpus", nodes="num-nodes"),
    "srun": SRUN,
}
_SRUN_SHORT_FLAGS = {"-N": "nodes", "-n": "ntasks"}
_NOT_TRAINING = re.compile(r"infer|evaluat|generat|chat|convert|preprocess|server")
_FSDP_PROGRAM = "train_fsdp2.py"
_MODEL_FLAG = re.compile(r"--(num[-_]layers|hidden[-_]size)(=|$)")
# A flag's name after one hyphen, after the dash that a word processor makes of two, or after nothing.
_MISTYPED_FLAG = re.compile(r"([-\u2010-\u2015\u2212\uff0d]*)([a-z][\w-]+)(=.*)?")


@dataclass
class FlagUse:
    """One occurrence of a flag on the command line."""

    name: str  # without its leading dashes
    word: Text  # the name as it was typed
    values: list[Text] = field(default_factory=list)
    missing: str = ""  # why it has no value, if an unset variable stood there

    @property
    def value(self) -> str:
        """Its words joined by spaces or, if they are unknown, UNKNOWN followed by the reason."""
        missing = "" if any(each.string for each in self.values) else self.missing
        reason = why_unknown(self.word, *self.values) or missing
        return _decoded(UNKNOWN + reason if reason else " ".join(each.string for each in self.values))


@dataclass
class Launch:
    """How a script starts training."""

    started_by: Launcher | None
    launcher_words: list[Text]  # from the launcher's name up to the program's
    launcher_flags: list[FlagUse]
    end: int | None  # the offset in the script at which more flags could be added
    variables: dict[str, str]  # the environment variables that the script exports
    sbatch: dict[str, str]  # the counts in its #SBATCH lines, which srun inherits
    exits: int  # at how many places the script may end early
    config_file: str | None = None  # the YAML file of train_fsdp2.py, or "". None for any other program
    program_flags: list[FlagUse] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why the program would reject its command line

    @property
    def program(self) -> dict[str, str]:
        """The program's flags by name. A switch's value is empty, and the last of a repeated flag wins."""
        return {each.name: each.value for each in self.program_flags}

    @property
    def launcher(self) -> dict[str, str]:
        return {each.name: each.value for each in self.launcher_flags}

    @property
    def devices(self) -> int | None:
        """How many processes start, on all nodes, if the script says."""
        flags = self.launcher
        if self.started_by == SRUN:
            overrides_total = {SRUN.nodes, SRUN.per_node} <= flags.keys()
            inherited = {k: v for k, v in self.sbatch.items() if not (overrides_total and k == SRUN.total)}
            flags = inherited | flags
        return _process_count(self.started_by, flags) if self.started_by else None

    @property
    def devices_hint(self) -> str:
        """Why `devices` is unknown, as the end of a sentence."""
        for name, value in self.launcher.items():
            if name in (self.started_by or ()) and UNKNOWN in value:
                return f": --{name} depends on {value[1:]}"
        return ""


def launch_of(script: Script) -> Launch:
    """Returns how a script starts training. Raises Error unless there is exactly one way."""
    shell = Interpreter(script.code, script.path, script.environment, script.arguments)
    shell.run()
    commands = [command for command in shell.commands if _model_index(command) >= 0 and _trains(command)]
    if not commands:
        raise Error(_why_no_training(shell))
    first, *others = (_parse_command(command, script, shell) for command in commands)
    for command, launch in zip(commands[1:], others, strict=True):
        if any(
            getattr(launch, name) != getattr(first, name) for name in ("program", "devices", "config_file")
        ):
            places = " and ".join(dict.fromkeys([commands[0].where, command.where]))
            raise Error(f"It may start training in more than one way, on {places}. Keep the one to plan.")
    return first


def files_read_by(script: Script) -> list[Path]:
    """Returns the files that a script sources or runs with bash, as far as it can be read."""
    shell = Interpreter(script.code, script.path, script.environment, script.arguments)
    with suppress(Error, RecursionError):
        shell.run()
    return shell.files


def _decoded(string: str) -> str:
    """Returns the Python string for the interpreter's bytes."""
    return os.fsdecode(string.encode("latin-1", errors="replace"))


def _launcher(word: Text) -> Launcher | None:
    return _LAUNCHERS.get(posixpath.basename(word.string))


def _model_index(command: Command) -> int:
    """Returns which word is the first flag that only a model has, or the first after train_fsdp2.py, or else -1."""
    names = [posixpath.basename(word.string) for word in command.words]
    if _FSDP_PROGRAM in names[:-1] and (any(map(_launcher, command.words)) or "python" in names[0]):
        return names.index(_FSDP_PROGRAM) + 1
    return next((index for index, word in enumerate(command.words) if _MODEL_FLAG.match(word.string)), -1)


def _python_file(command: Command) -> str:
    files = (word.string for word in command.words if word.string.endswith(".py"))
    return posixpath.basename(next(files, ""))


def _trains(command: Command) -> bool:
    return "train" in _python_file(command) or not _NOT_TRAINING.search(_python_file(command))


def _why_no_training(shell: Interpreter) -> str:
    for command in shell.commands:
        if _model_index(command) >= 0:
            return f"It runs {_decoded(_python_file(command))}, which does not train."
        if any(map(_launcher, command.words)):
            if reason := _decoded(why_unknown(*command.words) or join(command.words).missing):
                return f"The command on {command.where} has no --num-layers, unless that comes from {reason}."
            return f"No command in it has --num-layers, not even the launcher's on {command.where}."
    if shell.ending:
        unset = f", with {', '.join(shell.assumed)} unset" if shell.assumed else ""
        return (
            f"It {shell.ending}, before it starts training{unset}. Pass `env=` or `args=` if it expects them."
        )
    return "No command in it has --num-layers."


def _parse_command(command: Command, script: Script, shell: Interpreter) -> Launch:
    program = _program_index(command.words[: _model_index(command)])
    first = next((index for index in range(program, -1, -1) if _launcher(command.words[index])), program)
    launcher, words = _launcher(command.words[first]), command.words[first:program]
    launcher_flags, sbatch = _launcher_flags(words, launcher), _sbatch_counts(script.code)
    exits, unset = len(shell.exits), list(shell.assumed)
    launch = Launch(launcher, words, launcher_flags, command.end, command.environment, sbatch, exits)
    words = command.words[program + 1 :]
    if _python_file(command) == _FSDP_PROGRAM:
        if reason := words[0].unknown or (not words[0].string and words[0].missing):
            raise Error(f"Its YAML file depends on {_decoded(reason)}. {UNKNOWN_ADVICE}")
        launch.config_file = "" if words[0].string.startswith("-") else _decoded(words.pop(0).string)
    for word in words:
        _add_program_word(launch, word, script, unset)
    for flag in launcher_flags:
        if flag.name in (launcher or ()):
            unset += join([flag.word, *flag.values]).unset
    for flag in launch.program_flags:
        row = table().get(flag.name)
        # An unset variable leaves no placeholder in an array, or in a function's arguments.
        if row and row.takes in ("int", "float") and not flag.value:
            flag.missing = f"a variable{_on_line(script, flag.word)} that is empty or not set"
        if not row or row.cost != "none":
            unset += [name for text in (flag.word, *flag.values) for name in text.unset]
    if names := dict.fromkeys(each.partition(" ")[0] for each in unset):
        launch.assumptions.append(f"{', '.join(names)} not set")
    for name in dict.fromkeys(shell.skipped):
        launch.assumptions.append(f"{_decoded(name)}, which it sources, sets no flag")
    if any("_" in flag.word.string and "_" not in flag.name for flag in launch.program_flags):
        launch.assumptions.append("its program takes flags with underscores, as Megatron's own does not")
    return launch


def _on_line(script: Script, word: Text) -> str:
    origin = next((piece.origin for piece in word if piece.origin is not None), None)
    return "" if origin is None else f" on line {script.code.count(chr(10), 0, origin) + 1}"


def _program_index(words: list[Text]) -> int:
    """Returns which of the words before the model's flags is the training program."""
    is_flag = [word.string.startswith("-") for word in words]
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1].string in ("-m", "--module") and not is_flag[index]
        if (word.string.endswith(".py") or is_module) and not _launcher(word):
            return index
    # Otherwise it is the first word after the launcher that is neither a flag nor a flag's value.
    bare = [index for index in range(1, len(words)) if not is_flag[index - 1] and not is_flag[index]]
    return bare[0] if bare and _launcher(words[0]) else 0


def _long_flag(word: Text, name: str) -> FlagUse:
    """Parses `--name` or `--name=value`."""
    if (equals := word.string.find("=")) < 0:
        return FlagUse(name, word)
    value = word[equals + 1 :]
    return FlagUse(name, word[:equals], [value], value.missing)


def _launcher_flags(words: list[Text], launcher: Launcher | None) -> list[FlagUse]:
    flags: list[FlagUse] = []
    for word in words[1:]:
        string = word.string
        if string.startswith("--"):
            flags.append(_long_flag(word, string[2:].partition("=")[0].replace("_", "-")))
        elif launcher == SRUN and string[:2] in _SRUN_SHORT_FLAGS:
            flags.append(FlagUse(_SRUN_SHORT_FLAGS[string[:2]], word[:2], [word[2:]] if string[2:] else []))
        elif string.startswith("-"):
            flags.append(FlagUse(string, word))
        elif flags and not flags[-1].values and not flags[-1].missing:
            flags[-1].missing = word.missing
            flags[-1].values += [] if word.is_placeholder else [word]
        elif launcher and (reason := word.unknown or word.missing) and string in ("", UNKNOWN):
            for name in filter(None, launcher[1:]):  # the word may hold any of the counts
                if word.unknown or name not in {each.name for each in flags}:
                    flags.append(FlagUse(name, Text(), missing=reason))
    return flags


def _add_program_word(launch: Launch, word: Text, script: Script, unset: list[str]) -> None:
    """Parses the next word of the program's command line. Adds to `unset` the variables that may hold flags."""
    flags, string = launch.program_flags, word.string
    last = flags[-1] if flags else None
    takes = row.takes if last and (row := table().get(newest_name(last.name))) else ""
    wants_value = last is not None and not last.values and not takes.startswith("switch")
    if string.startswith("--") and len(string) > 2:
        name = string[2:].partition("=")[0]
        if UNKNOWN in name:
            raise Error(f"The name of a flag depends on {_decoded(word.unknown)}. {UNKNOWN_ADVICE}")
        dashed = name.replace("_", "-")
        name = dashed if dashed in table() and name not in table() else name
        flags.append(_long_flag(word, _decoded(name)))
    elif not string and (word.unset or not wants_value):
        if last and wants_value and takes and not takes.endswith("?"):
            last.missing = last.missing or word.missing
        else:
            unset += word.unset
        if word.unknown and last and wants_value:
            last.values.append(word)
        elif not word.unknown and not word.unset and not takes.startswith("list"):
            launch.faults.append("An empty pair of quotes gives the program a stray argument.")
    elif string and not string.strip(" \t\\") and not word.unknown:
        where = _on_line(script, word)
        launch.faults.append(
            f"The backslash{where} has a space after it, so the program gets a stray argument."
        )
    elif string and not string.strip(UNKNOWN) and not wants_value:
        raise Error(f"Its flags depend on {_decoded(word.unknown)}. {UNKNOWN_ADVICE}")
    elif name := _mistyped_flag(_decoded(string), wants_value):
        where = _on_line(script, word)
        raise Error(f"{_decoded(string)!r:.60}{where} is not a flag. Type --{name}, with two hyphens.")
    elif last:
        last.values.append(word)


def _mistyped_flag(word: str, wants_value: bool) -> str:
    """Returns the flag that a word was meant to be, if any. Other stray words pass, as in "your model path"."""
    found = _MISTYPED_FLAG.fullmatch(word)
    if dotted := re.fullmatch(r"[-\u2010-\u2015\u2212\uff0d]+([a-z]+\.\w+)(=.*)?", word):  # of train_fsdp2.py
        return dotted[1]
    if not found or not (row := table().get(newest_name(found[2]))):
        return ""
    return found[2] if found[1] or (row.cost != "none" and not wants_value) else ""


def _sbatch_counts(code: str) -> dict[str, str]:
    lines = " ".join(re.findall(r"(?m)^#SBATCH\b([^#\n]*)", code))
    found = re.findall(r"(-[Nn]|--(?:nodes|ntasks|ntasks-per-node))[= ]?\s*(\d+)(?=\s|$)", lines)
    return {_SRUN_SHORT_FLAGS.get(name, name[2:]): count for name, count in found}


def _process_count(launcher: Launcher, flags: dict[str, str]) -> int | None:
    if launcher.total in flags:
        counts = [flags[launcher.total]]
    elif launcher.name == "deepspeed" and re.fullmatch(r"([\w.-]+:\d+(,\d+)*@?)+", flags.get("include", "")):
        return sum(host.count(",") + 1 for host in flags["include"].split("@"))
    elif launcher == SRUN and not {launcher.per_node, launcher.nodes} & flags.keys():
        return None
    else:
        default_per_node = "1" if launcher in (TORCHRUN, SRUN) else ""
        default_nodes = "" if "hostfile" in flags or not launcher.nodes else "1"
        counts = [flags.get(launcher.per_node, default_per_node), flags.get(launcher.nodes, default_nodes)]
    counts = [re.sub(r"^(\d+):\1$", r"\1", count) for count in counts]  # as in --nnodes 2:2
    return math.prod(map(int, counts)) if all(re.fullmatch(r"\d{1,9}", count) for count in counts) else None
