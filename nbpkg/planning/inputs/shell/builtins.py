"""Simple commands: builtins, functions and child shells are interpreted, and other programs are only recorded."""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nbpkg.planning.inputs.shell.shell import Command, Shell, path_of
from nbpkg.planning.inputs.shell.state import ARGUMENTS, UNDECLARED, Function, State, Status, Variable
from nbpkg.planning.inputs.shell.syntax import Source
from nbpkg.planning.inputs.shell.text import (
    BLANKS,
    EXPANDED,
    QUOTED,
    UNKNOWN,
    Text,
    field_separator,
    join,
    known,
    split_words,
    unknown,
    why_unknown,
)
from nbpkg.planning.inputs.shell.utilities import evaluate_test, utility_output
from nbpkg.planning.inputs.shell.variables import (
    NAME,
    assign,
    calculate,
    key_of,
    split_subscript,
    unset_marker,
)

# Files that set up CANN, conda or a login. They are on the training machine, and set no flags.
_SETUP_FILES = re.compile(r"set_?env\.(ba)?sh|activate|conda\.sh|\.?bashrc|\.?(bash_)?profile")
_ASSIGNMENT = re.compile(rf"({NAME.pattern})=")
_SET_OPTIONS = {"errexit": "e", "nounset": "u", "allexport": "a"}
_DECLARATIONS = ("declare", "typeset", "local", "export", "readonly")


def run_command(shell: Shell, expanded: list[Text], end: int | None = None) -> Status:
    """Interprets a command's words, placeholders included. `end` is as in Command."""
    if not (words := [word for word in expanded if not word.is_placeholder]):
        return True
    name, arguments = words[0].string, words[1:]
    if name == "time" and arguments and all(_ASSIGNMENT.match(word.string) for word in arguments):
        raise shell.error("times an assignment, which is not supported")
    if name in ("time", "builtin", "command") and not join(arguments[:1]).string.startswith("-"):
        return run_command(shell, expanded[expanded.index(words[0]) + 1 :], end)
    function = shell.state.functions.get(name)
    if name in _DECLARATIONS:  # the grammar did not see a declaration, as in `builtin export A=1`
        function = f"the `{name}` on {shell.where}, which is not supported"
    if words[0].unknown or not (function or name in _BUILTINS):
        status = _run_program(shell, expanded, words, end)
        return shell.jump("exit", status) if name == "exec" and arguments else status
    if name not in ("echo", "printf"):
        shell.assume(*(word for word in expanded if word.is_placeholder))
    if isinstance(function, Function):
        return shell.call(function, arguments)
    return shell.state.invalidate_all(function) if function else _BUILTINS[name](shell, arguments)


def _run_program(shell: Shell, expanded: list[Text], words: list[Text], end: int | None) -> Status:
    names = [posixpath.basename(word.string) for word in words]
    if output := utility_output(shell, names[0], words[1:]):
        shell.stdout += output
        return names[0] != "expr" or f"the exit status of `expr` on {shell.where}"
    for index, name in enumerate(names):  # a shell may follow other words, as in `srun bash -c "…"`
        is_shell = name in ("bash", "sh")
        if is_shell or (not index and name.endswith(".sh")):
            status = _child_shell(shell, words[:index], words[index + is_shell :])
            if status is not None:
                return status
    environment = {name: each.value.string for name, each in shell.state.exported().items() if each.items}
    shell.commands.append(Command([*shell.wrapper, *expanded], shell.where, end, environment))
    if words[0].unknown and "/" not in words[0].string and not any(each.endswith(".py") for each in names):
        shell.state.invalidate_all(words[0].unknown)  # it could be any function, or `export`
    what = f"a command on {shell.where}" if UNKNOWN in names[0] else f"`{names[0]:.30}` on {shell.where}"
    shell.stdout += unknown(f"the output of {what}")
    return f"the exit status of {what}"


def _child_shell(shell: Shell, wrapper: list[Text], words: list[Text]) -> Status | None:
    """Interprets `WRAPPER… bash WORDS…`, or returns None if its code cannot be found."""
    options = ""
    while words and re.fullmatch(r"-[celxuv]+|--login", words[0].string):
        options, words = options + words[0].string.replace("--login", ""), words[1:]
    if not words or (source := _parse(shell, words[0]) if "c" in options else shell.load(words[0])) is None:
        return None
    program, *arguments = (words[1:] or [known("bash")]) if "c" in options else words
    parent = shell.state
    variables = {name: Variable() for scope in parent.scopes for name in scope} | parent.exported()
    variables |= {"PWD": parent["PWD"], "OPTIND": Variable({0: known("1")})}
    variables[ARGUMENTS] = Variable.array(arguments)
    variables |= dict.fromkeys(("0", "BASH_SOURCE"), Variable({0: program}))
    for word in wrapper:  # as in `env A=1 bash -c …`
        if found := _ASSIGNMENT.match(word.string):
            variables[found[1]] = Variable({0: word[found.end() :]}, exported=True)
    functions = {name: f for name, f in parent.functions.items() if isinstance(f, str) or f.exported}
    state = State([variables], functions, frozenset(options) & {"e", "u"}, unknown=parent.unknown)
    with shell.using(wrapper=[*shell.wrapper, *wrapper], in_condition=False):
        return shell.subshell(partial(shell.run_source, source), state)


def _parse(shell: Shell, code: Text) -> Source:
    """Parses the argument of `eval` or `bash -c`."""
    shell.assume(Text(piece for piece in code if piece.missing))
    shell.charge(len(code.string))
    return Source(code, within=shell.where)


def _eval(shell: Shell, words: list[Text]) -> Status:
    code = join(words)
    if code.string.lstrip().startswith(UNKNOWN):
        return shell.state.invalidate_all(code.unknown)
    return shell.run_source(_parse(shell, code))


def _source(shell: Shell, words: list[Text]) -> Status:
    if not words:
        return False
    file, *arguments = words
    name = posixpath.basename(file.string)
    if _SETUP_FILES.fullmatch(name) and (file.string.startswith("/") or not shell.find_file(file)):
        shell.skipped.append(name)
        shell.record_file(file)
        return True
    if (source := shell.load(file)) is None:
        return shell.state.invalidate_all(f"the file that {shell.where} sources, which cannot be found")
    with shell.restoring(["BASH_SOURCE", ARGUMENTS] if arguments else ["BASH_SOURCE"]):
        shell.state["BASH_SOURCE"] = Variable({0: file})
        if arguments:
            shell.state[ARGUMENTS] = Variable.array(arguments)
        return shell.until_return(partial(shell.run_source, source))


def _test(shell: Shell, words: list[Text]) -> Status:
    return why_unknown(*words) or evaluate_test(shell, [each.with_quoting(QUOTED) for each in words], False)


def _echo(shell: Shell, words: list[Text]) -> Status:
    options = ""
    while words and re.fullmatch(r"-[neE]+", words[0].string):
        options, words = options + words[0].string, words[1:]
    text = join(words) + known("" if "n" in options else "\n")
    shell.stdout += unknown(f"an escape on {shell.where}") if "e" in options and "\\" in text.string else text
    return True


def _printf(shell: Shell, words: list[Text]) -> Status:
    target, words = (words[1], words[2:]) if len(words) > 1 and words[0].string == "-v" else (None, words)
    words = words[1:] if words and words[0].string == "--" else words
    text = utility_output(shell, "printf", words) or unknown(f"the output of `printf` on {shell.where}")
    if target:
        assign(shell, _checked_name(shell, target.string), text)
    else:
        shell.stdout += text
    return True


def _checked_name(shell: Shell, name: str) -> str:
    if not NAME.fullmatch(name):
        raise shell.error("assigns to something other than a known variable name")
    return name


def _cat(shell: Shell, words: list[Text]) -> Status:
    reason = f"the file that `cat` reads on {shell.where}"
    shell.stdout += unknown(reason) if words else shell.read_stdin()
    return reason if words else True


def _cd(shell: Shell, words: list[Text]) -> Status:
    paths = [word for word in words if word.string not in ("--", "-P", "-L")]
    reason = f"the folder on {shell.where}, which is not on this machine"
    folder = shell.absolute(paths[0]) if paths and paths[0].string != "-" else unknown(reason)
    # Unlike os.path.isdir, Path.is_dir raises for a name that is too long.
    exists = not folder.unknown and os.path.isdir(path_of(folder))  # noqa: PTH112
    assign(shell, "PWD", folder if exists else unknown(folder.unknown or reason))
    return exists or folder.unknown or reason


def _realpath(shell: Shell, words: list[Text]) -> Status:
    """Interprets `pwd`, `realpath` and `readlink -f`, assuming that there are no symbolic links."""
    paths = [word for word in words if not word.string.startswith("-")]
    shell.stdout += shell.absolute(paths[0] if paths else known(".")) + known("\n")
    return True


def _let(shell: Shell, words: list[Text]) -> Status:
    *_, last = [calculate(shell, word) for word in words] or [known("0")]
    return last.unknown or last.string != "0"


def _unset(shell: Shell, words: list[Text]) -> Status:
    state, strings = shell.state, [word.string for word in words]
    if reason := why_unknown(*words):
        return state.invalidate_all(reason)
    for name, subscript in (split_subscript(each) for each in strings if not each.startswith("-")):
        variable, scope = state[name], state.scope_of(name)
        if "-f" in strings or (variable is UNDECLARED and name in state.functions):
            state.functions.pop(name, None)
        elif subscript:
            key = key_of(shell, variable, subscript)
            state[name] = replace(variable, items={k: text for k, text in variable.items.items() if k != key})
            if key is None or variable.unknown:
                state.invalidate(name, f"`unset` on {shell.where}")
        elif scope is not state.scopes[0] and scope is not state.scopes[-1]:
            del scope[name]  # unsetting a caller's local uncovers the variable that it shadowed
        elif not variable.readonly:
            state[name] = Variable()
    return True


def _set(shell: Shell, words: list[Text]) -> Status:
    state = shell.state
    while words and re.fullmatch(r"[-+][A-Za-z]+", words[0].string):
        option, words = words[0].string, words[1:]
        letters = set(option[1:])
        if "o" in letters and words:
            letters.add(_SET_OPTIONS.get(words[0].string, words[0].string))
            words = words[1:]
        state.options = state.options | letters if option[0] == "-" else state.options - letters
    if words:
        state[ARGUMENTS] = Variable.array(words[1:] if words[0].string == "--" else words)
    return True


def _shift(shell: Shell, words: list[Text]) -> Status:
    arguments, count = shell.state[ARGUMENTS], words[0].string if words else "1"
    if arguments.unknown or not count.isdecimal():
        shell.state.invalidate(ARGUMENTS, reason := arguments.unknown or f"`shift` on {shell.where}")
        return reason
    if int(count) > len(arguments.items):
        return False
    shell.state[ARGUMENTS] = Variable.array(arguments.values[int(count) :])
    return True


def _read(shell: Shell, words: list[Text]) -> Status:
    strings = [word.string for word in words]
    options: dict[str, str] = {}
    while strings and (found := re.fullmatch(r"-[rse]*([adpnNtui]?)(.*)", strings[0], re.DOTALL)):
        options |= dict.fromkeys(strings.pop(0)[1 : found.start(1)], "")
        if found[1]:
            options[found[1]] = found[2] or (strings.pop(0) if strings else "")
    targets = [options["a"]] if "a" in options else strings or ["REPLY"]
    names = [_checked_name(shell, name) for name in targets]
    text, delimiter = shell.read_stdin(), options.get("d", "\n")[:1]
    if text.unknown or options.keys() - set("rsadp") or ("\\" in text.string and "r" not in options):
        shell.stdin = unknown(text.unknown or f"`read` on {shell.where}, which is not supported")
        for name in names:
            shell.state.invalidate(name, shell.stdin.unknown)
        return shell.stdin.unknown
    stop = text.string.find(delimiter) if delimiter else -1
    line, shell.stdin = (text, Text()) if stop < 0 else (text[:stop], text[stop + 1 :])
    if "a" in options:
        fields = split_words(line.with_quoting(EXPANDED), shell.ifs, shell.where)
        shell.state[names[0]] = Variable.array([each for each in fields if not each.is_placeholder])
    else:
        _assign_fields(shell, names, line, shell.ifs if strings else "")
    return stop >= 0


def _assign_fields(shell: Shell, names: list[str], line: Text, ifs: str) -> None:
    """Gives each name a field of the line, and the last one the rest."""
    blanks = "".join(each for each in ifs if each in BLANKS)
    line = line[len(line.string) - len(line.string.lstrip(blanks)) : len(line.string.rstrip(blanks))]
    for number, name in enumerate(names, 1):
        found, size = field_separator(ifs).search(line.string), len(line.string)
        start, end = found.span() if found and (number < len(names) or found.end() == size) else (size, size)
        assign(shell, name, line[:start])
        line = line[end:]


def _mapfile(shell: Shell, words: list[Text]) -> Status:
    shell.stdin = unknown(f"`mapfile` on {shell.where}, which is not supported")
    for name in ("MAPFILE", *(word.string for word in words[-1:])):
        shell.state.invalidate(name, shell.stdin.unknown)
    return True


def _getopts(shell: Shell, words: list[Text]) -> Status:
    """Supports options that are each in a word of their own."""
    arguments, index = shell.state[ARGUMENTS], shell.state["OPTIND"].value.string
    if len(words) != 2 or arguments.unknown or not index.isdecimal():
        raise shell.error("has a `getopts` that is not supported")
    if shell.lacks_arguments:
        shell.assume(unset_marker(shell, "1"))
    letters, rest = words[0].string, arguments.values[int(index) - 1 :]
    option = rest[0].string if rest else ""
    if not option.startswith("-") or option == "-":
        return False
    takes_value = f"{option[1]}:" in letters
    if len(option) != 2 or option[1] not in letters or (takes_value and len(rest) < 2):
        raise shell.error(f"is given {option:.20}, which its `getopts` does not take in a word of its own")
    assign(shell, _checked_name(shell, words[1].string), known(option[1]))
    assign(shell, "OPTARG", rest[1] if takes_value else Text())
    assign(shell, "OPTIND", known(str(int(index) + (2 if takes_value else 1))))
    return True


def _jump(kind: str, shell: Shell, words: list[Text]) -> Status:
    if kind in ("exit", "return"):
        return shell.jump(kind, (words[0].unknown or words[0].string == "0") if words else shell.state.status)
    if not re.fullmatch(r"[1-9]\d*", levels := words[0].string if words else "1"):
        raise shell.error(f"has a `{kind}` that is not supported")
    return shell.jump(kind, True, int(levels))


def _shopt_or_trap(shell: Shell, words: list[Text]) -> Status:
    """These are ignored, except for the uses that change what other lines mean."""
    for word in words:
        if word.string in ("expand_aliases", "nocasematch", "lastpipe", "DEBUG", "RETURN"):
            raise shell.error(f"uses {word.string}, which is not supported")
    return True


_BUILTINS: dict[str, Callable[[Shell, list[Text]], Status]] = {
    ":": lambda *_: True,
    "true": lambda *_: True,
    "false": lambda *_: False,
    "test": _test,
    "[": lambda shell, words: _test(shell, words[:-1]),
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "cd": _cd,
    "pushd": _cd,
    "popd": lambda shell, _: _cd(shell, []),
    "pwd": _realpath,
    "realpath": _realpath,
    "readlink": _realpath,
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
    "shopt": _shopt_or_trap,
    "trap": _shopt_or_trap,
    **{kind: partial(_jump, kind) for kind in ("exit", "return", "break", "continue")},
}
