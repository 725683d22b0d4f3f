"""A shell that goes through a script without running it, and takes both ways wherever it cannot tell which."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs.shell import expansion, statements
from nbpkg.planning.inputs.shell.source import Node, Source
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Function, State, Variable, merged
from nbpkg.planning.inputs.shell.text import (
    MAX_CHARACTERS,
    Outcome,
    Piece,
    Text,
    cut,
    derived,
    doubt_in,
    known,
    plain,
    unknown,
    unset_in,
    within_limit,
)
from nbpkg.planning.inputs.shell.words import BLANKS, Part, split_words
from nbpkg.runtime.files import read_bytes

MAX_WORK, MAX_DEPTH = 1_000_000, 100  # a statement is 100 of work
# Files that set up CANN, conda or a login. They are on the training machine, and set no flags.
_SETS_UP = re.compile(r"set_?env\.(ba)?sh|activate|conda\.sh|\.?bashrc|\.?(bash_)?profile")
Action = Callable[[], Outcome]


class Command(NamedTuple):
    """A program that the script may start."""

    words: list[Text]
    where: str
    end: int | None  # where in the script itself more words could be typed
    environment: dict[str, Text]


@dataclass
class _Frame:
    """A loop, a function or a shell, with the states in which it has been left early."""

    ways: tuple[str, ...]
    left: dict[str, list[State]] = field(default_factory=dict)


class _Stopped(Exception):
    """bash would end the running shell here, in the middle of a command."""


def as_bytes(string: str) -> str:
    """Returns text from Python with a character for each of its bytes."""
    return os.fsencode(string).decode("latin-1")


class Shell:
    """Follows a script from its folder, and notes each program that it may start."""

    def __init__(
        self, code: str, path: Path, environment: Mapping[str, str], arguments: Sequence[str] | None
    ) -> None:
        given = {
            name: Variable({0: known(as_bytes(value))}, exported=True) for name, value in environment.items()
        }
        own = {
            "PWD": str(path.parent),
            "0": str(path),
            "BASH_SOURCE": str(path),
            "IFS": BLANKS,
            "OPTIND": "1",
        }
        given |= {name: Variable({0: known(as_bytes(value))}) for name, value in own.items()}
        given[ARGUMENTS] = Variable.listing([known(as_bytes(each)) for each in arguments or ()])
        self.state: State | None = State([given])  # None where the script does not get to
        self.source, self.at = Source((Piece(code, origin=0),)), 0
        self.input: Text = unknown("what is typed in")
        self.output: list[Piece] = []
        self.substitution_status: Outcome = True
        self.testing = False  # whether `set -e` is off, as it is in a condition
        self.commands: list[Command] = []
        self.assumed: dict[str, None] = {}  # the unset variables that steered it, in order
        self.skipped: list[str] = []  # files that were taken to set no flags
        self.files: list[Path] = []  # all that it sources or runs with bash, read or not
        self.written: set[str] = set()
        self.exits = 0
        self.ending = ""  # why the script ended early, if it did
        self._folder, self._no_arguments = path.parent, None if arguments is not None else given[ARGUMENTS]
        self._frames: list[_Frame] = []
        self._before: list[Text] = []  # the words that started this shell, as `srun` may
        self._doubt = ""  # the latest that made it take both ways
        self._work = self._depth = 0

    def run(self) -> None:
        def to_the_end() -> Outcome:
            outcome = statements.run_all(self, self.source.root.children)
            if self.state is not None:
                self.ending = ""
            return outcome

        self.subshell(to_the_end)

    @property
    def now(self) -> State:
        if self.state is None:
            raise _Stopped
        return self.state

    @property
    def where(self) -> str:
        return self.source.where(self.at)

    @property
    def separators(self) -> str:
        text = (self.now.get("IFS") or Variable()).items.get(0, known(BLANKS))
        if doubt_in(text):
            raise self.refusal("splits words at an IFS that is not known")
        return plain(text)

    @property
    def lacks_arguments(self) -> bool:
        """Whether `$1` is the script's own, and nobody has said what that is."""
        return self.now.get(ARGUMENTS) is self._no_arguments

    def refusal(self, what: str) -> Error:
        return Error(f"On {self.where}, it {what}.")

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise self.refusal(f"goes past the limit of about {MAX_WORK // 100:,} steps")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.refusal(f"is nested past the limit of {MAX_DEPTH} levels")
        try:
            yield
        finally:
            self._depth -= 1

    def assume(self, *texts: Text) -> None:
        """Notes that the way through the script depends on these texts."""
        self.assumed |= dict.fromkeys(unset_in(*texts))

    def note(self, words: list[Text], end: int | None) -> None:
        environment = {name: each.items[0] for name, each in self.now.exported().items() if 0 in each.items}
        self.commands.append(Command([*self._before, *words], self.where, end, environment))

    # Words

    def words(self, start: int, end: int) -> list[Text]:
        words = split_words(expansion.expand(self, start, end), self.separators, self.where)
        self.charge(len(words))
        return words

    def operand(self, start: int, end: int, quoted: bool = False) -> list[Part]:
        return expansion.expand(self, start, end, expansion.STRING if quoted else expansion.OPERAND)

    def take_input(self) -> Text:
        given = self.input
        if not doubt_in(given):
            self.input = ()
        return given

    def output_of(self, node: Node) -> Text:
        """Returns what a command substitution prints, less its last line ends."""
        if node.child_by_field_name("redirect"):
            return unknown(f"the file that is read on {self.where}")
        outer, at, self.output = self.output, self.at, []
        self.substitution_status = self.subshell(
            lambda: self.tested(lambda: statements.run_all(self, node.children))
        )
        text, self.output, self.at = within_limit(tuple(self.output)), outer, at
        return cut(text, 0, len(plain(text).rstrip("\n")))

    # Ways through the script

    def tested(self, action: Action) -> Outcome:
        before, self.testing = self.testing, True
        try:
            return action()
        finally:
            self.testing = before

    def branch(self, outcome: Outcome, then: Action, otherwise: Action) -> Outcome:
        """Takes the way that an outcome says, or else both."""
        if self.state is None:
            return outcome
        if not isinstance(outcome, str):
            return then() if outcome else otherwise()
        self._doubt, before, length = outcome, self.state.copy(), len(self.output)
        self.charge(sum(map(len, before.scopes)))
        first, after_first = self._until_stopped(then), self.state
        self.state = before
        second = self._until_stopped(otherwise)
        if len(self.output) > length or after_first is None or self.state is None:
            self.output += unknown(outcome)
        alive = {each for each, state in ((first, after_first), (second, self.state)) if state is not None}
        self.state = merged(after_first, self.state, outcome)
        return alive.pop() if len(alive) == 1 else outcome

    def _until_stopped(self, action: Action) -> Outcome:
        source, testing = self.source, self.testing
        try:
            return action()
        except _Stopped:
            self.source, self.testing = source, testing
            return False

    def leave(self, way: str, outcome: Outcome, levels: int = 1) -> Outcome:
        """Does what `exit`, `return`, `break` or `continue` does."""
        innermost_shell = max(index for index, frame in enumerate(self._frames) if "exit" in frame.ways)
        frames = [frame for frame in reversed(self._frames[innermost_shell:]) if way in frame.ways][:levels]
        if frames and self.state is not None:
            self.state.status = outcome
            frames[-1].left.setdefault(way, []).append(self.state)
            self.state = None
            if frames[-1] is self._frames[0]:
                self.exits += 1
                self.ending = f"ends on {self.where}"
        return outcome

    def stop(self, why: str) -> None:
        where = self.where
        self.leave("exit", False)
        self.ending = f"{why}, on {where}"
        raise _Stopped

    @contextmanager
    def _frame(self, *ways: str) -> Iterator[_Frame]:
        self._frames.append(frame := _Frame(ways))
        try:
            yield frame
        finally:
            self._frames.pop()

    def _rejoin(self, frame: _Frame, way: str) -> None:
        self.state = reduce(
            lambda one, other: merged(one, other, self._doubt), frame.left.pop(way, []), self.state
        )

    def loop(
        self, goes_on: Action, body: Action, step: Action = lambda: True, bounded: bool = False
    ) -> Outcome:
        """Runs a loop. Once it is not known how often, it runs until what the loop changes is all unknown."""
        doubt = ""
        with self._frame("break", "continue") as frame:
            while self.state is not None:
                start = self.state.copy()
                outcome = goes_on()
                if outcome is False or self.state is None:
                    break
                if isinstance(outcome, str):
                    doubt = self._doubt = outcome
                    frame.left.setdefault("break", []).append(self.state.copy())
                    self.output += unknown(doubt)
                body()
                self._rejoin(frame, "continue")
                if self.state is None:
                    break
                step()
                self.charge(100 + sum(map(len, start.scopes)))
                if not bounded and not doubt and frame.left.get("break"):
                    doubt = self._doubt
                if doubt:
                    self.state = merged(start, self.state, doubt, forgetting=True)
                if (
                    (doubt or not bounded)
                    and self.state
                    and self.state.scopes == start.scopes
                    and not self._reads_on()
                ):
                    self.state = None  # going round again would change nothing
            self._rejoin(frame, "break")
        return doubt or True

    def _reads_on(self) -> bool:
        return bool(plain(self.input)) and not doubt_in(self.input)

    def subshell(self, action: Action, state: State | None = None) -> Outcome:
        """Runs an action on a copy of the state, or on another state, and returns its outcome."""
        outer = self.now
        self.state = state or outer.copy()
        self.charge(sum(map(len, outer.scopes)))
        with self._frame("exit", "return") as frame:
            outcome = self._until_stopped(action)
        outcomes = {each.status for states in frame.left.values() for each in states}
        if self.state is not None:
            outcomes.add(outcome)
        self.state = outer
        return outcomes.pop() if len(outcomes) == 1 else self._doubt or False

    def call(self, function: Function, arguments: list[Text]) -> Outcome:
        self.now.scopes.append({ARGUMENTS: Variable.listing(arguments)})
        outcome = self._returning(function.source, lambda: statements.run(self, function.body))
        if self.state is not None:
            self.state.scopes.pop()
        return outcome

    def _returning(self, source: Source, action: Action) -> Outcome:
        outer, at, self.source = self.source, self.at, source
        with self._frame("return") as frame:
            outcome = action()
            if self.state is not None:
                self.state.status = outcome
            self._rejoin(frame, "return")
        self.source, self.at = outer, at
        return self.state.status if self.state else False

    # Other code

    def evaluated(self, text: Text) -> Source:
        self.assume(tuple(piece for piece in text if piece.missing))
        self.charge(len(plain(text)))
        return Source(text, within=self.where)

    def run_source(self, source: Source) -> Outcome:
        outer, at, self.source = self.source, self.at, source
        outcome = statements.run_all(self, source.root.children)
        self.source, self.at = outer, at
        return outcome

    def child(
        self, before: list[Text], source: Source, arguments: list[Text], options: frozenset[str]
    ) -> Outcome:
        """Runs code in a new shell, which has only what is exported. `arguments` begin with its `$0`."""
        own = {name: self.now.get(name) or Variable() for name in ("PWD", "OPTIND")}
        own |= {name: Variable({0: arguments[0]}) for name in ("0", "BASH_SOURCE")}
        hidden = {name: Variable() for scope in self.now.scopes for name in scope}
        variables = hidden | self.now.exported() | own | {ARGUMENTS: Variable.listing(arguments[1:])}
        for word in before:  # as in `env A=1 bash -c …`
            if found := re.match(r"([A-Za-z_]\w*)=", plain(word)):
                variables[found[1]] = Variable({0: cut(word, found.end(), len(plain(word)))}, exported=True)
        functions = {
            name: each
            for name, each in self.now.functions.items()
            if not isinstance(each, Function) or each.exported
        }
        outer, self._before = self._before, [*self._before, *before]
        outcome = self.subshell(
            lambda: self.run_source(source), State([variables], functions, options, amnesia=self.now.amnesia)
        )
        self._before = outer
        return outcome

    def include(self, name: Text, arguments: list[Text]) -> Outcome:
        """Does what `source` does. A file that is not at hand may have set anything."""
        base = posixpath.basename(plain(name))
        if _SETS_UP.fullmatch(base) and (plain(name).startswith("/") or not self.file_at_hand(name)):
            self.skipped.append(base)
            self._note_file(name)
            return True
        if (source := self.sourced(name)) is None:
            self.now.forget_all(f"the file that {self.where} sources, which is not at hand")
            return self.now.status
        replaced = {"BASH_SOURCE": Variable({0: name})} | (
            {ARGUMENTS: Variable.listing(arguments)} if arguments else {}
        )
        saved = {each: self.now.get(each) or Variable() for each in replaced}
        for each, variable in replaced.items():
            self.now.put(each, variable)
        outcome = self._returning(source, lambda: statements.run_all(self, source.root.children))
        for each, variable in saved.items() if self.state else ():
            self.now.put(each, variable)
        return outcome

    def _note_file(self, name: Text) -> None:
        if not doubt_in(absolute := self.absolute(name)):
            self.files.append(self.file_at_hand(name) or self.path_of(absolute))

    def sourced(self, name: Text) -> Source | None:
        self._note_file(name)
        if (path := self.file_at_hand(name)) is None:
            return None
        code = (
            read_bytes(path, MAX_CHARACTERS)
            .removeprefix(b"\xef\xbb\xbf")
            .replace(b"\r\n", b"\n")
            .decode("latin-1")
        )
        self.assume(name)
        self.charge(len(code))
        return Source(known(code), name=path.name)

    # Files

    def absolute(self, name: Text) -> Text:
        if plain(name).startswith("/"):
            return derived(posixpath.normpath(plain(name)), name)
        folder = (self.now.get("PWD") or Variable()).items.get(0, ())
        return derived(posixpath.normpath(f"{plain(folder)}/{plain(name)}"), folder, name)

    @staticmethod
    def path_of(name: Text) -> Path:
        return Path(os.fsdecode(plain(name).encode("latin-1")))

    def file_at_hand(self, name: Text) -> Path | None:
        """Returns the file of a name, if it lies in the script's folder or in the tree around that.

        A relative name is also tried from the folders above, since scripts are often started from a project's root.
        """
        absolute = self.absolute(name)
        if doubt_in(absolute) or plain(absolute) in self.written:
            return None
        candidates = [self.path_of(absolute)]
        if "/" in plain(name).removeprefix("./") and self.path_of(self.absolute(known("."))) == self._folder:
            candidates += [folder / self.path_of(name) for folder in self._folder.parents]
        tree = Path(*self._folder.parts[:2])
        return next((each for each in candidates if each.is_relative_to(tree) and _is_file(each)), None)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # as for a name that is too long
        return False
