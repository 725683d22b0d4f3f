"""Simple commands: bash's own, a script's functions, and all the others, which are only noted."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbpkg.planning.inputs.shell import arithmetic, conditions, declarations
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Function, Variable
from nbpkg.planning.inputs.shell.text import (
    UNKNOWN,
    Outcome,
    Text,
    cut,
    derived,
    doubt_in,
    is_name,
    joined,
    known,
    plain,
    unknown,
)
from nbpkg.planning.inputs.shell.utilities import UTILITIES, printf
from nbpkg.planning.inputs.shell.variables import assign, calculate, key_of
from nbpkg.planning.inputs.shell.words import EXPANDED, is_ghost, parts_of, split_words

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

Builtin = Callable[["Shell", list[Text]], Outcome]
_SHELLS = ("bash", "sh")
_SET_OPTIONS = {"errexit": "e", "nounset": "u", "allexport": "a"}


def run_command(shell: "Shell", given: list[Text], end: int | None) -> Outcome:
    """Runs expanded words. `end` is where in the script itself more of them could be typed."""
    words = [word for word in given if not is_ghost(word)]
    while (
        words
        and plain(words[0]) in ("time", "builtin", "command")
        and not plain(joined(words[1:2])).startswith("-")
    ):
        given, words = given[given.index(words[0]) + 1 :], words[1:]
    if not words:
        return True
    name, function = plain(words[0]), shell.now.functions.get(plain(words[0]))
    if doubt_in(words[0]) or not (function or name in _BUILTINS):
        outcome = _other_command(shell, given, words, end)
        return shell.leave("exit", outcome) if name == "exec" and len(words) > 1 else outcome
    if name not in ("echo", "printf"):
        shell.assume(*filter(is_ghost, given))
    if isinstance(function, Function):
        return shell.call(function, words[1:])
    if function:
        shell.now.forget_all(function)
        return function
    return _BUILTINS[name](shell, words[1:])


def _other_command(shell: "Shell", given: list[Text], words: list[Text], end: int | None) -> Outcome:
    strings = [plain(word) for word in words]
    name = posixpath.basename(strings[0])
    if name in UTILITIES and _print(shell, name, words[1:]):
        return True if name != "expr" else f"the status of `expr` on {shell.where}"
    for index, string in enumerate(strings):  # as in `srun bash -c "…"`
        if (
            posixpath.basename(string) in _SHELLS
            and (outcome := _in_another_shell(shell, words[:index], words[index + 1 :])) is not None
        ):
            return outcome
    if name.endswith(".sh") and (outcome := _in_another_shell(shell, [], words)) is not None:
        return outcome
    shell.note(given, end)
    what = f"`{name:.30}` on {shell.where}" if UNKNOWN not in name else f"a command on {shell.where}"
    if doubt_in(words[0]) and "/" not in strings[0] and not any(each.endswith(".py") for each in strings):
        shell.now.forget_all(doubt_in(words[0]))  # it could be any function, or `export`
    shell.output += unknown(f"the output of {what}")
    return f"the outcome of {what}"


def _in_another_shell(shell: "Shell", before: list[Text], words: list[Text]) -> Outcome | None:
    """Runs the text or the file that a new shell is given, and returns None if that is not at hand."""
    options = ""
    while words and re.fullmatch(r"-[celxuv]+|--login", plain(words[0])):
        options, words = options + plain(words[0]).replace("--login", ""), words[1:]
    if not words:
        return None
    letters = frozenset(options) & {"e", "u"}
    if "c" in options:
        return shell.child(before, shell.evaluated(words[0]), words[1:] or [known("bash")], letters)
    source = shell.sourced(words[0])
    return None if source is None else shell.child(before, source, words, letters)


def _print(shell: "Shell", name: str, words: list[Text]) -> bool:
    """Prints what a utility would, and returns whether that could be worked out."""
    utility, reads = UTILITIES[name]
    given = shell.take_input() if reads else ()
    try:
        output = utility([plain(word) for word in words], plain(given))
    except arithmetic.NotKnown:
        output = None
    if output is not None:
        shell.output += derived(output, given, *words)
    return output is not None


def _echo(shell: "Shell", words: list[Text]) -> Outcome:
    options = ""
    while words and re.fullmatch(r"-[neE]+", plain(words[0])):
        options, words = options + plain(words[0]), words[1:]
    text = joined(words) + known("" if "n" in options else "\n")
    shell.output += unknown(f"an escape on {shell.where}") if "e" in options and "\\" in plain(text) else text
    return True


def _printf(shell: "Shell", words: list[Text]) -> Outcome:
    name, words = (plain(words[1]), words[2:]) if len(words) > 1 and plain(words[0]) == "-v" else ("", words)
    words = words[1:] if words and plain(words[0]) == "--" else words
    output = printf([plain(word) for word in words], "")
    text = unknown(f"the output of `printf` on {shell.where}") if output is None else derived(output, *words)
    if name and not is_name(name):
        raise shell.refusal("has a `printf -v` that is not understood")
    if name:
        assign(shell, name, text)
    else:
        shell.output += text
    return True


def _cat(shell: "Shell", words: list[Text]) -> Outcome:
    doubt = f"the file that `cat` reads on {shell.where}"
    shell.output += unknown(doubt) if words else shell.take_input()
    return doubt if words else True


def _cd(shell: "Shell", words: list[Text]) -> Outcome:
    paths = [word for word in words if plain(word) not in ("--", "-P", "-L")]
    folder = (
        shell.absolute(paths[0])
        if paths and plain(paths[0]) != "-"
        else unknown(f"the folder on {shell.where}")
    )
    exists = not doubt_in(folder) and Path(shell.path_of(folder)).is_dir()
    doubt = doubt_in(folder) or f"the folder on {shell.where}, which is not on this machine"
    assign(shell, "PWD", folder if exists else unknown(doubt))
    return exists or doubt


def _print_folder(shell: "Shell", words: list[Text]) -> Outcome:
    """`pwd`, `realpath` and `readlink -f`, where no folder is a link."""
    paths = [word for word in words if not plain(word).startswith("-")]
    shell.output += shell.absolute(paths[0] if paths else known(".")) + known("\n")
    return True


def _source(shell: "Shell", words: list[Text]) -> Outcome:
    return shell.include(words[0], words[1:]) if words else False


def _eval(shell: "Shell", words: list[Text]) -> Outcome:
    text = joined(words)
    if re.match(rf"\s*{UNKNOWN}", plain(text)):
        shell.now.forget_all(doubt_in(text))
        return doubt_in(text)
    return shell.run_source(shell.evaluated(text))


def _let(shell: "Shell", words: list[Text]) -> Outcome:
    values = [calculate(shell, word) for word in words] or [known("0")]
    return doubt_in(values[-1]) or plain(values[-1]) != "0"


def _unset(shell: "Shell", words: list[Text]) -> Outcome:
    if doubt := doubt_in(*words):
        shell.now.forget_all(doubt)
        return doubt
    strings = [plain(word) for word in words]
    for string in (each for each in strings if not each.startswith("-")):
        name, bracket, subscript = string.partition("[")
        variable = shell.now.get(name)
        if "-f" in strings or (variable is None and name in shell.now.functions):
            shell.now.functions.pop(name, None)
        elif not bracket:
            outer = next((scope for scope in reversed(shell.now.scopes[1:-1]) if name in scope), None)
            if outer is not None and name not in shell.now.scopes[-1]:  # a caller's local goes altogether
                del outer[name]
            elif not (variable and variable.readonly):
                shell.now.put(name, Variable())
        elif variable is not None:
            key = key_of(shell, variable, known(subscript[:-1]))
            rest = replace(
                variable, items={each: text for each, text in variable.items.items() if each != key}
            )
            shell.now.put(
                name,
                variable.forgotten(f"`unset` on {shell.where}") if key is None or variable.doubt else rest,
            )
    return True


def _set(shell: "Shell", words: list[Text]) -> Outcome:
    while words and re.fullmatch(r"[-+][A-Za-z]+", plain(words[0])):
        option, words = plain(words[0]), words[1:]
        letters = set(option[1:])
        if "o" in letters and words:
            letters.add(_SET_OPTIONS.get(plain(words[0]), plain(words[0])))
            words = words[1:]
        shell.now.options = shell.now.options | letters if option[0] == "-" else shell.now.options - letters
    if words:
        shell.now.put(ARGUMENTS, Variable.listing(words[1:] if plain(words[0]) == "--" else words))
    return True


def _shift(shell: "Shell", words: list[Text]) -> Outcome:
    arguments, count = shell.now.get(ARGUMENTS) or Variable(), plain(words[0]) if words else "1"
    if arguments.doubt or not count.isdecimal():
        shell.now.forget(ARGUMENTS, doubt := arguments.doubt or f"`shift` on {shell.where}")
        return doubt
    if int(count) > len(arguments.items):
        return False
    shell.now.put(ARGUMENTS, Variable.listing(arguments.values[int(count) :]))
    return True


def _read(shell: "Shell", words: list[Text]) -> Outcome:
    strings = [plain(word) for word in words]
    options: dict[str, str] = {}
    while strings and strings[0].startswith("-"):
        found = re.fullmatch(r"-([rse]*)([adpnNtui]?)(.*)", strings.pop(0), re.DOTALL)
        assert found
        options |= dict.fromkeys(found[1], "")
        if found[2]:
            options[found[2]] = found[3] or (strings.pop(0) if strings else "")
    names = [options["a"]] if "a" in options else strings or ["REPLY"]
    given, delimiter = shell.take_input(), options.get("d", "\n")[:1]
    string = plain(given)
    if doubt_in(given) or options.keys() - set("rsadp") or ("\\" in string and "r" not in options):
        doubt = doubt_in(given) or f"`read` on {shell.where}, which is not understood"
        shell.input = unknown(doubt)
        for name in names:
            shell.now.forget(name, doubt)
        return doubt
    stop = string.find(delimiter) if delimiter else -1
    line, shell.input = (given, ()) if stop < 0 else (cut(given, 0, stop), cut(given, stop + 1, len(string)))
    _deal_out(shell, line, names, as_array="a" in options, whole=not strings)
    return stop >= 0


def _deal_out(shell: "Shell", line: Text, names: list[str], as_array: bool, whole: bool) -> None:
    """Gives each name a field of the line, and the last one the rest."""
    separators = shell.separators
    if as_array:
        fields = split_words(parts_of(line, EXPANDED), separators, shell.where)
        shell.now.put(names[0], Variable.listing([each for each in fields if not is_ghost(each)]))
        return
    blanks = "" if whole else "".join(each for each in separators if each in " \t\n")
    string = plain(line)
    start, end = len(string) - len(string.lstrip(blanks)), len(string.rstrip(blanks))
    for name in names[:-1]:
        field = next((at for at in range(start, end) if string[at] in separators), max(start, end))
        assign(shell, name, cut(line, start, field))
        start = len(string) - len(string[field:].lstrip(blanks))
        if start < end and string[start] in separators:
            start = len(string) - len(string[start + 1 :].lstrip(blanks))
    assign(shell, names[-1], cut(line, start, max(start, end)))


def _mapfile(shell: "Shell", words: list[Text]) -> Outcome:
    given, strings = shell.take_input(), [plain(word) for word in words]
    name = strings[-1] if strings and is_name(strings[-1]) else "MAPFILE"
    if doubt_in(given) or strings[:-1] != ["-t"]:
        shell.now.forget(name, doubt_in(given) or f"`mapfile` on {shell.where}, which is not understood")
    else:
        lines = re.finditer(r"([^\n]*)\n|([^\n]+)", plain(given))
        shell.now.put(name, Variable.listing([cut(given, *each.span(each.lastindex or 0)) for each in lines]))
    return True


def _getopts(shell: "Shell", words: list[Text]) -> Outcome:
    """Knows options that each stand in a word of their own."""
    arguments, position = shell.now.get(ARGUMENTS) or Variable(), shell.now.get("OPTIND") or Variable()
    index = plain(position.items.get(0, ()))
    if len(words) != 2 or arguments.doubt or not index.isdecimal():
        raise shell.refusal("has a `getopts` that is not understood")
    if shell.lacks_arguments:
        shell.assumed["$1 on " + shell.where] = None
    letters, name, rest = plain(words[0]), plain(words[1]), arguments.values[int(index) - 1 :]
    option = plain(rest[0]) if rest else ""
    if not option.startswith("-") or option == "-":
        return False
    takes_value = f"{option[1]}:" in letters
    if len(option) != 2 or option[1] not in letters or (takes_value and len(rest) < 2):
        raise shell.refusal(f"is given {option:.20}, which its `getopts` does not take in a word of its own")
    assign(shell, name, known(option[1]))
    assign(shell, "OPTARG", rest[1] if takes_value else ())
    assign(shell, "OPTIND", known(str(int(index) + (2 if takes_value else 1))))
    return True


def _leaving(way: str) -> Builtin:
    def leave(shell: "Shell", words: list[Text]) -> Outcome:
        number = plain(words[0]) if words else ""
        if way in ("break", "continue"):
            if words and not number.isdecimal():
                raise shell.refusal(f"has a `{way}` that is not understood")
            return shell.leave(way, True, levels=int(number or 1))
        return shell.leave(way, doubt_in(*words) or number == "0" if words else shell.now.status)

    return leave


def _declaring(keyword: str) -> Builtin:
    def declare(shell: "Shell", words: list[Text]) -> Outcome:
        options = "".join(plain(word)[1:] for word in words if plain(word).startswith("-"))
        assignments = [
            declarations.from_word(shell, word) for word in words if not plain(word).startswith("-")
        ]
        declarations.declare(shell, keyword, options, assignments)
        return True

    return declare


def _changes_the_reading(shell: "Shell", words: list[Text]) -> Outcome:
    """`shopt` and `trap` are harmless, but for the uses that change what other lines mean."""
    if strange := {"expand_aliases", "nocasematch", "lastpipe", "DEBUG", "RETURN"}.intersection(
        map(plain, words)
    ):
        raise shell.refusal(f"uses {strange.pop()}, which is not understood")
    return True


_BUILTINS: dict[str, Builtin] = {
    ":": lambda *_: True,
    "true": lambda *_: True,
    "false": lambda *_: False,
    "test": conditions.test,
    "[": lambda shell, words: conditions.test(shell, words[:-1]),
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "cd": _cd,
    "pushd": _cd,
    "popd": lambda shell, _: _cd(shell, []),
    "pwd": _print_folder,
    "realpath": _print_folder,
    "readlink": _print_folder,
    "source": _source,
    ".": _source,
    "eval": _eval,
    "let": _let,
    "unset": _unset,
    "set": _set,
    "shift": _shift,
    "read": _read,
    "mapfile": _mapfile,
    "readarray": _mapfile,
    "getopts": _getopts,
    "shopt": _changes_the_reading,
    "trap": _changes_the_reading,
    **{way: _leaving(way) for way in ("exit", "return", "break", "continue")},
    **{keyword: _declaring(keyword) for keyword in ("declare", "typeset", "local", "export", "readonly")},
}
