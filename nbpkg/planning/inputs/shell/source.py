"""Shell code with its syntax tree."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import tree_sitter
import tree_sitter_bash

from nbpkg.errors import Error
from nbpkg.planning.inputs.shell.text import Text, cut, plain

Node = Any  # tree_sitter's
# The grammar gets one harmless character for each byte that is not ASCII, and for unknown text.
_AS_ASCII = bytes(code if 0 < code < 128 else ord(".") for code in range(256))
_COMMENT_IN_BACKTICKS = re.compile(r"`[ \t]*#[^`\n]*`")
_READ_AS_TEXT = (
    "expansion",
    "arithmetic_expansion",
    "heredoc_body",
)  # what the grammar makes of these is not used


@cache
def _grammar() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


class Source:
    """A script, a file that it sources, or text that it evaluates.

    `name` is that of a sourced file. `within` says where evaluated text is run, since it has no lines of its own.
    """

    def __init__(self, text: Text, name: str = "", within: str = "") -> None:
        self.text, self._name, self._within = text, name, within
        self.string = re.sub(r"(?<!\\)\\\n?\Z", "", plain(text))
        self.string = _COMMENT_IN_BACKTICKS.sub(lambda found: "``".ljust(len(found[0])), self.string) + "\n"
        code = self.string.replace("`` ", "   ").encode("latin-1").translate(_AS_ASCII)
        self.root = tree_sitter.Parser(_grammar()).parse(code).root_node
        self._substitutions: dict[int, Node] = {}
        for node in self._nodes():
            if node.type in ("command_substitution", "process_substitution"):
                opener = re.compile(r"[$<>]\(|`").search(self.string, node.start_byte)
                self._substitutions[opener.start() if opener else node.start_byte] = node

    def _nodes(self) -> Iterator[Node]:
        """Yields every node, and refuses the first that the grammar could not make sense of."""
        pending = [(self.root, False)]
        while pending:
            node, excused = pending.pop()
            if (node.is_error or node.is_missing) and not excused:
                # An error may begin with whole statements, which are not at fault.
                at_fault = next((each for each in node.children if each.has_error or not each.is_named), node)
                start = self.string.rfind("\n", 0, at_fault.start_byte) + 1
                shown = self.string[start : node.end_byte].strip().partition("\n")[0][:40]
                what = f"{shown!r} is not understood" if node.is_error else f"a {node.type} is missing"
                raise Error(f"On {self.where(start)}, {what}. Is a quote or a bracket never closed?")
            yield node
            excused = (excused or node.type in _READ_AS_TEXT) and node.type != "command_substitution"
            pending += [(child, excused) for child in reversed(node.children)]

    def where(self, at: int) -> str:
        line = f"line {self.string.count(chr(10), 0, at) + 1}"
        return self._within or (f"{line} of {self._name}" if self._name else line)

    def of(self, node: Node) -> str:
        return self.string[node.start_byte : node.end_byte]

    def cut(self, start: int, end: int) -> Text:
        return cut(self.text, start, end)

    def substitution_at(self, at: int) -> Node | None:
        return self._substitutions.get(at)

    def closing(self, at: int, limit: int) -> int:
        """Returns where the bracket that opens at `at` closes."""
        opener = self.string[at]
        closer, depth = {"(": ")", "{": "}", "[": "]"}[opener], 0
        tokens = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|\$\{|[^{]""" if opener == "{" else r"\\.|.", re.DOTALL)
        for found in tokens.finditer(self.string, at - 1 if opener == "{" else at, limit):
            depth += found[0] in (opener, "${") if opener == "{" else found[0] == opener
            depth -= found[0] == closer
            if not depth:
                return found.start()
        raise Error(f"The {opener} on {self.where(at)} is never closed.")
