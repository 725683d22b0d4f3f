"""Which variables a cut needs from the statements that it drops, and how it gets them."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from nbpkg.extraction.cutting.statements import Branch, header

_SCOPES = ast.Lambda | ast.FunctionDef | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def reads(node: ast.AST) -> set[str]:
    """Returns the names whose earlier value `node` may use."""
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
    """Returns the names that `leaf` may bind, or whose value it may alter: `x[0] = …`, `x.y = …`, `x.append(…)`."""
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
    certain = isinstance(leaf, ast.Assign | ast.Import | ast.ImportFrom | ast.FunctionDef)
    return writes(leaf) if certain or (isinstance(leaf, ast.AnnAssign) and leaf.value) else set()


def _read_before_written(body: list[ast.stmt]) -> set[str]:
    live: set[str] = set()
    for node in reversed(body):
        live = (live - _overwrites(node)) | reads(node)
    return live


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set().union(*sets)


@dataclass
class Flow:
    """Walks a method backwards, and settles each value that the kept statements miss.

    If an earlier block computes the value, it is *carried* from there. Otherwise the dropped statement that
    computes it is *recomputed*, and its own needs are settled in turn.
    """

    kept: set[ast.stmt]
    variables: set[str]  # the method's local names, without `self`
    given: set[str]  # those that the adapter takes from earlier blocks
    run_by: dict[ast.stmt, str]  # the statements of earlier blocks, with their names
    carried: dict[str, str] = field(default_factory=dict)  # variable → block
    recomputed: set[ast.stmt] = field(default_factory=set)
    opened: set[ast.stmt] = field(default_factory=set)  # the branches whose header runs
    handed_at: dict[str, ast.stmt] = field(default_factory=dict)  # where a given or carried value was set
    _running: int = 0  # how many of the statements passed so far will run

    def needs(self, body: list[ast.stmt], live: set[str]) -> set[str]:
        """Returns the variables that must hold a value before `body`, if `live` must after it."""
        for node in reversed(body):
            live = self._branch(node, live) if isinstance(node, Branch) else self._leaf(node, live)
        return live & self.variables

    def _branch(self, node: Branch, live: set[str]) -> set[str]:
        running_after = self._running
        before = self.needs(node.body, live)
        if isinstance(node, ast.If):
            before |= self.needs(node.orelse, live)
        bound = _union(map(writes, header(node)))
        body_runs = self._running > running_after
        header_is_needed = running_after > 0 and bound & live
        if not body_runs and not header_is_needed:
            return before
        self._running += 1
        self.opened.add(node)
        return (before - bound) | _union(map(reads, header(node)))

    def _leaf(self, node: ast.stmt, live: set[str]) -> set[str]:
        if node not in self.kept:
            if not self._running:  # past the cut's last statement
                return live
            wanted = changes(node) & live & self.variables
            missing = wanted - self.given - self.carried.keys()
            if missing and node not in self.run_by:
                self.recomputed.add(node)
            else:
                self.carried.update((name, self.run_by[node]) for name in sorted(missing))
                self.handed_at = dict.fromkeys(sorted(wanted), node) | self.handed_at
                return live
        self._running += 1
        if isinstance(node, ast.Return):
            return reads(node)
        return reads(node) | (live - _overwrites(node))
