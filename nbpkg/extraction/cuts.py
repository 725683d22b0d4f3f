"""A cut is the statements that one adapter keeps. Liveness analysis finds the variables that they need.

This reads source code, and runs nothing.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, suggest
from nbpkg.extraction.source import Branch, FunctionSource, KeywordRange, header, leaves

_SCOPES = ast.Lambda | ast.FunctionDef | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@contextmanager
def naming_adapter(adapter: BlockAdapter) -> Iterator[None]:
    """Adds the adapter's name to any Error that is raised inside."""
    try:
        yield
    except Error as error:
        raise Error(f"Adapter {adapter.block_name!r}: {error}") from None


def plan_cuts(located: Sequence[tuple[BlockAdapter, KeywordRange]]) -> list["Cut"]:
    """Returns the cuts of adapters that share one method, given each with its range in that method."""
    cuts = []
    for adapter, own in located:
        others = {leaf for _, other in located if other is not own for leaf in other.claimed}
        with naming_adapter(adapter):
            cuts.append(Cut(adapter, own.source, own.kept(others)))
    for index, cut in reversed(list(enumerate(cuts))):
        with naming_adapter(cut.adapter):
            cut.resolve(earlier=cuts[:index], later=cuts[index + 1 :])
    return cuts


class Cut:
    """The statements of one block, and where they get each value that a dropped statement computes.

    If an earlier block runs that statement, the value is *carried* from there. Otherwise the statement is
    *recomputed*, and what it needs is resolved in turn.
    """

    def __init__(self, adapter: BlockAdapter, source: FunctionSource, kept: list[ast.stmt]) -> None:
        if not kept:
            raise Error(f"it keeps no statement of {source.node.name} in {source.file}.")
        self.name, self.adapter, self.source, self.kept = adapter.block_name, adapter, source, kept
        spec, body = source.node.args, source.node.body
        every = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
        self.parameters = [arg.arg for arg in every if arg][1:]  # the method's own, without `self`
        arguments = [*self.parameters, *(adapter.append_method_signatures or [])]
        for each in adapter.input_source:
            if each.name not in arguments and not spec.kwarg:
                raise Error(f"input_source names {each.name!r}, no argument. {suggest(each.name, arguments)}")
        self.variables = set(arguments) | _union(map(writes, body))
        self.assigned = _union(map(changes, kept))
        self.declared = {each.name for each in adapter.input_source if each.from_forward}
        self.starts_method, self.always_returns = kept[0] is leaves(body)[0], self._returns(body)

        # `resolve` fills these in.
        self.needs: set[str] = set()  # the variables that must hold a value on entry
        self.carried: dict[str, str] = {}  # the block that each comes from
        self.recomputed: set[ast.stmt] = set()
        self.entered: set[ast.stmt] = set()  # the branches whose header runs
        self.set_at: dict[str, ast.stmt] = {}  # where the method sets each declared or carried value
        self._owners: dict[ast.stmt, str] = {}  # the earlier block that runs each statement
        self._running = 0  # how many of the statements visited so far will run

    def _returns(self, body: list[ast.stmt]) -> bool:
        for node in body:
            if isinstance(node, Branch):
                if self._returns(node.body) and (isinstance(node, ast.With) or self._returns(node.orelse)):
                    return True
            elif isinstance(node, ast.Return | ast.Raise) and node in self.kept:
                return True
        return False

    def resolve(self, earlier: list["Cut"], later: list["Cut"]) -> None:
        """Finds what the kept statements need, given the method's other cuts. The later ones go first."""
        outputs = set() if self.always_returns else set(self.adapter.return_values)
        may_return = any(isinstance(node, ast.Return) for leaf in self.kept for node in ast.walk(leaf))
        if (unknown := sorted(outputs - self.variables)) and not may_return:
            hint = suggest(unknown[0], sorted(self.variables))
            raise Error(f"it returns {unknown[0]!r}, which is never set. {hint}")
        outputs |= {name for other in later for name, block in other.carried.items() if block == self.name}
        if later:
            outputs |= self.assigned & set(self.parameters)
        self._owners = {leaf: other.name for other in earlier for leaf in other.kept}
        self.needs = self._live_before(self.source.node.body, outputs)

    def _live_before(self, body: list[ast.stmt], live: set[str]) -> set[str]:
        """Returns the variables that must hold a value before `body`, if `live` must after it."""
        for node in reversed(body):
            live = (
                self._visit_branch(node, live) if isinstance(node, Branch) else self._visit_leaf(node, live)
            )
        return live & self.variables

    def _visit_branch(self, node: Branch, live: set[str]) -> set[str]:
        running_after = self._running
        before = self._live_before(node.body, live)
        if isinstance(node, ast.If):
            before |= self._live_before(node.orelse, live)
        bound = _union(map(writes, header(node)))
        body_runs = self._running > running_after
        header_is_needed = running_after > 0 and bound & live
        if not body_runs and not header_is_needed:
            return before
        self._running += 1
        self.entered.add(node)
        return (before - bound) | _union(map(reads, header(node)))

    def _visit_leaf(self, node: ast.stmt, live: set[str]) -> set[str]:
        if node not in self.kept:
            if not self._running:  # after the cut's last statement
                return live
            wanted = changes(node) & live & self.variables
            missing = wanted - self.declared - self.carried.keys()
            if not missing or node in self._owners:
                self.carried.update((name, self._owners[node]) for name in sorted(missing))
                self.set_at = dict.fromkeys(sorted(wanted), node) | self.set_at
                return live
            self.recomputed.add(node)
        self._running += 1
        return reads(node) if isinstance(node, ast.Return) else reads(node) | (live - _overwrites(node))


def reads(node: ast.AST) -> set[str]:
    """Returns the names that `node` may read before it binds them."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    if isinstance(node, ast.For):
        return (
            reads(node.iter)
            | (_read_before_written(node.body) - writes(node.target))
            | _read_before_written(node.orelse)
        )
    if isinstance(node, ast.If):
        return reads(node.test) | _read_before_written(node.body) | _read_before_written(node.orelse)
    names = _union(map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign):
        return names | writes(node.target)
    if isinstance(node, ast.Lambda | ast.FunctionDef):
        own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        return (names - own) | reads(node.args)
    if generators := getattr(node, "generators", None):
        return (names - _union(writes(each.target) for each in generators)) | reads(generators[0].iter)
    return names


def writes(node: ast.AST) -> set[str]:
    """Returns the names that `node` may bind."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return set() if isinstance(node, _SCOPES) else _union(map(writes, ast.iter_child_nodes(node)))


def changes(leaf: ast.stmt) -> set[str]:
    """Returns the names that `leaf` may bind, or whose value it may mutate: `x[0] = …`, `x.y = …`, `x.append(…)`."""
    names = writes(leaf)
    for node in ast.walk(leaf):
        called = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        root = node.value.func if called else node  # type: ignore[attr-defined]
        if isinstance(root, ast.Attribute | ast.Subscript) and (called or isinstance(root.ctx, ast.Store)):
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            if isinstance(root, ast.Name):
                names.add(root.id)
    return names


def _overwrites(leaf: ast.stmt) -> set[str]:
    """Returns the names that `leaf` always binds."""
    is_certain = isinstance(leaf, ast.Assign | ast.Import | ast.ImportFrom | ast.FunctionDef)
    return writes(leaf) if is_certain or (isinstance(leaf, ast.AnnAssign) and leaf.value) else set()


def _read_before_written(body: list[ast.stmt]) -> set[str]:
    live: set[str] = set()
    for node in reversed(body):
        live = (live - _overwrites(node)) | reads(node)
    return live


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)
