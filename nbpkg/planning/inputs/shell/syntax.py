"""Parse shell code with tree-sitter, which is an optional dependency."""

import re
from collections.abc import Iterator
from typing import Any

from nbpkg.errors import Error, require
from nbpkg.planning.inputs.shell.text import Text

Node = Any  # a tree_sitter.Node
# The grammar gets one harmless character for each byte that is not ASCII, and for unknown text.
_AS_ASCII = bytes(code if 0 < code < 128 else ord(".") for code in range(256))
_COMMENT_IN_BACKTICKS = re.compile(r"`[ \t]*#[^`\n]*`")
# `expansion` scans these as text, so the grammar's errors inside them do not matter.
_READ_AS_TEXT = ("expansion", "arithmetic_expansion", "heredoc_body")


def _parse(code: bytes) -> Node:
    tree_sitter, bash = (require(name, '"nbpkg[plan]"') for name in ("tree_sitter", "tree_sitter_bash"))
    return tree_sitter.Parser(tree_sitter.Language(bash.language())).parse(code).root_node


class Source:
    """A script, a file that it sources, or text that it evaluates.

    `name` is that of a sourced file. `within` says where evaluated text is run, since it has no lines of its own.
    """

    def __init__(self, text: Text, name: str = "", within: str = "") -> None:
        self.text, self._name, self._within = text, name, within
        self.string = re.sub(r"(?<!\\)\\\n?\Z", "", text.string)
        self.string = _COMMENT_IN_BACKTICKS.sub(lambda found: "``".ljust(len(found[0])), self.string) + "\n"
        self.root = _parse(self.string.replace("`` ", "   ").encode("latin-1").translate(_AS_ASCII))
        self.substitutions: dict[int, Node] = {}  # by the offset of their opening bracket or backtick
        for node in self._nodes():
            if node.type in ("command_substitution", "process_substitution"):
                opener = re.compile(r"[$<>]\(|`").search(self.string, node.start_byte)
                self.substitutions[opener.start() if opener else node.start_byte] = node

    def _nodes(self) -> Iterator[Node]:
        """Yields every node, and raises Error at the first syntax error."""
        pending = [(self.root, False)]
        while pending:
            node, ignore_errors = pending.pop()
            if (node.is_error or node.is_missing) and not ignore_errors:
                # An error may begin with whole statements, which are not at fault.
                at_fault = next((each for each in node.children if each.has_error or not each.is_named), node)
                start = self.string.rfind("\n", 0, at_fault.start_byte) + 1
                shown = self.string[start : node.end_byte].strip().partition("\n")[0][:40]
                what = f"{shown!r} is not understood" if node.is_error else f"a {node.type} is missing"
                raise Error(f"On {self.where(start)}, {what}. Is a quote or a bracket never closed?")
            yield node
            if node.type == "command_substitution" or node.type in _READ_AS_TEXT:
                ignore_errors = node.type in _READ_AS_TEXT
            pending += [(child, ignore_errors) for child in reversed(node.children)]

    def where(self, at: int) -> str:
        line = f"line {self.string.count(chr(10), 0, at) + 1}"
        return self._within or (f"{line} of {self._name}" if self._name else line)

    def of(self, node: Node) -> str:
        return self.string[node.start_byte : node.end_byte]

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
