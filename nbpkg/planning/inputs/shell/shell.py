"""Control flow, files and bookkeeping for a script being read. At an unknown condition, both branches are taken."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Function, State, Status, Variable, merge
from nbpkg.planning.inputs.shell.syntax import Node, Source
from nbpkg.planning.inputs.shell.text import BLANKS, MAX_BYTES, Piece, Text, derived, known, unknown
from nbpkg.runtime.files import read_bytes

STATEMENT_COST, _MAX_STATEMENTS, _MAX_DEPTH = 100, 10_000, 100
Action = Callable[[], Status]


class Command(NamedTuple):
    """A program that the script may start."""

    words: list[Text]
    where: str
    end: int | None  # the offset in the script at which more words could be added
    environment: dict[str, str]


class _Jump(Exception):
    """The current path does not reach the next statement. Its state is saved at the jump's target."""


class Shell(ABC):
    """A script being read from its own folder. `arguments` is None if the user gave none."""

    def __init__(
        self, code: str, path: Path, environment: Mapping[str, str], arguments: Sequence[str] | None
    ) -> None:
        own = {"PWD": path.parent, "0": path, "BASH_SOURCE": path, "IFS": BLANKS, "OPTIND": "1"}
        variables = {name: Variable({0: _encoded(text)}, exported=True) for name, text in environment.items()}
        variables |= {name: Variable({0: _encoded(str(value))}) for name, value in own.items()}
        variables[ARGUMENTS] = Variable.array([_encoded(each) for each in arguments or ()])
        self.state = State([variables])
        self.source, self.at = Source(Text([Piece(code, origin=0)])), 0
        self.stdin = unknown("the standard input")
        self.stdout: list[Piece] = []
        self.substitution_status: Status = True  # of the last `$(…)`
        self.in_condition = False  # where `set -e` is off
        self.wrapper: list[Text] = []  # the words before this shell's name, as in `srun bash -c …`
        self.written: set[str] = set()  # files that the script writes, whose content is therefore unknown

        # What the script does.
        self.commands: list[Command] = []
        self.assumed: dict[str, None] = {}  # the unset variables that decided a branch, in order
        self.skipped: list[str] = []  # the sourced files that were assumed to set no flags
        self.files: list[Path] = []  # all that it sources or runs with bash, whether read or not
        self.exits: list[State] = []  # one for each place where the script may end early
        self.ending = ""  # why it ends early on every path, if it does

        self._folder = path.parent
        self._missing_arguments = variables[ARGUMENTS] if arguments is None else None
        # For each kind of jump, and innermost first: the states that have jumped to a target.
        self._targets: dict[str, list[list[State]]] = {"exit": [self.exits], "return": [self.exits]}
        self._fork_reason = ""  # the last unknown condition
        self._work = self._depth = 0

    @abstractmethod
    def execute(self, nodes: Sequence[Node]) -> Status:
        """Interprets the statements among these nodes of `source`."""

    def run(self) -> None:
        if self._try(partial(self.run_source, self.source)):
            self.ending = ""

    def run_source(self, source: Source) -> Status:
        with self.using(source=source, at=0):
            return self.execute(source.root.children)

    @contextmanager
    def using(self, **attributes: object) -> Iterator[None]:
        """Sets attributes of this shell for the duration of a block."""
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)

    @property
    def where(self) -> str:
        return self.source.where(self.at)

    @property
    def ifs(self) -> str:
        text = self.state["IFS"].items.get(0) or known(BLANKS)
        if text.unknown:
            raise self.error("splits words at an unknown IFS")
        return text.string

    @property
    def lacks_arguments(self) -> bool:
        """Whether `$1` is the script's own, and the user gave no arguments."""
        return self.state[ARGUMENTS] is self._missing_arguments

    def error(self, what: str) -> Error:
        return Error(f"On {self.where}, it {what}.")

    def charge(self, work: int) -> None:
        """Counts work against a limit, so that no script can hang the reader."""
        self._work += work
        if self._work > _MAX_STATEMENTS * STATEMENT_COST:
            raise self.error(f"goes past the limit of about {_MAX_STATEMENTS:,} steps")

    def nested(self) -> AbstractContextManager[None]:
        if self._depth >= _MAX_DEPTH:
            raise self.error(f"is nested past the limit of {_MAX_DEPTH} levels")
        return self.using(_depth=self._depth + 1)

    def assume(self, *texts: Text) -> None:
        """Records that the path through the script depends on the unset variables in these texts."""
        self.assumed |= dict.fromkeys(name for text in texts for name in text.unset)

    def read_stdin(self) -> Text:
        text = self.stdin
        if not text.unknown:
            self.stdin = Text()
        return text

    @contextmanager
    def restoring(self, names: Iterable[str]) -> Iterator[None]:
        """Restores these variables after a block."""
        saved = {name: self.state[name] for name in names}
        yield
        for name, variable in saved.items():
            self.state[name] = variable

    # Control flow

    def condition(self, action: Action) -> Status:
        with self.using(in_condition=True):
            return action()

    def branch(self, condition: Status, then: Action, otherwise: Action) -> Status:
        """Takes the branch that a condition selects. If that is unknown, takes both and merges their states."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        self._fork_reason, before, printed = condition, self._snapshot(), len(self.stdout)
        first = self._try(then)
        self.state = before
        second = self._try(otherwise)
        if len(self.stdout) > printed or not (first and second):
            self.stdout += unknown(condition)
        return self._join([first, second], condition)

    def jump(self, kind: str, status: Status, levels: int = 1, why: str = "ends") -> Status:
        """Interprets `exit`, `return`, `break` or `continue`. It returns only if there is nothing to leave."""
        if kind not in self._targets:
            return status
        self.state.status, target = status, self._targets[kind][:levels][-1]
        target.append(self.state)
        if target is self.exits:
            self.ending = f"{why} on {self.where}"
        raise _Jump

    def loop(
        self, condition: Action, body: Action, step: Action = lambda: True, bounded: bool = False
    ) -> Status:
        """Runs a loop. If its count is unknown, it runs until all that it changes has become unknown."""
        jumps: dict[str, list[State]] = {"break": [], "continue": []}
        targets = {kind: [states, *self._targets.get(kind, [])] for kind, states in jumps.items()}
        reason = ""
        with self.using(_targets=self._targets | targets), suppress(_Jump):
            while True:
                start, status = self._snapshot(), condition()
                if status is not True:
                    jumps["break"].append(self.state.copy())
                if status is False:
                    break
                if isinstance(status, str):
                    reason = self._fork_reason = status
                    self.stdout += unknown(reason)
                self._join([self._try(body), *jumps["continue"]], self._fork_reason)
                jumps["continue"].clear()
                step()
                self.charge(STATEMENT_COST)
                if jumps["break"] and not bounded:
                    reason = reason or self._fork_reason
                if reason:
                    self.state = merge(start, self.state, reason, keep_words=False)
                has_input = self.stdin.string and not self.stdin.unknown
                if (reason or not bounded) and self.state.scopes == start.scopes and not has_input:
                    break  # another iteration would change nothing
        self._join(jumps["break"], self._fork_reason)
        return reason or True

    def subshell(self, action: Action, state: State | None = None) -> Status:
        """Runs an action on a copy of the state, or on another state."""
        exits: list[State] = []
        with self.using(state=state or self._snapshot(), _targets={"exit": [exits], "return": [exits]}):
            statuses = {each.status for each in (self._try(action), *exits) if each}
        return statuses.pop() if len(statuses) == 1 else self._fork_reason or False

    def call(self, function: Function, arguments: list[Text]) -> Status:
        self.state.scopes.append({ARGUMENTS: Variable.array(arguments)})
        with self.using(source=function.source, at=0, _targets={"exit": self._targets["exit"]}):
            status = self.until_return(partial(self.execute, [function.body]))
        self.state.scopes.pop()
        return status

    def until_return(self, action: Action) -> Status:
        returns: list[State] = []
        with self.using(_targets=self._targets | {"return": [returns]}):
            return self._join([self._try(action), *returns], self._fork_reason)

    def _snapshot(self) -> State:
        self.charge(sum(map(len, self.state.scopes)))
        return self.state.copy()

    def _try(self, action: Action) -> State | None:
        """Returns the state after an action, or None if every path jumps out of it."""
        try:
            status = action()
        except _Jump:
            return None
        self.state.status = status
        return self.state

    def _join(self, states: Sequence[State | None], reason: str) -> Status:
        """Continues from the merged states of the paths that get here."""
        if not any(states):
            raise _Jump
        self.state = reduce(partial(merge, reason=reason), filter(None, states))
        return self.state.status

    # Files

    def absolute(self, name: Text) -> Text:
        folder = Text() if name.string.startswith("/") else self.state["PWD"].value + known("/")
        return derived(posixpath.normpath(folder.string + name.string), folder, name)

    def find_file(self, name: Text) -> Path | None:
        """Returns a file that can be read: one that shares its top-level folder with the script.

        A relative name is also tried from the folders above, since scripts are often started from a project's root.
        """
        absolute = self.absolute(name)
        if absolute.unknown or absolute.string in self.written:
            return None
        candidates = [path_of(absolute)]
        if "/" in name.string.removeprefix("./") and path_of(self.absolute(known("."))) == self._folder:
            candidates += [folder / path_of(name) for folder in self._folder.parents]
        tree = Path(*self._folder.parts[:2])
        return next(filter(os.path.isfile, (each for each in candidates if each.is_relative_to(tree))), None)

    def record_file(self, name: Text) -> None:
        if not (absolute := self.absolute(name)).unknown:
            self.files.append(self.find_file(name) or path_of(absolute))

    def load(self, name: Text) -> Source | None:
        """Parses a file that the script sources or runs, or returns None if it cannot be found."""
        self.record_file(name)
        if (path := self.find_file(name)) is None:
            return None
        code = read_bytes(path, MAX_BYTES).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        self.assume(name)
        self.charge(len(code))
        return Source(known(code.decode("latin-1")), name=path.name)


def path_of(name: Text) -> Path:
    return Path(os.fsdecode(name.string.encode("latin-1")))


def _encoded(string: str) -> Text:
    """Returns a Python string with one character for each of its bytes."""
    return known(os.fsencode(string).decode("latin-1"))
