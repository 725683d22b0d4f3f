"""A shell's variables and functions, and how the states after two branches are merged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbpkg.planning.inputs.shell.syntax import Node, Source
from nbpkg.planning.inputs.shell.text import BLANKS, Text, join, unknown, why_unknown

ARGUMENTS = "@"  # the positional parameters are an array of this name
Key = int | str
Status = bool | str  # of a command: whether it succeeds, or else why that is unknown


def negate(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def both(one: Status, other: Status) -> Status:
    if one is False or other is False:
        return False
    return other if one is True else one


def either(one: Status, other: Status) -> Status:
    return negate(both(negate(one), negate(other)))


@dataclass(frozen=True)
class Variable:
    """A scalar is an array with the one key 0. A variable without items is unset."""

    items: Mapping[Key, Text] = field(default_factory=dict)
    kind: str = "scalar"  # or "array", or "map" for an associative array
    exported: bool = False
    integer: bool = False
    readonly: bool = False
    unknown: str = ""  # why it is unknown which items it has

    @classmethod
    def array(cls, values: list[Text]) -> "Variable":
        return cls(dict(enumerate(values)), "array", unknown=why_unknown(*values))

    def as_unknown(self, reason: str) -> "Variable":
        return replace(self, items={"0" if self.kind == "map" else 0: unknown(reason)}, unknown=reason)

    @property
    def value(self) -> Text:
        return self.items.get(0, Text())

    @property
    def values(self) -> list[Text]:
        return [self.items[key] for key in sorted(self.items)]

    @property
    def next_index(self) -> int:
        return max((key for key in self.items if isinstance(key, int)), default=-1) + 1

    @property
    def contents(self) -> dict[Key, tuple[str, bool]]:
        """Its items without their origins, for comparison."""
        return {key: (text.string, bool(text.unknown)) for key, text in self.items.items()}


UNDECLARED = Variable()  # compared by identity: the script never sets or unsets it, but the environment might


class Function(NamedTuple):
    source: Source
    body: Node
    exported: bool = False


@dataclass
class State:
    scopes: list[dict[str, Variable]]  # the global one, and then each running function's
    functions: dict[str, Function | str] = field(default_factory=dict)  # a str says why it is unknown
    options: frozenset[str] = frozenset()  # the letters of `set`, and "pipefail"
    status: Status = True
    unknown: str = ""  # why any variable that is not in `scopes` may be set

    def copy(self) -> "State":
        return replace(self, scopes=[dict(scope) for scope in self.scopes], functions=dict(self.functions))

    def scope_of(self, name: str) -> dict[str, Variable]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    @property
    def default(self) -> Variable:
        return UNDECLARED.as_unknown(self.unknown) if self.unknown else UNDECLARED

    def __getitem__(self, name: str) -> Variable:
        return self.scope_of(name).get(name) or self.default

    def __setitem__(self, name: str, variable: Variable) -> None:
        self.scope_of(name)[name] = variable

    def invalidate(self, name: str, reason: str) -> None:
        self[name] = self[name].as_unknown(reason)

    def invalidate_all(self, reason: str) -> Status:
        """Makes every variable unknown, after code that cannot be read. Returns that code's unknown status."""
        self.unknown = reason
        for scope in self.scopes:
            for name in scope.keys() - {ARGUMENTS, "0", "BASH_SOURCE", "IFS"}:
                scope[name] = scope[name].as_unknown(reason)
        return reason

    def exported(self) -> dict[str, Variable]:
        visible = {name: variable for scope in self.scopes for name, variable in scope.items()}
        return {name: each for name, each in visible.items() if each.exported and each.kind == "scalar"}


def merge(one: State, other: State, reason: str, keep_words: bool = True) -> State:
    """Returns what holds in both states. Whatever differs becomes unknown.

    With `keep_words`, such a value still has the words of both, so that it is known which flags are affected.
    """
    result = one.copy()
    for scope, ours, theirs in zip(result.scopes, one.scopes, other.scopes, strict=True):
        for name in ours.keys() | theirs.keys():
            first, second = ours.get(name) or one.default, theirs.get(name) or other.default
            if first is second or (first.unknown == second.unknown and first.contents == second.contents):
                scope[name] = first
            elif keep_words:
                scope[name] = _merge_variables(first, second, reason)
            else:
                scope[name] = first.as_unknown(reason)
    for name in one.functions.keys() | other.functions.keys():
        if one.functions.get(name) != other.functions.get(name):
            result.functions[name] = reason
    result.options &= other.options
    result.unknown = one.unknown or other.unknown
    result.status = one.status if one.status == other.status else reason
    return result


def _prefix_length(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _merge_variables(one: Variable, other: Variable, reason: str) -> Variable:
    kinds = {each.kind for each in (one, other) if each.items}
    if kinds == {"scalar"}:
        value = _merge_texts(one.value, other.value, reason)
        return replace(one if one.items else other, items={0: value}, unknown=reason)
    if kinds != {"array"}:
        return one.as_unknown(reason)
    first, second = one.values, other.values
    shared = _prefix_length([text.string for text in first], [text.string for text in second])
    start = [b if b.unknown else a for a, b in zip(first[:shared], second, strict=False)]
    rest = [text.uncertain(reason) for text in first[shared:] + second[shared:]]
    return replace(one, items=dict(enumerate(start + rest)), kind="array", unknown=reason)


def _merge_texts(one: Text, other: Text, reason: str) -> Text:
    """Returns the words that two texts begin with, and then the rest of both, marked as unknown."""
    strings = [one.string, other.string]
    if not any(" " in each or "\n" in each or each.startswith("-") for each in strings):
        return unknown(reason)
    shared = _prefix_length(*strings)
    while shared and not all(each[shared : shared + 1] in BLANKS for each in strings):  # back to a word's end
        shared -= 1
    start = other[:shared] if other[:shared].unknown else one[:shared]
    rest = join(text[shared:] for text in (one, other) if text.string[shared:])
    return start + (rest.uncertain(reason) if rest.string.strip() else rest)
