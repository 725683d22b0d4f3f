"""The command in a script that starts training."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nbpkg.errors import Error
from nbpkg.planning.inputs import launchers
from nbpkg.planning.inputs.flags import table
from nbpkg.planning.inputs.launchers import Launcher
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.inputs.shell.shell import Command, Shell
from nbpkg.planning.inputs.shell.text import UNKNOWN, Text, cut, doubt_in, missing_in, plain, unset_in
from nbpkg.planning.inputs.shell.words import is_ghost

_NOT_TRAINING = re.compile(r"infer|evaluat|generat|chat|convert|preprocess|server")
_OF_A_MODEL = re.compile(r"--(num[-_]layers|hidden[-_]size)(=|$)")
_HINT = "Pass `env=` or `args=`, or write it out."


@dataclass
class Given:
    """One occurrence of a flag on the command line."""

    name: str  # without its first dashes
    word: Text  # the name as it was typed
    values: list[Text] = field(default_factory=list)
    lacking: str = ""  # why its value is missing, if an unset variable stood there

    @property
    def value(self) -> str:
        """Its words joined by spaces or, if they are not known, UNKNOWN and then why."""
        lacking = "" if any(map(plain, self.values)) else self.lacking
        if doubt := doubt_in(self.word, *self.values) or lacking:
            return UNKNOWN + _decoded(doubt)
        return _decoded(" ".join(map(plain, self.values)))


@dataclass
class Launch:
    """How a script starts training."""

    started_by: Launcher | None
    launcher_words: list[Text]  # from the launcher's name to the program's
    launcher_flags: list[Given]
    program_flags: list[Given]
    end: int | None  # where in the script more flags could be typed
    variables: dict[str, str]  # its environment, as far as the script sets it
    directives: dict[str, str]  # the counts in its #SBATCH lines
    exits: int  # at how many places the script may end early
    assumptions: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why the program would refuse its command line

    @property
    def program(self) -> dict[str, str]:
        """The program's flags by name. A switch's value is empty, and of a flag given twice the last counts."""
        return {each.name: each.value for each in self.program_flags}

    @property
    def launcher(self) -> dict[str, str]:
        return {each.name: each.value for each in self.launcher_flags}

    @property
    def devices(self) -> int | None:
        """How many processes start, on all nodes, if the script says."""
        inherited = dict(self.directives) if self.started_by == launchers.SRUN else {}
        if {"nodes", "ntasks-per-node"} <= self.launcher.keys():
            inherited.pop("ntasks", None)
        return launchers.process_count(self.started_by, inherited | self.launcher)

    @property
    def devices_hint(self) -> str:
        counts = {name: value for name, value in self.launcher.items() if name in (self.started_by or ())}
        return next(
            (f": --{name} depends on {value[1:]}" for name, value in counts.items() if UNKNOWN in value), ""
        )


def _decoded(string: str) -> str:
    return os.fsdecode(string.encode("latin-1", errors="replace"))


def launch_of(script: Script) -> Launch:
    """Returns the one way in which a script starts training."""
    shell = Shell(script.code, script.path, script.environment, script.arguments)
    shell.run()
    commands = [command for command in shell.commands if _trains(command)]
    if not commands:
        raise Error(_why_none(shell))
    launches = [_launch(command, script, shell) for command in commands]
    for command, launch in zip(commands, launches, strict=True):
        if (launch.program, launch.devices) != (launches[0].program, launches[0].devices):
            places = " and ".join(dict.fromkeys([commands[0].where, command.where]))
            raise Error(f"It may start training in more than one way, on {places}. Keep the one to plan.")
    return launches[0]


def files_read_by(script: Script) -> list[Path]:
    """Returns the files that a script sources or runs with bash, as far as it can be read."""
    shell = Shell(script.code, script.path, script.environment, script.arguments)
    with suppress(Error, RecursionError):
        shell.run()
    return shell.files


def _trains(command: Command) -> bool:
    strings = [plain(word) for word in command.words]
    programs = [posixpath.basename(each) for each in strings if each.endswith(".py")]
    if programs and _NOT_TRAINING.search(programs[0]) and "train" not in programs[0]:
        return False
    return any(map(_OF_A_MODEL.match, strings))


def _why_none(shell: Shell) -> str:
    for command in shell.commands:
        strings = [plain(word) for word in command.words]
        if any(map(_OF_A_MODEL.match, strings)):
            program = next(posixpath.basename(each) for each in strings if each.endswith(".py"))
            return f"It runs {_decoded(program)}, which does not train."
        if any(map(launchers.launcher_named, strings)):
            if doubt := doubt_in(*command.words) or missing_in(*command.words):
                return f"The command on {command.where} has no --num-layers, unless that comes from {_decoded(doubt)}."
            return f"No command in it has --num-layers, not even the launcher's on {command.where}."
    if shell.ending:
        unset = f", with {', '.join(shell.assumed)} unset" if shell.assumed else ""
        return (
            f"It {shell.ending}, before it starts training{unset}. Pass `env=` or `args=` if it expects them."
        )
    return "No command in it has --num-layers."


def _launch(command: Command, script: Script, shell: Shell) -> Launch:
    strings = [plain(word) for word in command.words]
    layers = next(index for index, each in enumerate(strings) if _OF_A_MODEL.match(each))
    program = _program_index(strings[:layers])
    named = [(index, launchers.launcher_named(each)) for index, each in enumerate(strings[: program + 1])]
    first, started_by = next(((index, each) for index, each in reversed(named) if each), (program, None))
    launcher_words = command.words[first:program]
    launch = Launch(
        started_by,
        launcher_words,
        _launcher_flags(launcher_words, started_by),
        [],
        command.end,
        {name: plain(text) for name, text in command.environment.items()},
        launchers.batch_directives(script.code),
        shell.exits,
    )
    unset = dict(shell.assumed)
    for word in command.words[program + 1 :]:
        _take(launch, word, script, unset)
    for (
        each
    ) in launch.program_flags:  # an unset variable leaves no trace in an array, or in a function's arguments
        if each.name in table() and table()[each.name].takes in ("int", "float") and not each.value:
            each.lacking = f"a variable{_on_line(script, each.word)} that is empty or not set"
    counts = [each for each in launch.launcher_flags if started_by and each.name in started_by]
    costly = [
        each for each in launch.program_flags if each.name not in table() or table()[each.name].cost != "none"
    ]
    unset |= dict.fromkeys(name for each in counts + costly for name in unset_in(each.word, *each.values))
    if names := dict.fromkeys(each.partition(" ")[0] for each in unset):
        launch.assumptions.append(f"{', '.join(names)} not set")
    launch.assumptions += [
        f"{_decoded(name)}, which it sources, sets no flag" for name in dict.fromkeys(shell.skipped)
    ]
    if any(
        "_" in plain(each.word).partition("=")[0] and "_" not in each.name for each in launch.program_flags
    ):
        launch.assumptions.append("its program takes flags with underscores, as Megatron's own does not")
    return launch


def _on_line(script: Script, word: Text) -> str:
    origin = next((piece.origin for piece in word if piece.origin is not None), None)
    return "" if origin is None else f" on line {script.code.count(chr(10), 0, origin) + 1}"


def _program_index(strings: list[str]) -> int:
    """Returns which of the words before the model's sizes is the training program."""
    for index, string in enumerate(strings):
        is_module = index > 0 and strings[index - 1] in ("-m", "--module") and not string.startswith("-")
        if (string.endswith(".py") or is_module) and not launchers.launcher_named(string):
            return index
    # Otherwise it is the last word that is neither a flag nor a flag's value.
    bare = [
        index
        for index in range(1, len(strings))
        if not any(each.startswith("-") for each in strings[index - 1 : index + 1])
    ]
    return bare[0] if bare and launchers.launcher_named(strings[0]) else 0


def _named(word: Text, name: str) -> Given:
    """Returns a flag, with the value that follows an equals sign in the same word."""
    string = plain(word)
    if "=" not in string:
        return Given(name, word)
    value = cut(word, string.index("=") + 1, len(string))
    return Given(name, cut(word, 0, string.index("=")), [value], missing_in(value))


def _launcher_flags(words: list[Text], launcher: Launcher | None) -> list[Given]:
    flags: list[Given] = []
    for word in words[1:]:
        string = plain(word)
        if string.startswith("--"):
            flags.append(_named(word, string[2:].partition("=")[0].replace("_", "-")))
        elif launcher == launchers.SRUN and string[:2] in launchers.SHORT_FLAGS:
            attached = [cut(word, 2, len(string))] if string[2:] else []
            flags.append(Given(launchers.SHORT_FLAGS[string[:2]], cut(word, 0, 2), attached))
        elif string.startswith("-"):
            flags.append(Given(string, word))
        elif flags and not flags[-1].values and not flags[-1].lacking:
            flags[-1].lacking = missing_in(word)
            flags[-1].values += [] if is_ghost(word) else [word]
        elif launcher and (doubt := doubt_in(word) or missing_in(word)) and string in ("", UNKNOWN):
            for name in filter(None, launcher[1:]):  # it may hold any of the counts
                if doubt_in(word) or name not in {each.name for each in flags}:
                    flags.append(Given(name, (), lacking=doubt))
    return flags


def _take(launch: Launch, word: Text, script: Script, unset: dict[str, None]) -> None:
    """Adds the next word of the program's command line to a launch."""
    flags, string = launch.program_flags, plain(word)
    last = flags[-1] if flags else None
    row = table().get(last.name) if last else None
    wants_value = last is not None and not last.values and (row is None or not row.takes.startswith("switch"))
    if string.startswith("--") and len(string) > 2:
        name = string[2:].partition("=")[0]
        if UNKNOWN in name:
            raise Error(f"The name of a flag depends on {_decoded(doubt_in(word))}. {_HINT}")
        dashed = name.replace("_", "-")
        flags.append(_named(word, _decoded(dashed if dashed in table() and name not in table() else name)))
    elif not string and (unset_in(word) or not wants_value):
        if last and wants_value and row is not None and not row.takes.endswith("?"):
            last.lacking = last.lacking or missing_in(word)
        else:
            unset |= dict.fromkeys(unset_in(word))
        if doubt_in(word) and last and wants_value:
            last.values.append(word)
        elif not doubt_in(word) and not unset_in(word) and not (row and row.takes.startswith("list")):
            launch.faults.append("A pair of quotes with nothing in them gives the program a stray argument.")
    elif not string.strip(" \t\\") and string and not doubt_in(word):
        where = _on_line(script, word)
        launch.faults.append(
            f"The backslash{where} has a space after it, so the program gets a stray argument."
        )
    elif not string.strip(UNKNOWN) and string and not wants_value:
        raise Error(f"Its flags depend on {_decoded(doubt_in(word))}. {_HINT}")
    elif last:
        last.values.append(word)
