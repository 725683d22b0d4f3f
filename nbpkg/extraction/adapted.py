"""Blocks that a table of adapters cuts out of a model's source."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from torch import nn

from nbpkg.adapters.records import BlockAdapter
from nbpkg.errors import Error, suggest
from nbpkg.extraction.blocks import OTHER, Blocks, Part, assign_parameters
from nbpkg.extraction.cut_block import CutBlock, Variables, tracing
from nbpkg.extraction.cuts import naming_adapter, plan_cuts
from nbpkg.extraction.equivalence import differs
from nbpkg.extraction.source import KeywordRange, Method, find_methods, source_of
from nbpkg.step.batch import Batch, argument_names
from nbpkg.step.step import Mark, Step


class AdaptedBlocks(Blocks):
    """The blocks of a table of adapters.

    Their chain replaces the `forward` of `core`, so the wrappers and hooks around that module still run.
    """

    _blocks: dict[str, CutBlock]

    def __init__(
        self, model: nn.Module, batch: Batch, adapters: Sequence[BlockAdapter], core: nn.Module
    ) -> None:
        super().__init__(model, batch)
        self._core, self._names = core, argument_names(core)
        located: dict[Method, list[tuple[BlockAdapter, KeywordRange]]] = defaultdict(list)
        for adapter in adapters:
            with naming_adapter(adapter):
                method, keywords = _locate(adapter, model)
            located[method].append((adapter, keywords))
        blocks = {
            cut.name: CutBlock(cut, each, model) for each in located for cut in plan_cuts(located[each])
        }
        self._blocks = {adapter.block_name: blocks[adapter.block_name] for adapter in adapters}
        rest = f"({OTHER})" if OTHER in blocks else OTHER
        self.parts = assign_parameters(model, map(_part, self._blocks.values()), rest)

    def observe(self, batch: Batch, mark: Mark) -> Any:
        inputs: Variables = {}

        def note_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: Variables) -> None:
            inputs.update(Batch(args, kwargs).by_name(self._names))

        mark(self.names[0])
        with (
            self._core.register_forward_pre_hook(note_inputs, with_kwargs=True),
            tracing(list(self._blocks.values()), mark),
        ):
            output = batch.call(self._model)
        earlier: dict[str, CutBlock] = {}
        for name, block in self._blocks.items():
            with naming_adapter(block.cut.adapter):
                block.connect(inputs, earlier)
            earlier[name] = block
        return output

    def release(self) -> None:
        for block in self._blocks.values():
            del block.trace

    def chain(self, batch: Batch, mark: Mark, divergences: list[str] | None = None) -> Any:
        """Runs the blocks. With `divergences`, it also lists each value that differs from the traced one."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run_blocks(Batch(args, kwargs).by_name(self._names), mark, divergences)

        mark(self.names[0])
        with mock.patch.object(self._core, "forward", forward):
            return batch.call(self._model)

    def _run_blocks(self, inputs: Variables, mark: Mark, divergences: list[str] | None) -> Any:
        wanted = {source.name for block in self._blocks.values() for source in block.sources.values()}
        values: dict[str | None, Variables] = {None: inputs}
        returned: dict[Method, Any] = {}  # a `return` ends its method for the later blocks too
        *_, last = self._blocks.values()
        for name, block in self._blocks.items():
            if block.method in returned:
                result, variables = returned[block.method], None
            else:
                mark(name)
                sources = block.sources.items()
                arguments = {key: values[at][each] for key, (at, each) in sources if each in values[at]}
                if divergences is not None:
                    divergences += _wrong_inputs(block, arguments)
                result, variables = block.run(arguments)
            if variables is None:
                if block.method == last.method:
                    break
                returned[block.method] = result
                variables = _named(result, block.cut.adapter.return_values)
            if divergences is not None and not block.cut.always_returns:
                divergences += _wrong_outputs(block, variables)
            values[name] = {key: variables[key] for key in wanted & variables.keys()}
        return result

    def first_divergence(self, step: Step) -> str | None:
        divergences: list[str] = []
        step.restore()
        with suppress(Exception):  # the equivalence check has seen this error, and reports it
            self.chain(step.fresh_batch(), lambda _: None, divergences)
        return next(iter(divergences), None)


def _wrong_inputs(block: CutBlock, arguments: Variables) -> Iterator[str]:
    if block.method.wrappers and block.cut.starts_method:  # decorators may change the arguments
        return
    for name in (each.name for each in block.cut.adapter.input_source):
        if name in block.trace.inputs and differs(arguments.get(name), block.trace.inputs[name]):
            source = block.sources[name]
            origin = f"block {source.block!r}" if source.block else "the batch"
            yield (
                f"{_with_lines(block)} takes {name!r} from {source.name!r} of {origin}, "
                "and the model has another value there. Is a statement between them in no block?"
            )


def _wrong_outputs(block: CutBlock, variables: Variables) -> Iterator[str]:
    for name, expected in block.trace.outputs.items():
        if name in variables and differs(variables[name], expected):
            yield f"{_with_lines(block)} returns a {name!r} that differs from the model's."


def _with_lines(block: CutBlock) -> str:
    kept, file = block.cut.kept, block.cut.source.file
    return f"block {block.name!r} (lines {kept[0].lineno} to {kept[-1].end_lineno} of {file})"


def _named(result: Any, names: list[str]) -> Variables:
    is_several = len(names) > 1 and isinstance(result, tuple | list)
    return dict(zip(names, result if is_several else [result], strict=False))


def _part(block: CutBlock) -> tuple[Part, list[int]]:
    """Returns a block's part, and the ids of the parameters that its adapter assigns to it."""
    modules = dict(block.method.module.named_modules(remove_duplicate=False))
    owned = [modules[path] for path in block.cut.adapter.weight_param_module if path in modules]
    count = len(owned[0]) if owned and isinstance(owned[0], nn.ModuleList) else 1
    return Part(block.name, block.name, count), [id(each) for module in owned for each in module.parameters()]


def _locate(adapter: BlockAdapter, model: nn.Module) -> tuple[Method, KeywordRange]:
    """Returns the first of the adapter's candidate methods that contains its keywords."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if adapter.module_path not in modules:
        shallow = [path for path in modules if path and path.count(".") < 2 and not path[-1].isdigit()]
        hint = suggest(adapter.module_path, shallow)
        raise Error(f"the model has no submodule {adapter.module_path!r}. {hint}")
    failures = []
    for method in find_methods(adapter.source_method_path, modules[adapter.module_path]):
        try:
            return method, KeywordRange(source_of(method.function), adapter.method_location)
        except Error as error:
            failures.append(error)
    raise failures[0]
