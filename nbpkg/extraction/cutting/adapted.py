"""Blocks that a table of adapters cuts out of a model's source."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from torch import nn

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, suggest
from nbpkg.extraction.blocks import OTHER, Blocks, Part, all_parameters, claim
from nbpkg.extraction.cutting.binding import CutBlock
from nbpkg.extraction.cutting.cuts import blaming, plan_cuts
from nbpkg.extraction.cutting.observe import Variables, Watch, first_line, line_after, watching
from nbpkg.extraction.cutting.source import Method, find_methods, source_of
from nbpkg.extraction.cutting.statements import KeywordRange
from nbpkg.extraction.proof import differs
from nbpkg.step.batch import Batch, argument_names
from nbpkg.step.step import Mark, Step

# Is told that a block "takes" or "gives" these variables.
Spy = Callable[[CutBlock, str, Variables], None]


class AdaptedBlocks(Blocks):
    """The blocks of a table of adapters.

    Their chain takes the place of the `forward` of `core`, so the wrappers and hooks around that still run.
    """

    _blocks: dict[str, CutBlock]

    def __init__(
        self, model: nn.Module, batch: Batch, adapters: Sequence[BlockAdapter], core: nn.Module
    ) -> None:
        super().__init__(model, batch)
        self._core, self._names = core, argument_names(core)
        by_method: dict[Method, list[tuple[BlockAdapter, KeywordRange]]] = {}
        for adapter in adapters:
            with blaming(adapter):
                method, found = _locate(adapter, model)
            by_method.setdefault(method, []).append((adapter, found))
        watches = [Watch(method, plan_cuts(located)) for method, located in by_method.items()]
        self._watches = {cut.name: watch for watch in watches for cut in watch.cuts}
        blocks = {cut.name: CutBlock(cut, watch, model) for watch in watches for cut in watch.cuts}
        self._blocks = {adapter.block_name: blocks[adapter.block_name] for adapter in adapters}
        self.parts = self._parts()

    def _parts(self) -> list[Part]:
        unowned, parts = all_parameters(self._model), []
        for name, block in self._blocks.items():
            below = dict(block.method.module.named_modules(remove_duplicate=False))
            owned = [below[path] for path in block.cut.adapter.weight_param_module if path in below]
            count = len(owned[0]) if owned and isinstance(owned[0], nn.ModuleList) else 1
            parts.append(Part(name, name, count, claim(owned, unowned)))
        if unowned:
            rest = f"({OTHER})" if OTHER in self else OTHER
            parts.append(Part(rest, rest, 0, dict(unowned.values())))
        return parts

    def observe(self, batch: Batch, mark: Mark) -> Any:
        inputs: Variables = {}

        def note_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: Variables) -> None:
            inputs.update(Batch(args, kwargs).by_name(self._names))

        watches = list({id(watch): watch for watch in self._watches.values()}.values())
        mark(self.names[0])
        with self._core.register_forward_pre_hook(note_inputs, with_kwargs=True), watching(watches, mark):
            output = batch.give_to(self._model)
        earlier: dict[CutBlock, Watch] = {}
        for name, block in self._blocks.items():
            with blaming(block.cut.adapter):
                block.connect(self._watches[name], inputs, earlier)
            earlier[block] = self._watches[name]
        return output

    def forget(self) -> None:
        self._watches.clear()

    def chain(self, batch: Batch, mark: Mark, spy: Spy = lambda *_: None) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run_blocks(Batch(args, kwargs).by_name(self._names), mark, spy)

        mark(self.names[0])
        with mock.patch.object(self._core, "forward", forward):
            return batch.give_to(self._model)

    def _run_blocks(self, inputs: Variables, mark: Mark, spy: Spy) -> Any:
        wanted = {wire.name for block in self._blocks.values() for wire in block.wires.values()}
        held: dict[str | None, Variables] = {None: inputs}
        returned: dict[Method, Any] = {}  # a `return` ends its method for the later blocks too
        *_, last = self._blocks.values()
        for name, block in self._blocks.items():
            variables = None
            if block.method in returned:
                result = returned[block.method]
            else:
                mark(name)
                arguments = {
                    key: held[wire.block][wire.name]
                    for key, wire in block.wires.items()
                    if wire.name in held[wire.block]
                }
                spy(block, "takes", arguments)
                result, variables = block.run(arguments)
            if variables is None:
                if block.method == last.method:
                    break
                returned[block.method] = result
                variables = _named(result, block.cut.adapter.return_values)
            spy(block, "gives", variables)
            held[name] = {key: variables[key] for key in wanted & variables.keys()}
        return result

    def first_fault(self, step: Step) -> str | None:
        faults = []

        def spy(block: CutBlock, event: str, variables: Variables) -> None:
            cut, watch = block.cut, self._watches[block.name]
            lines = f"lines {cut.kept[0].lineno} to {cut.kept[-1].end_lineno} of {cut.source.file}"
            if event == "takes":
                for name in [wire.name for wire in cut.adapter.input_source]:
                    real, wire = watch.copies.get(first_line(cut, name), {}), block.wires[name]
                    wrapped = block.method.wrappers and cut.opens_method  # they may change it on the way in
                    if name in real and not wrapped and differs(variables.get(name), real[name]):
                        giver = f"block {wire.block!r}" if wire.block else "the batch"
                        faults.append(
                            f"block {cut.name!r} ({lines}) takes {name!r} from {wire.name!r} of {giver}, "
                            "and the model has another value there. Is a statement between them in no block?"
                        )
            elif not cut.always_returns:
                real = watch.copies.get(line_after(cut), {})
                for name in cut.adapter.return_values:
                    if name in real and name in variables and differs(variables[name], real[name]):
                        faults.append(f"block {cut.name!r} ({lines}) gives another {name!r} than the model.")

        step.rewind()
        with suppress(Exception):  # the proof has seen it, and reports it
            self.chain(step.fresh_batch(), lambda _: None, spy)
        return faults[0] if faults else None


def _named(result: Any, names: list[str]) -> Variables:
    several = len(names) > 1 and isinstance(result, tuple | list)
    values = result if several else [result]
    return dict(zip(names, values, strict=False))


def _locate(adapter: BlockAdapter, model: nn.Module) -> tuple[Method, KeywordRange]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if adapter.module_path not in modules:
        shallow = [path for path in modules if path and path.count(".") < 2 and not path[-1].isdigit()]
        raise Error(
            f"the model has no submodule {adapter.module_path!r}. {suggest(adapter.module_path, shallow)}"
        )
    failures = []
    for method in find_methods(adapter.source_method_path, modules[adapter.module_path]):
        try:
            return method, KeywordRange(source_of(method.function), adapter.method_location)
        except Error as error:
            failures.append(error)
    raise failures[0]
