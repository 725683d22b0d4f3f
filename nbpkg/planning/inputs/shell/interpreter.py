"""Interpret each kind of statement in the syntax tree."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby

from nbpkg.planning.inputs.shell.builtins import run_command
from nbpkg.planning.inputs.shell.expansion import HEREDOC, STRING, WORDS, expand, expand_words
from nbpkg.planning.inputs.shell.shell import STATEMENT_COST, Action, Shell
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Function, Status, both, either, negate
from nbpkg.planning.inputs.shell.syntax import Node
from nbpkg.planning.inputs.shell.text import BREAK, Text, join, known, unknown, why_unknown
from nbpkg.planning.inputs.shell.utilities import evaluate_test, matches
from nbpkg.planning.inputs.shell.variables import NAME, Assignment, assign, calculate, declare

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_ESCAPED_BLANK = re.compile(r"(?:(?:[ \t]|\\\n)*\\[ \t])*")  # the grammar skips these, and bash does not


class Interpreter(Shell):
    """Reads a script. After `run()`, `commands` holds the programs that it may start."""

    def execute(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if not node.is_named or node.type == "comment":
                continue
            if node.next_sibling is not None and node.next_sibling.type == "&":
                self.subshell(partial(_statement, self, node))
                status = True
            else:
                status = _statement(self, node)
        return status


def _children(node: Node, *types: str) -> list[Node]:
    """Returns a node's children of these types, or by default all that are not punctuation or comments."""
    if types:
        return [child for child in node.children if child.type in types]
    return [child for child in node.named_children if child.type != "comment"]


def _statement(shell: Shell, node: Node, redirects: Sequence[Node] = ()) -> Status:
    """Interprets one statement. The grammar gives a list or a pipeline the redirections of its last command."""
    shell.at = node.start_byte
    shell.charge(STATEMENT_COST)
    with shell.nested():
        if node.type in _COMPOSITE:
            status = _COMPOSITE[node.type](shell, node, redirects)
        elif node.type in _STATEMENTS:
            own = _children(node, *_REDIRECTS) if node.type == "command" else []
            status = _redirect(shell, [*own, *redirects], partial(_STATEMENTS[node.type], shell, node))
        else:
            raise shell.error(f"has a {node.type.replace('_', ' ')}, which is not supported")
    shell.state.status = status
    is_simple = node.type in ("command", "test_command", "subshell") or shell.source.of(node).startswith("((")
    if status is False and is_simple and "e" in shell.state.options and not shell.in_condition:
        shell.jump("exit", False)
    return status


def _redirect(shell: Shell, redirects: list[Node], action: Action) -> Status:
    streams: dict[str, object] = {}
    for node in redirects:
        operator = next(child.type for child in node.children if not child.is_named)
        targets = node.children_by_field_name("destination")
        if len(targets) > 1 or node.child_by_field_name("argument"):
            raise shell.error("has arguments after a redirection, which is not supported")
        if node.type == "heredoc_redirect":
            streams["stdin"] = _heredoc(shell, node)
        elif node.type == "herestring_redirect":
            streams["stdin"] = expand(shell, node.named_children[-1].start_byte, node.end_byte) + known("\n")
        elif operator == "<":
            streams["stdin"] = unknown(f"the file that is read on {shell.where}")
        else:
            if not re.match(r"[2-9]", shell.source.of(node)):
                streams["stdout"] = []
            if targets and targets[0].type != "process_substitution" and "&" not in operator[1:]:
                shell.written.add(shell.absolute(expand(shell, targets[0].start_byte, node.end_byte)).string)
    with shell.using(**streams) if streams else nullcontext():
        return action()


def _heredoc(shell: Shell, node: Node) -> Text:
    source = shell.source
    *heading, closer = (child for child in node.children if child.type != "heredoc_body")
    start = source.string.index("\n", heading[-1].end_byte) + 1
    end = source.string.rfind("\n", 0, closer.end_byte - 1) + 1
    is_literal = re.search(r"""['"\\]""", source.of(_children(node, "heredoc_start")[0]))
    text = source.text[start:end] if is_literal else expand(shell, start, end, HEREDOC)
    if not source.of(node).startswith("<<-"):
        return text
    return join((text[line.start(1) : line.end()] for line in re.finditer(r"\t*(.*\n)", text.string)), "")


def _redirected_statement(shell: Shell, node: Node, outer: Sequence[Node]) -> Status:
    """The grammar puts all that follows a `<<` on its line inside that redirection."""
    body, heredocs = node.child_by_field_name("body"), _children(node, "heredoc_redirect")
    redirects = [each for parent in (node, *heredocs) for each in _children(parent, *_REDIRECTS)]
    first: Action = partial(_redirect, shell, redirects, lambda: True)
    if body:
        first = partial(_statement, shell, body, [*redirects, *outer])
    for heredoc in heredocs:
        if piped := _children(heredoc, "pipeline"):
            return _pipe(shell, [first, *(partial(_statement, shell, each) for each in _children(piped[0]))])
        if right := heredoc.child_by_field_name("right"):
            return _and_or(shell, heredoc, first, partial(_statement, shell, right))
    return first()


def _list(shell: Shell, node: Node, redirects: Sequence[Node]) -> Status:
    left, *_, right = _children(node)
    run = partial(_statement, shell)
    return _and_or(shell, node, partial(run, left), partial(run, right, redirects))


def _and_or(shell: Shell, node: Node, left: Action, right: Action) -> Status:
    if _children(node, "&&"):
        return shell.branch(shell.condition(left), right, lambda: False)
    return shell.branch(shell.condition(left), lambda: True, right)


def _pipeline(shell: Shell, node: Node, redirects: Sequence[Node]) -> Status:
    first, *middle, last = _children(node)
    negated = first.type == "negated_command"  # which negates the whole pipeline
    first = _children(first)[0] if negated else first
    stages = [partial(_statement, shell, each) for each in (first, *middle)]
    status = _pipe(shell, [*stages, partial(_statement, shell, last, redirects)])
    return negate(status) if negated else status


def _pipe(shell: Shell, stages: Sequence[Action]) -> Status:
    text, statuses = shell.stdin, []
    for stage in stages:
        with shell.using(stdin=text, stdout=[]):
            statuses.append(shell.subshell(stage))
            text = Text(shell.stdout)
    shell.stdout += text
    return reduce(both, statuses) if "pipefail" in shell.state.options else statuses[-1]


def _command(shell: Shell, node: Node) -> Status:
    if subshells := _children(node, "subshell"):  # as in `time ( … )`
        return _statement(shell, subshells[0])
    name = node.child_by_field_name("name")
    last = [name, *node.children_by_field_name("argument")][-1]
    if any(name.end_byte < each.start_byte < last.start_byte for each in _children(node, *_REDIRECTS)):
        raise shell.error("has arguments after a redirection, which is not supported")
    trailing = _ESCAPED_BLANK.match(shell.source.string, last.end_byte)
    end = trailing.end() if trailing else last.end_byte
    words = expand_words(shell, name.start_byte, end)
    origin = shell.source.text[end - 1 : end].pieces[-1].origin
    assignments = _children(node, "variable_assignment")  # these hold for this command only
    names = [shell.source.of(each.child_by_field_name("name")) for each in assignments]
    with shell.restoring(names):
        for each, variable in zip(assignments, names, strict=True):
            _assignments(shell, each)
            shell.state[variable] = replace(shell.state[variable], exported=True)
        return run_command(shell, words, None if origin is None else origin + 1)


def _assignment(shell: Shell, node: Node) -> Assignment:
    """Expands an assignment, without making it."""
    string, target = shell.source.string, node.child_by_field_name("name")
    name, bracket, _ = shell.source.of(target).partition("[")
    subscript = expand(shell, target.start_byte + len(name) + 1, target.end_byte - 1) if bracket else None
    append, start = string[target.end_byte] == "+", string.index("=", target.end_byte) + 1
    if string[start] in " \t\n;" and start < node.end_byte:  # the grammar took `B` for the value in `A= B`
        raise shell.error("has an empty assignment that is not understood")
    if string[start] == "(":
        return Assignment(name, expand_words(shell, start + 1, node.end_byte - 1), subscript, append)
    return Assignment(name, expand(shell, start, node.end_byte), subscript, append)


def _assignments(shell: Shell, node: Node) -> Status:
    shell.substitution_status = True
    for each in [node] if node.type == "variable_assignment" else node.named_children:
        name, value, subscript, append = _assignment(shell, each)
        assert value is not None
        assign(shell, name, value, subscript, append)
    return shell.substitution_status


def _declaration(shell: Shell, node: Node) -> Status:
    options, assignments = "", []
    for argument in _children(node):
        if argument.type == "variable_assignment":
            assignments.append(_assignment(shell, argument))
            continue
        for word in expand_words(shell, argument.start_byte, argument.end_byte):  # as in `export "$pair"`
            name, equals, value = word.string.partition("=")
            if name.startswith(("-", "+")):
                options += word.string.lstrip("-")
            elif NAME.fullmatch(name) and not word[: len(name)].unknown and not value.startswith("("):
                assignments.append(Assignment(name, word[len(name) + 1 :] if equals else None))
            elif not word.is_placeholder:
                reason = f"the declaration on {shell.where}, which is not supported"
                shell.state.invalidate_all(word.unknown or reason)
    declare(shell, node.children[0].type, options, assignments)
    return True


def _as_command(shell: Shell, node: Node) -> Status:
    return run_command(shell, expand_words(shell, node.start_byte, node.end_byte))


def _brackets(shell: Shell, node: Node) -> Status:
    """Interprets `(( … ))`, `[[ … ]]`, `[ … ]` or `{ … }`."""
    code, start, end = shell.source.of(node), node.start_byte + 2, node.end_byte - 2
    if code.startswith("(("):
        return _arithmetic(shell, start, end)
    if code.startswith("[["):
        groups = groupby(expand(shell, start, end, WORDS), lambda piece: piece.quoting == BREAK)
        words = [Text(pieces) for is_break, pieces in groups if not is_break]
        return evaluate_test(shell, words, double=True)
    return _as_command(shell, node) if code.startswith("[") else shell.execute(node.children)


def _arithmetic(shell: Shell, start: int, end: int) -> Status:
    value = calculate(shell, expand(shell, start, end, STRING))
    shell.assume(value)
    return value.unknown or value.string != "0"


def _if(shell: Shell, node: Node, later: Sequence[Node] | None = None) -> Status:
    """Interprets an `if`, or one of its clauses together with the `later` ones."""
    clauses = _children(node, "elif_clause", "else_clause") if later is None else later
    body = [child for child in node.children if child not in clauses]
    if node.type == "else_clause":
        return shell.execute(body)
    then = body.index(_children(node, "then")[0])
    status = shell.condition(partial(shell.execute, body[:then]))
    otherwise = partial(_if, shell, clauses[0], clauses[1:]) if clauses else lambda: True
    return shell.branch(status, partial(shell.execute, body[then:]), otherwise)


def _case(shell: Shell, node: Node) -> Status:
    value = expand(shell, *node.child_by_field_name("value").byte_range)
    items = _children(node, "case_item")

    def try_from(index: int) -> Status:
        if index == len(items):
            return True
        patterns = [expand(shell, *each.byte_range) for each in items[index].children_by_field_name("value")]
        matched = reduce(either, [matches(shell, value, pattern) for pattern in patterns])
        return shell.branch(matched, partial(enter, index), partial(try_from, index + 1))

    def enter(index: int) -> Status:
        children = items[index].children
        status = shell.execute(children[[child.type for child in children].index(")") :])
        fall_through = {";&": enter, ";;&": try_from}.get(children[-1].type)
        return fall_through(index + 1) if fall_through and index + 1 < len(items) else status

    return try_from(0)


def _body(shell: Shell, node: Node) -> Action:
    return partial(shell.execute, node.child_by_field_name("body").children)


def _for(shell: Shell, node: Node) -> Status:
    if _children(node, "select"):
        raise shell.error("has a `select`, which needs user input")
    name, values = shell.source.of(node.child_by_field_name("variable")), node.children_by_field_name("value")
    words = expand_words(shell, values[0].start_byte, values[-1].end_byte) if values else []
    if not _children(node, "in"):
        words = shell.state[ARGUMENTS].values
    shell.assume(*(word for word in words if word.is_placeholder))
    remaining = [word for word in reversed(words) if not word.is_placeholder]
    lists_files = any(word.string == "*" for word in words)
    reason = f"the files on {shell.where}" if lists_files else why_unknown(*words)

    def next_word() -> Status:
        if not reason and not remaining:
            return False
        assign(shell, name, unknown(reason) if reason else remaining.pop())
        return reason or True

    return shell.loop(next_word, _body(shell, node), bounded=True)


def _c_style_for(shell: Shell, node: Node) -> Status:
    opening, first, second, closing, *_ = _children(node, "((", ";", "))")
    _arithmetic(shell, opening.end_byte, first.start_byte)
    has_condition = shell.source.string[first.end_byte : second.start_byte].strip()
    condition = partial(_arithmetic, shell, first.end_byte, second.start_byte)
    step = partial(_arithmetic, shell, second.end_byte, closing.start_byte)
    return shell.loop(condition if has_condition else lambda: True, _body(shell, node), step)


def _while(shell: Shell, node: Node) -> Status:
    def condition() -> Status:
        status = shell.condition(partial(shell.execute, node.children[:-1]))
        return negate(status) if _children(node, "until") else status

    return shell.loop(condition, _body(shell, node))


def _function_definition(shell: Shell, node: Node) -> Status:
    name = shell.source.of(node.child_by_field_name("name"))
    shell.state.functions[name] = Function(shell.source, node.child_by_field_name("body"))
    return True


_COMPOSITE: dict[str, Callable[[Shell, Node, Sequence[Node]], Status]] = {
    "list": _list,
    "pipeline": _pipeline,
    "redirected_statement": _redirected_statement,
}
_STATEMENTS: dict[str, Callable[[Shell, Node], Status]] = {
    "command": _command,
    "variable_assignment": _assignments,
    "variable_assignments": _assignments,
    "declaration_command": _declaration,
    "unset_command": _as_command,
    "test_command": _brackets,
    "compound_statement": _brackets,
    "negated_command": lambda shell, node: negate(shell.condition(partial(shell.execute, node.children))),
    "subshell": lambda shell, node: shell.subshell(partial(shell.execute, node.children)),
    "if_statement": _if,
    "case_statement": _case,
    "for_statement": _for,
    "c_style_for_statement": _c_style_for,
    "while_statement": _while,
    "function_definition": _function_definition,
}
