"""The flags of Megatron-LM and MindSpeed-LLM, as flags.csv lists them by exact name.

The table's columns:

name        Without the leading dashes. A row `name=value` gives that one value its own cost or needs.
takes       `switch`, `int`, `float`, `text` or `list`, with `?` if the value is optional. An alias has `see NAME`.
megatron    The default under Megatron-LM, or `n/a` if it has no such flag.
mindspeed   The default under MindSpeed-LLM, which has Megatron's flags too.
needs       What it requires of a strategy and of other flags, in the syntax that `planning.needs` explains.
cost        One of `COSTS`.
choices     The values that some release accepts, if its parser lists them.
"""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.resources import files
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from nbpkg.errors import Error, suggest
from nbpkg.planning.inputs.shell.text import UNKNOWN

COSTS = (
    "none",  # has a negligible effect on memory and time
    "strategy",  # sets the parallel strategy, so the search replaces it
    "modelled",
    "small",  # not modelled, and changes the answer by a few percent at most
    "large",  # not modelled, and could change it a lot; also any flag that is not in the table
    "parameters",  # not modelled, and changes the architecture
)
UNKNOWN_ADVICE = "Pass `env=` or `args=`, or write the value in the script."
_ABSENT = "n/a"
_MAY_BE_NEGATIVE = ("first-k-dense-replace", "moe-expert-capacity-factor")  # and any with a negative default
_Number = TypeVar("_Number", int, float)


class Row(NamedTuple):
    """One line of flags.csv."""

    name: str
    takes: str
    megatron: str
    mindspeed: str
    needs: str
    cost: str
    choices: str

    @property
    def newest_name(self) -> str:
        return self.takes.removeprefix("see ") if self.takes.startswith("see ") else self.name


@cache
def table() -> Mapping[str, Row]:
    """Returns the rows of flags.csv by name."""
    lines = files("nbpkg.planning.inputs").joinpath("flags.csv").read_text(encoding="utf-8").splitlines()
    return MappingProxyType({cells["name"]: Row(**cells) for cells in csv.DictReader(lines)})


@lru_cache(maxsize=4096)
def newest_name(typed: str) -> str:
    """Resolves an alias to the flag's current name. A name that is not in the table is returned unchanged."""
    row = table().get(typed)
    return row.newest_name if row else typed


@cache
def _row(name: str) -> Row:
    return table()[table()[name].newest_name]


@cache
def _strategy_names() -> frozenset[str]:
    return frozenset(name for name, row in table().items() if row.cost == "strategy")


@dataclass(frozen=True, init=False)
class Flags:
    """The flags of a training program. Methods raise KeyError for a name that is not in the table.

    `given` maps each name as typed, without dashes, to its words joined by spaces: "" for a switch. By default,
    `mindspeed` is true if a flag is given that Megatron-LM does not have.
    """

    given: Mapping[str, str]
    mindspeed: bool
    typed: Mapping[str, str] = field(repr=False, compare=False)  # from a given flag's newest name to its own

    def __init__(self, given: Mapping[str, str], mindspeed: bool | None = None) -> None:
        if mindspeed is None:
            mindspeed = any(row and row.megatron == _ABSENT for row in map(table().get, given))
        typed = dict(zip(map(newest_name, given), given, strict=True))
        object.__setattr__(self, "given", dict(given))
        object.__setattr__(self, "mindspeed", mindspeed)
        object.__setattr__(self, "typed", typed)

    def __hash__(self) -> int:
        return hash((frozenset(self.given.items()), self.mindspeed))

    def on(self, *names: str) -> bool:
        """Returns whether any of these flags is given."""
        values = [self._value(name) for name in names]
        return any(value is not None for value in values)

    def text(self, name: str) -> str | None:
        """Returns a flag's value, or else its default, or else None."""
        value = self._value(name)
        return self._default(name) if value is None else value

    def words(self, name: str) -> list[str]:
        return (self.text(name) or "").split()

    def number(self, name: str, default: int | None = None) -> int:
        """Returns a flag's value, or else `default`, or else the flag's own default."""
        return self._numeric(name, default, int)

    def real(self, name: str, default: float | None = None) -> float:
        """Returns a flag's value, or else `default`, or else the flag's own default."""
        return self._numeric(name, default, float)

    def check(self) -> None:
        """Raises Error for a value that is missing, or that the training program's parser would reject."""
        for name, typed in self.typed.items():
            row, value = table().get(name), self.given[typed]
            if row is None or UNKNOWN in value or row.takes.endswith("?"):
                continue
            if row.takes == "switch" and value:
                raise Error(f"--{typed} is a switch and takes no value, but is followed by {value!r:.60}.")
            may_be_empty_string = row.takes in ("text", "list") and row.cost == "none"  # as in --load ""
            if row.takes != "switch" and not value and not may_be_empty_string:
                raise Error(f"--{typed} needs a value. Is its variable set in the script?")
            for word in value.split() if row.takes == "list" else [value]:
                if (choices := row.choices.split()) and word not in choices:
                    raise Error(f"--{typed} cannot be {word!r:.60}. {suggest(word, choices)}")
            try:
                {"int": int, "float": float}.get(row.takes, str)(value)
            except ValueError:
                wanted = "an integer" if row.takes == "int" else "a number"
                raise Error(f"--{typed} must be {wanted}, and is {value!r:.60}.") from None

    def strategy_flags(self) -> dict[str, str]:
        """Returns the given flags that set the parallel strategy."""
        names = _strategy_names()
        return {typed: value for typed, value in self.given.items() if newest_name(typed) in names}

    def with_strategy(self, flags: Mapping[str, str]) -> "Flags":
        """Returns these flags with `flags` in place of all those that set a strategy."""
        replaced = _strategy_names()
        rest = {typed: self.given[typed] for name, typed in self.typed.items() if name not in replaced}
        return Flags({**rest, **flags}, self.mindspeed)

    def without(self, names: Iterable[str]) -> "Flags":
        """Returns these flags without the named ones and their aliases."""
        gone = {newest_name(name) if name in self.given else _row(name).name for name in names}
        rest = {typed: value for typed, value in self.given.items() if newest_name(typed) not in gone}
        return Flags(rest, self.mindspeed)

    def with_cost(self, *costs: str) -> list[str]:
        """Returns the given flags that have one of these costs, each with its value if the cost depends on it."""
        if unknown := set(costs) - set(COSTS):
            raise KeyError(unknown.pop())
        return [self.spelling(name) for name in self.typed if self._cost(name) in costs]

    def in_effect(self, name: str) -> bool:
        """Returns whether a flag is given, perhaps only under a condition, and not at its default."""
        typed = self.typed.get(name)
        return typed is not None and not _same_value(self.given[typed], self._default(name))

    def needs(self) -> dict[str, str]:
        """Returns the table's `needs` of each flag in effect that has any, by its newest name."""
        found = {}
        for name in filter(_may_have_needs().__contains__, self.typed):
            typed = self.typed[name]
            if needs := _needs(typed, self.given[typed], self.mindspeed):
                found[name] = needs
        return found

    def _cost(self, name: str) -> str:
        rows, value = table(), self.given[self.typed[name]]
        if name not in rows:
            return "large"
        if row := rows.get(f"{name}={value}"):
            return row.cost
        return rows[name].cost if self.in_effect(name) else "none"

    def spelling(self, name: str) -> str:
        """Returns a given flag as it was typed, with its value if that is one of a few choices."""
        typed = self.typed[name]
        row, value = table().get(name), self.given[typed]
        is_choice = row is not None and row.takes == "text" and self._default(name) is not None
        if value and UNKNOWN not in value and (is_choice or name in _with_value_rows()):
            return f"--{typed} {value}"
        return f"--{typed}"

    def _value(self, name: str) -> str | None:
        if (typed := self.typed.get(_row(name).name)) is None:
            return None
        if UNKNOWN in self.given[typed]:
            why = self.given[typed].partition(UNKNOWN)[2]
            raise Error(f"--{typed} depends on {why}. {UNKNOWN_ADVICE}")
        return self.given[typed]

    def _default(self, name: str) -> str | None:
        row = _row(name)
        default = row.mindspeed if self.mindspeed else row.megatron
        return None if default in ("", _ABSENT) else default

    def _numeric(self, name: str, default: _Number | None, kind: type[_Number]) -> _Number:
        row, text, own_default = _row(name), self._value(name), self._default(name)
        if text is None:
            if default is not None:
                return default
            if own_default is None:
                raise Error(f"--{name} is missing.")
            return kind(own_default)
        may_be_negative = row.name in _MAY_BE_NEGATIVE or row.mindspeed.startswith("-")
        try:
            value = kind(text)
            if abs(value) < float("inf") and (value >= 0 or may_be_negative):
                return value
        except ValueError:
            pass
        wanted = "a number" if may_be_negative else "a number, 0 or more"
        hint = "" if text else " Is its variable set in the script?"
        raise Error(f"--{self.typed[row.name]} must be {wanted}, and is {text!r:.60}.{hint}")


def format_flags(flags: Mapping[str, object]) -> list[str]:
    """Returns each flag as `--name value`."""
    return [f"--{name} {value}".strip() for name, value in flags.items()]


def parse_flags(text: str) -> dict[str, str]:
    """The inverse of `format_flags`, for its items joined by spaces."""
    pairs = (flag.strip().partition(" ") for flag in f" {text}".split(" --")[1:])
    return {name: value for name, _, value in pairs}


@cache
def _may_have_needs() -> frozenset[str]:
    return frozenset(row.newest_name.partition("=")[0] for row in table().values() if row.needs)


@lru_cache(maxsize=4096)
def _needs(typed: str, value: str, mindspeed: bool) -> str:
    """Returns the `needs` of the most specific row: that of the value, the alias or the flag."""
    name = newest_name(typed)
    if not Flags({typed: value}, mindspeed).in_effect(name):
        return ""
    rows = [table().get(f"{name}={value}"), table().get(typed), table()[name]]
    return next((row.needs for row in rows if row and row.needs), "")


@cache
def _with_value_rows() -> frozenset[str]:
    """Returns the flags with a row for one of their values."""
    return frozenset(name.partition("=")[0] for name in table() if "=" in name)


def _same_value(value: str, default: str | None) -> bool:
    if default is None:
        return False
    try:
        return float(value) == float(default)
    except ValueError:
        return value == default
