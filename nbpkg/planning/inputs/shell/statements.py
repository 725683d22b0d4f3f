"""Each kind of statement in the syntax tree."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from nbpkg.planning.inputs.shell import conditions, declarations
from nbpkg.planning.inputs.shell.builtins import run_command
from nbpkg.planning.inputs.shell.expansion import DOCUMENT, STRING, expand
from nbpkg.planning.inputs.shell.source import Node
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Function, Variable
from nbpkg.planning.inputs.shell.text import (
    Outcome,
    Text,
    cut,
    doubt_in,
    joined,
    known,
    opposite,
    plain,
    unknown,
)
from nbpkg.planning.inputs.shell.variables import assign, calculate
from nbpkg.planning.inputs.shell.words import BREAK, Part, as_text, is_ghost

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_ESCAPED_BLANK = re.compile(
    r"(?:(?:[ \t]|\\\n)*\\[ \t])*"
)  # which the grammar passes over, and bash does not


def run_all(shell: "Shell", nodes: Sequence[Node]) -> Outcome:
    """Runs the statements among these nodes, for as long as the script goes on."""
    outcome: Outcome = True
    for node in nodes:
        if shell.state is not None and node.is_named and node.type != "comment":
            in_background = node.next_sibling is not None and node.next_sibling.type == "&"
            outcome = shell.subshell(partial(run, shell, node)) or True if in_background else run(shell, node)
    return outcome


def run(shell: "Shell", node: Node, redirects: Sequence[Node] = ()) -> Outcome:
    """Runs one statement. The grammar gives a list or a pipeline the redirections of its last command."""
    shell.at = node.start_byte
    shell.charge(100)
    with shell.deeper():
        if node.type in _COMPOSITE:
            outcome = _COMPOSITE[node.type](shell, node, redirects)
        elif node.type in _STATEMENTS:
            own = [child for child in node.children if child.type in _REDIRECTS and node.type == "command"]
            outcome = _redirected(shell, [*own, *redirects], partial(_STATEMENTS[node.type], shell, node))
        else:
            raise shell.refusal(f"has a {node.type.replace('_', ' ')}, which is not understood")
    if shell.state is not None:
        shell.state.status = outcome
        is_plain = node.type in ("command", "test_command", "subshell") or shell.source.of(node).startswith(
            "(("
        )
        if outcome is False and is_plain and "e" in shell.state.options and not shell.testing:
            shell.leave("exit", False)
    return outcome


def _redirected(shell: "Shell", redirects: list[Node], action: Callable[[], Outcome]) -> Outcome:
    given, silenced = None, False
    for node in redirects:
        operator = next(child for child in node.children if not child.is_named)
        targets = node.children_by_field_name("destination")
        if len(targets) > 1:
            raise shell.refusal("has arguments after a redirection, which are not understood")
        if node.type == "heredoc_redirect":
            given = _document(shell, node)
        elif node.type == "herestring_redirect":
            given = as_text(shell.operand(node.named_children[-1].start_byte, node.end_byte)) + known("\n")
        elif operator.type == "<":
            given = unknown(f"the file that is read on {shell.where}")
        else:
            silenced = silenced or not re.match(r"[2-9]", shell.source.of(node))
            if targets and targets[0].type != "process_substitution" and "&" not in operator.type[1:]:
                shell.written.add(
                    plain(shell.absolute(as_text(shell.operand(targets[0].start_byte, node.end_byte))))
                )
    before, length = shell.input, len(shell.output)
    shell.input = before if given is None else given
    outcome = action()
    shell.input = shell.input if given is None else before
    if silenced:
        del shell.output[length:]
    return outcome


def _document(shell: "Shell", node: Node) -> Text:
    source = shell.source
    *heading, closer = (child for child in node.children if child.type != "heredoc_body")
    opener = next(child for child in heading if child.type == "heredoc_start")
    start, end = (
        source.string.index("\n", heading[-1].end_byte) + 1,
        source.string.rfind("\n", 0, closer.end_byte - 1) + 1,
    )
    is_literal = re.search(r"""['"\\]""", source.of(opener))
    text = source.cut(start, end) if is_literal else as_text(expand(shell, start, end, DOCUMENT))
    if not source.of(node).startswith("<<-"):
        return text
    return joined([cut(text, *line.span(1)) for line in re.finditer(r"\t*([^\n]*\n)", plain(text))], "")


def _with_redirects(shell: "Shell", node: Node, outer: Sequence[Node]) -> Outcome:
    """Runs a redirected statement. The grammar puts what follows a `<<` on its line inside that redirection."""
    body, redirects = (
        node.child_by_field_name("body"),
        [each for each in node.children if each.type in _REDIRECTS],
    )
    document = next((each for each in redirects if each.type == "heredoc_redirect"), None)
    inside = document.children if document else []
    redirects += [each for each in inside if each.type in _REDIRECTS]
    if document and document.child_by_field_name("argument"):
        raise shell.refusal("has arguments after a here-document, which are not understood")
    first = (
        partial(run, shell, body, [*redirects, *outer])
        if body
        else partial(_redirected, shell, redirects, lambda: True)
    )
    if piped := next((each for each in inside if each.type == "pipeline"), None):
        return _through_pipes(shell, [first, *(partial(run, shell, each) for each in piped.named_children)])
    if document and (right := document.child_by_field_name("right")):
        return _connected(
            shell, first, document.child_by_field_name("operator").type, partial(run, shell, right)
        )
    return first()


def _list(shell: "Shell", node: Node, redirects: Sequence[Node]) -> Outcome:
    left, *_, right = (child for child in node.named_children if child.type != "comment")
    connector = next(child.type for child in node.children if child.type in ("&&", "||"))
    return _connected(shell, partial(run, shell, left), connector, partial(run, shell, right, redirects))


def _connected(
    shell: "Shell", left: Callable[[], Outcome], connector: str, right: Callable[[], Outcome]
) -> Outcome:
    outcome = shell.tested(left)
    if connector == "&&":
        return shell.branch(outcome, right, lambda: False)
    return shell.branch(outcome, lambda: True, right)


def _pipeline(shell: "Shell", node: Node, redirects: Sequence[Node]) -> Outcome:
    first, *middle, last = (child for child in node.named_children if child.type != "comment")
    negated = first.type == "negated_command"  # which is of the whole pipeline
    stages = [partial(run, shell, each) for each in (first.named_children[0] if negated else first, *middle)]
    outcome = _through_pipes(shell, [*stages, partial(run, shell, last, redirects)])
    return opposite(outcome) if negated else outcome


def _through_pipes(shell: "Shell", stages: Sequence[Callable[[], Outcome]]) -> Outcome:
    before, length = shell.input, len(shell.output)
    every: Outcome = True
    outcome: Outcome = True
    for index, stage in enumerate(stages):
        if index:
            shell.input = tuple(shell.output[length:])
            del shell.output[length:]
        outcome = shell.subshell(stage)
        every = conditions.both(every, outcome)
    shell.input = before
    return every if "pipefail" in shell.now.options else outcome


def _command(shell: "Shell", node: Node) -> Outcome:
    source, name = shell.source, node.child_by_field_name("name")
    arguments = [name, *node.children_by_field_name("argument")]
    if any(each.type == "subshell" for each in node.children):  # as in `time ( … )`
        return run(shell, next(each for each in node.children if each.type == "subshell"))
    if any(
        each.type in _REDIRECTS and name.end_byte < each.start_byte < arguments[-1].start_byte
        for each in node.children
    ):
        raise shell.refusal("has arguments after a redirection, which are not understood")
    trailing = _ESCAPED_BLANK.match(source.string, arguments[-1].end_byte)
    end = trailing.end() if trailing else arguments[-1].end_byte
    words = shell.words(name.start_byte, end)
    assignments = [each for each in node.children if each.type == "variable_assignment"]
    saved = {}
    for assignment in (
        declarations.expanded(shell, each) for each in assignments
    ):  # they hold for this command only
        saved[assignment.name] = shell.now.get(assignment.name) or Variable()
        declarations.make(shell, assignment)
        shell.now.put(assignment.name, replace(shell.now.get(assignment.name) or Variable(), exported=True))
    shell.at = node.start_byte
    last = source.cut(end - 1, end)[-1]
    outcome = run_command(shell, words, None if last.origin is None else last.origin + len(last.text))
    for variable_name, variable in saved.items() if shell.state else ():
        shell.now.put(variable_name, variable)
    return outcome


def _assignments(shell: "Shell", node: Node) -> Outcome:
    shell.substitution_status = True
    for each in [node] if node.type == "variable_assignment" else node.named_children:
        declarations.make(shell, declarations.expanded(shell, each))
    return shell.substitution_status


def _declaration(shell: "Shell", node: Node) -> Outcome:
    keyword, *arguments = (child for child in node.children if child.type != "comment")
    options, assignments = "", []
    for argument in arguments:
        if argument.type == "variable_assignment":
            assignments.append(declarations.expanded(shell, argument))
            continue
        for word in shell.words(argument.start_byte, argument.end_byte):
            if plain(word).startswith(("-", "+")):
                options += plain(word).lstrip("-")
            elif not is_ghost(word):
                assignments.append(declarations.from_word(shell, word))
    declarations.declare(shell, keyword.type, options, assignments)
    return True


def _as_a_command(shell: "Shell", node: Node) -> Outcome:
    return run_command(shell, shell.words(node.start_byte, node.end_byte), None)


def _test(shell: "Shell", node: Node) -> Outcome:
    code = shell.source.of(node)
    if code.startswith("(("):
        return _is_not_zero(shell, node.start_byte + 2, node.end_byte - 2)
    if not code.startswith("[["):
        return _as_a_command(shell, node)
    operands: list[list[Part]] = [[]]
    for part in expand(shell, node.start_byte + 2, node.end_byte - 2):
        if part.mode == BREAK:
            operands.append([])
        else:
            operands[-1].append(part)
    return conditions.outcome_of(shell, [each for each in operands if each], double=True)


def _is_not_zero(shell: "Shell", start: int, end: int) -> Outcome:
    value = calculate(shell, as_text(expand(shell, start, end, STRING)))
    shell.assume(value)
    return doubt_in(value) or plain(value) != "0"


def _group(shell: "Shell", node: Node) -> Outcome:
    return _test(shell, node) if shell.source.of(node).startswith("((") else run_all(shell, node.children)


def _if(shell: "Shell", node: Node, later: Sequence[Node] | None = None) -> Outcome:
    """Runs an `if`, or one of its clauses with the `later` ones."""
    body = [child for child in node.children if child.type not in ("elif_clause", "else_clause")]
    clauses = [child for child in node.children if child not in body] if later is None else later
    if node.type == "else_clause":
        return run_all(shell, body)
    then = next(index for index, child in enumerate(body) if child.type == "then")
    outcome = shell.tested(partial(run_all, shell, body[:then]))
    otherwise = partial(_if, shell, clauses[0], clauses[1:]) if clauses else lambda: True
    return shell.branch(outcome, partial(run_all, shell, body[then:]), otherwise)


def _case(shell: "Shell", node: Node) -> Outcome:
    subject = node.child_by_field_name("value")
    value = as_text(shell.operand(subject.start_byte, subject.end_byte))
    items = [child for child in node.children if child.type == "case_item"]

    def try_from(index: int) -> Outcome:
        if index == len(items):
            return True
        matched: Outcome = False
        for each in items[index].children_by_field_name("value"):
            this = conditions.matches(shell, value, shell.operand(each.start_byte, each.end_byte))
            matched = opposite(conditions.both(opposite(matched), opposite(this)))
        return shell.branch(matched, partial(enter, index), partial(try_from, index + 1))

    def enter(index: int) -> Outcome:
        children = items[index].children
        outcome = run_all(shell, children[[child.type for child in children].index(")") :])
        onward = {";&": enter, ";;&": try_from}.get(children[-1].type)
        return onward(index + 1) if onward and shell.state and index + 1 < len(items) else outcome

    return try_from(0)


def _for(shell: "Shell", node: Node) -> Outcome:
    if node.children[0].type == "select":
        raise shell.refusal("has a `select`, which asks its user")
    name, values = shell.source.of(node.child_by_field_name("variable")), node.children_by_field_name("value")
    words = shell.words(values[0].start_byte, values[-1].end_byte) if values else []
    if not any(child.type == "in" for child in node.children):
        words = (shell.now.get(ARGUMENTS) or Variable()).values
    shell.assume(*filter(is_ghost, words))
    remaining, doubt = [word for word in reversed(words) if not is_ghost(word)], doubt_in(*words)
    if "*" in map(plain, words):
        doubt = f"the files on {shell.where}"

    def take_next() -> Outcome:
        if not doubt and not remaining:
            return False
        assign(shell, name, unknown(doubt) if doubt else remaining.pop())
        return doubt or True

    return shell.loop(
        take_next, partial(run_all, shell, node.child_by_field_name("body").children), bounded=True
    )


def _counting_for(shell: "Shell", node: Node) -> Outcome:
    opening, first, second = (
        child
        for child in node.children
        if child.type in ("((", ";") and child.start_byte < _closing(node).start_byte
    )
    _is_not_zero(shell, opening.end_byte, first.start_byte)
    has_test = shell.source.string[first.end_byte : second.start_byte].strip()
    return shell.loop(
        partial(_is_not_zero, shell, first.end_byte, second.start_byte) if has_test else lambda: True,
        partial(run_all, shell, node.child_by_field_name("body").children),
        partial(_is_not_zero, shell, second.end_byte, _closing(node).start_byte),
    )


def _closing(node: Node) -> Node:
    return next(child for child in node.children if child.type == "))")


def _while(shell: "Shell", node: Node) -> Outcome:
    def goes_on() -> Outcome:
        outcome = shell.tested(partial(run_all, shell, node.children[:-1]))
        return opposite(outcome) if node.children[0].type == "until" else outcome

    return shell.loop(goes_on, partial(run_all, shell, node.child_by_field_name("body").children))


def _definition(shell: "Shell", node: Node) -> Outcome:
    name = shell.source.of(node.child_by_field_name("name"))
    shell.now.functions[name] = Function(shell.source, node.child_by_field_name("body"))
    return True


_COMPOSITE: dict[str, Callable[["Shell", Node, Sequence[Node]], Outcome]] = {
    "list": _list,
    "pipeline": _pipeline,
    "redirected_statement": _with_redirects,
}
_STATEMENTS: dict[str, Callable[["Shell", Node], Outcome]] = {
    "command": _command,
    "variable_assignment": _assignments,
    "variable_assignments": _assignments,
    "declaration_command": _declaration,
    "unset_command": _as_a_command,
    "test_command": _test,
    "negated_command": lambda shell, node: opposite(shell.tested(partial(run_all, shell, node.children))),
    "compound_statement": _group,
    "subshell": lambda shell, node: shell.subshell(partial(run_all, shell, node.children)),
    "if_statement": _if,
    "case_statement": _case,
    "for_statement": _for,
    "c_style_for_statement": _counting_for,
    "while_statement": _while,
    "function_definition": _definition,
}
