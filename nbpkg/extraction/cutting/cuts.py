"""From a table of adapters to the cuts that it describes. This reads source, and runs nothing."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, suggest
from nbpkg.extraction.cutting.dataflow import Flow, changes, writes
from nbpkg.extraction.cutting.source import FunctionSource
from nbpkg.extraction.cutting.statements import Branch, KeywordRange, leaves


@contextmanager
def blaming(adapter: BlockAdapter) -> Iterator[None]:
    """Names the adapter in any error that is raised inside."""
    try:
        yield
    except Error as error:
        raise Error(f"Adapter {adapter.block_name!r}: {error}") from None


@dataclass(eq=False)
class Cut:
    """The statements of one block, and what they need."""

    adapter: BlockAdapter
    source: FunctionSource
    kept: list[ast.stmt]
    flow: Flow = field(init=False)
    needs: set[str] = field(init=False)  # the variables that must hold a value on entry

    @property
    def name(self) -> str:
        return self.adapter.block_name

    @property
    def parameters(self) -> list[str]:
        """The names of the method's own parameters, without `self`."""
        spec = self.source.node.args
        every = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
        return [arg.arg for arg in every if arg][1:]

    @property
    def assigned(self) -> set[str]:
        return {name for leaf in self.kept for name in changes(leaf)}

    @property
    def opens_method(self) -> bool:
        return self.kept[0] is leaves(self.source.node.body)[0]

    @property
    def always_returns(self) -> bool:
        return self._returns(self.source.node.body)

    def _returns(self, body: list[ast.stmt]) -> bool:
        for node in body:
            if isinstance(node, Branch):
                if self._returns(node.body) and (isinstance(node, ast.With) or self._returns(node.orelse)):
                    return True
            elif isinstance(node, ast.Return | ast.Raise) and node in self.kept:
                return True
        return False


def plan_cuts(located: Sequence[tuple[BlockAdapter, KeywordRange]]) -> list[Cut]:
    """Returns the cuts of adapters that share one method, given each one with its range in it."""
    cuts = []
    for adapter, own in located:
        others = {leaf for _, other in located if other is not own for leaf in other.claimed()}
        cuts.append(Cut(adapter, own.source, own.kept(others)))
    for index, cut in reversed(list(enumerate(cuts))):
        with blaming(cut.adapter):
            _follow_data(cut, earlier=cuts[:index], later=cuts[index + 1 :])
    return cuts


def _follow_data(cut: Cut, earlier: list[Cut], later: list[Cut]) -> None:
    adapter, body = cut.adapter, cut.source.node.body
    if not cut.kept:
        raise Error(f"its cut keeps no statement of {cut.source.node.name} in {cut.source.file}.")
    arguments = [*cut.parameters, *(adapter.append_method_signatures or [])]
    for wire in adapter.input_source:
        if wire.name not in arguments and not cut.source.node.args.kwarg:
            raise Error(f"input_source names {wire.name!r}, no argument. {suggest(wire.name, arguments)}")
    variables = {*arguments, *(name for node in body for name in writes(node))}
    results = set() if cut.always_returns else set(adapter.return_values)
    may_return = any(isinstance(node, ast.Return) for leaf in cut.kept for node in ast.walk(leaf))
    unknown = sorted(results - variables)
    if unknown and not may_return:
        raise Error(
            f"it returns {unknown[0]!r}, which is never set. {suggest(unknown[0], sorted(variables))}"
        )
    results |= {name for other in later for name, block in other.flow.carried.items() if block == cut.name}
    given = {wire.name for wire in adapter.input_source if wire.from_forward}
    run_by = {leaf: other.name for other in earlier for leaf in other.kept}
    cut.flow = Flow(set(cut.kept), variables, given, run_by)
    if later:
        results |= cut.assigned & set(cut.parameters)
    cut.needs = cut.flow.needs(body, results)
