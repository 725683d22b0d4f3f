"""A shell's variables and functions, and what is left of them when it is not known which way a script went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbpkg.planning.inputs.shell.source import Node, Source
from nbpkg.planning.inputs.shell.text import (
    UNKNOWN,
    Outcome,
    Text,
    cut,
    doubt_in,
    doubted,
    joined,
    plain,
    unknown,
)

ARGUMENTS = "@"  # the positional parameters are an array of this name
Key = int | str


@dataclass(frozen=True)
class Variable:
    """A scalar is an array with the one key 0. A variable without items is unset."""

    items: Mapping[Key, Text] = field(default_factory=dict)
    kind: str = "scalar"  # or "array", or "map"
    exported: bool = False
    integer: bool = False
    readonly: bool = False
    doubt: str = ""  # why it is not known which items it has

    @classmethod
    def listing(cls, values: list[Text]) -> "Variable":
        return cls(dict(enumerate(values)), "array", doubt=doubt_in(*values))

    def forgotten(self, doubt: str) -> "Variable":
        return replace(self, items={"0" if self.kind == "map" else 0: unknown(doubt)}, doubt=doubt)

    @property
    def keys(self) -> list[Key]:
        if self.kind != "map":
            return sorted(self.items)
        newest_first = reversed(list(self.items))
        return sorted(newest_first, key=lambda key: _bucket(str(key)))

    @property
    def values(self) -> list[Text]:
        return [self.items[key] for key in self.keys]

    @property
    def strings(self) -> dict[Key, tuple[str, bool]]:
        """What it holds, without where that came from."""
        return {key: (plain(text), bool(doubt_in(text))) for key, text in self.items.items()}


def _bucket(key: str) -> int:
    """Returns where bash 5 keeps a key of a map, which decides their order: by its FNV-1 hash."""
    code = 2166136261
    for character in key:
        code = (code * 16777619 % 2**32) ^ ord(character)
    return code % 1024


class Function(NamedTuple):
    source: Source
    body: Node
    exported: bool = False


@dataclass
class State:
    scopes: list[dict[str, Variable]]  # the global one, and then each running function's
    functions: dict[str, Function | str] = field(default_factory=dict)  # a str says why it is not known
    options: frozenset[str] = frozenset()  # the letters of `set`, and "pipefail"
    status: Outcome = True
    amnesia: str = ""  # why any variable that is not here may be set

    def copy(self) -> "State":
        return replace(self, scopes=[dict(scope) for scope in self.scopes], functions=dict(self.functions))

    def _scope_of(self, name: str) -> dict[str, Variable]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    def get(self, name: str) -> Variable | None:
        """Returns a variable, or None if the script has never said anything of it."""
        variable = self._scope_of(name).get(name)
        return Variable().forgotten(self.amnesia) if variable is None and self.amnesia else variable

    def put(self, name: str, variable: Variable) -> None:
        self._scope_of(name)[name] = variable

    def forget(self, name: str, doubt: str) -> None:
        self.put(name, (self.get(name) or Variable()).forgotten(doubt))

    def forget_all(self, doubt: str) -> None:
        self.amnesia = self.status = doubt
        for scope in self.scopes:
            for name in scope.keys() - {ARGUMENTS, "0", "BASH_SOURCE", "IFS"}:
                scope[name] = scope[name].forgotten(doubt)

    def exported(self) -> dict[str, Variable]:
        visible = {name: variable for scope in self.scopes for name, variable in scope.items()}
        return {name: each for name, each in visible.items() if each.exported and each.kind == "scalar"}


def merged(one: State | None, other: State | None, doubt: str, forgetting: bool = False) -> State | None:
    """Returns what holds whichever of two states the shell is in. None is a way that goes no further.

    What differs keeps the words of both, as doubtful. With `forgetting` it keeps none, so that a loop settles.
    """
    if one is None or other is None:
        return one or other
    result = one.copy()
    for scope, ours, theirs in zip(result.scopes, one.scopes, other.scopes, strict=True):
        for name in ours.keys() | theirs.keys():
            first, second = ours.get(name, _absent(one)), theirs.get(name, _absent(other))
            if first is second or (first.doubt == second.doubt and first.strings == second.strings):
                scope[name] = first
            else:
                scope[name] = first.forgotten(doubt) if forgetting else _either(first, second, doubt)
    for name in one.functions.keys() | other.functions.keys():
        if one.functions.get(name) != other.functions.get(name):
            result.functions[name] = doubt
    result.options &= other.options
    result.amnesia = one.amnesia or other.amnesia
    result.status = one.status if one.status == other.status else doubt
    return result


def _shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _absent(state: State) -> Variable:
    return Variable().forgotten(state.amnesia) if state.amnesia else Variable()


def _either(one: Variable, other: Variable, doubt: str) -> Variable:
    kinds = {each.kind for each in (one, other) if each.items}
    if kinds == {"scalar"}:
        value = _either_text(one.items.get(0, ()), other.items.get(0, ()), doubt)
        return replace(one if one.items else other, items={0: value}, doubt=doubt)
    if kinds != {"array"}:
        return one.forgotten(doubt)
    first, second = one.values, other.values
    shared = _shared_length(list(map(plain, first)), list(map(plain, second)))
    start = [b if doubt_in(b) else a for a, b in zip(first[:shared], second, strict=False)]
    rest = [doubted(text, doubt) for text in first[shared:] + second[shared:]]
    return replace(one, items=dict(enumerate(start + rest)), kind="array", doubt=doubt)


def _either_text(one: Text, other: Text, doubt: str) -> Text:
    """Returns the words that two texts begin with, and then the rest of both as doubtful."""
    strings = plain(one), plain(other)
    if not any(" " in each or "\n" in each or each.startswith("-") for each in strings):
        return unknown(doubt)
    shared = _shared_length(*strings)
    while shared and not all(each[shared : shared + 1] in ("", " ", "\t", "\n") for each in strings):
        shared -= 1
    start = cut(other if doubt_in(cut(other, 0, shared)) else one, 0, shared)
    rests = [cut(text, shared, len(string)) for text, string in zip((one, other), strings, strict=True)]
    rest = joined([each for each in rests if plain(each)])
    return start + doubted(rest, doubt) if plain(rest).strip() or UNKNOWN in plain(rest) else start + rest
