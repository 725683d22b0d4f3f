"""A block made from an adapter: a compiled cut, and the sources of its arguments.

The original model is traced once, to find the arguments that the adapter does not list.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.extraction.blocks import Block
from nbpkg.extraction.codegen import CARRY, compile_function, defaults_of, write_function
from nbpkg.extraction.cuts import Cut
from nbpkg.extraction.source import Method, cells_of, closure_of, leaves, line_range
from nbpkg.runtime.dispatch import map_tensors, tensors_in
from nbpkg.step.session import running_on
from nbpkg.step.step import Mark
from nbpkg.step.tensors import clone_detached, device_of

Variables = dict[str, Any]


class MethodTrace:
    """The locals of the original method around one cut, in the method's first call."""

    def __init__(self, cut: Cut) -> None:
        self.outer_call: tuple[tuple[Any, ...], Variables] | None = None  # the arguments of its decorators
        self.result: Any = None
        self.at_entry: Variables | None = None
        self.at_end: Variables = {}  # after the cut's last statement
        # Copies of the adapter's `input_source` and `return_values`, to compare the block's with.
        self.inputs: Variables = {}
        self.outputs: Variables = {}
        # An input has its value on entry to the method, or else after the last dropped statement.
        pairs = pairwise(leaves(cut.source.node.body))
        resumed = [leaf for previous, leaf in pairs if previous not in cut.kept and leaf in cut.kept]
        line = max(leaf.lineno for leaf in [cut.kept[0], *resumed])
        self._cut, self._end = cut, line_range(cut.kept[-1]).stop
        self._input_lines = {
            each.name: 0 if cut.starts_method and each.name in cut.parameters else line
            for each in cut.adapter.input_source
        }
        self._pending = sorted({0, *self._input_lines.values(), self._end})

    def note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: Variables) -> None:
        self.outer_call = self.outer_call or (args, dict(kwargs))

    def reach(self, line: float, frame: FrameType) -> None:
        """Records the locals that are wanted at or before this line."""
        while self._pending and self._pending[0] <= line:
            reached, held = self._pending.pop(0), dict(frame.f_locals)
            self.inputs |= _copies(held, [name for name, at in self._input_lines.items() if at == reached])
            if reached == 0:
                self.at_entry = held
            elif reached == self._end:
                self.at_end, self.outputs = held, _copies(held, self._cut.adapter.return_values)


def _copies(variables: Variables, names: list[str]) -> Variables:
    return clone_detached({name: variables[name] for name in names if name in variables})


@contextmanager
def tracing(blocks: list["CutBlock"], mark: Mark) -> Iterator[None]:
    """Fills in each block's `trace` while the unmodified model runs, and marks the block that a line is in."""
    codes = {id(block.method.function.__code__) for block in blocks}
    current = None

    def on_call(frame: FrameType, event: str, value: Any) -> Callable[..., Any] | None:
        if id(frame.f_code) not in codes:
            return None
        owner = frame.f_locals.get(frame.f_code.co_varnames[0])
        called = [block for block in blocks if block.method.function.__code__ is frame.f_code]
        called = [block for block in called if block.method.module is owner and block.trace.at_entry is None]
        names = {line: b.name for b in reversed(called) for leaf in b.cut.kept for line in line_range(leaf)}

        def on_event(frame: FrameType, event: str, value: Any) -> Callable[..., Any]:
            nonlocal current
            result = clone_detached(value) if event == "return" else None
            for block in called:
                block.trace.reach(math.inf if event == "return" else frame.f_lineno or 0, frame)
                block.trace.result = result
            if event == "line" and frame.f_lineno in names and names[frame.f_lineno] != current:
                current = names[frame.f_lineno]
                mark(current)
            return on_event

        return on_event(frame, event, value) if called else None

    with ExitStack() as stack:
        for block in blocks:
            hook = block.method.module.register_forward_pre_hook(block.trace.note_call, with_kwargs=True)
            stack.enter_context(hook)
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield


class ValueSource(NamedTuple):
    """A variable of an earlier block, or with `block=None` an entry of the batch."""

    block: str | None
    name: str


class CutBlock(Block):
    """A block that was cut from a method. Call it with the method's arguments, and those that its adapter appends.

    An argument that the adapter does not list, and that you omit, has its value from the traced run.
    """

    def __init__(self, cut: Cut, method: Method, model: nn.Module) -> None:
        self.name, self.cut, self.method, self._model = cut.name, cut, method, model
        self.source, self.trace = write_function(cut), MethodTrace(cut)
        self._make = compile_function(self.source, method.function)
        self.__signature__ = inspect.signature(MethodType(self._make(lambda _: None), method.module))
        self.sources: dict[str, ValueSource] = {}  # by argument
        self._recorded: Variables = {}
        self._outer_call: Any = None
        self._method_result: Any = None

    def connect(self, batch: Variables, earlier: dict[str, "CutBlock"]) -> None:
        """Finds the source of each argument: from the adapter first, then data flow, then the trace."""
        cut, at_entry = self.cut, self.trace.at_entry
        for each in cut.adapter.input_source:
            name = str(each.source_name)
            producer = _producer(name, earlier) if each.from_forward else None
            self.sources[each.name] = ValueSource(producer, name)
        for name, block in cut.carried.items():
            if name not in self.sources and name in earlier[block].trace.at_end:
                self._recorded[name] = _detached(earlier[block].trace.at_end[name])
            self.sources[name] = ValueSource(block, name)
        defaults = defaults_of(self.method.function)
        for name in sorted(cut.needs & set(cut.parameters) - self.sources.keys()):
            if at_entry is None:  # the model never called this function, so only the name can be matched
                self.sources[name] = ValueSource(None, name)
            elif name not in defaults or at_entry[name] is not defaults[name]:
                self._connect_unlisted(name, at_entry[name], batch, earlier)
        if self.method.wrappers and self.trace.outer_call:
            self._outer_call, self._method_result = _detached(self.trace.outer_call), self.trace.result

    def _connect_unlisted(
        self, name: str, value: Any, batch: Variables, earlier: dict[str, "CutBlock"]
    ) -> None:
        """Finds, by identity, where the traced call got an argument that the adapter does not list."""
        self._recorded[name] = _detached(value)
        candidates = {ValueSource(None, key): held for key, held in batch.items()}
        for block in (each for each in reversed(earlier.values()) if not each.cut.always_returns):
            for key in sorted(block.cut.assigned & block.trace.at_end.keys()):
                candidates[ValueSource(block.name, key)] = block.trace.at_end[key]
        tensors = tensors_in(value)
        matches = [
            each for each, held in candidates.items() if held is value and (tensors or each.name == name)
        ]
        if matches:
            self.sources[name] = matches[0]
        elif any(tensor.grad_fn for tensor in tensors):
            raise Error(f"it needs {name!r}, which no earlier block computes. Add it to input_source.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"Block {self.name!r} {error}. See its `.source`.") from None
        with running_on(self._model, device_of(self._model)):
            return self.run(bound.arguments)[0]

    def run(self, arguments: Variables) -> tuple[Any, Variables | None]:
        """Returns the block's result, and its locals unless it left by one of the method's own `return`s."""
        ends: list[Variables] = []
        function = self._make(lambda variables: ends.append(dict(variables)))
        if self._outer_call:
            result = self._call_in_wrappers(function, arguments, ends)
        else:
            result = self._call(function, self._recorded | arguments)
        if not ends:
            return result, None
        return result, {name: value for name, value in ends.pop().items() if name != CARRY}

    def _call(self, function: FunctionType, arguments: Variables) -> Any:
        bound = inspect.BoundArguments(self.__signature__, arguments)  # type: ignore[arg-type]
        extra = {name: arguments[name] for name in arguments if name not in self.__signature__.parameters}
        bound.apply_defaults()
        return function(self.method.module, *bound.args, **(bound.kwargs | extra))

    def _call_in_wrappers(self, function: FunctionType, arguments: Variables, ends: list[Variables]) -> Any:
        """Runs the cut inside the method's decorators, so that they still set state and edit arguments."""
        cut, results = self.cut, []
        signature = inspect.signature(self.method.function, follow_wrapped=False)
        positional = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        named = positional + [name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY]
        # Values from the middle of the method bypass the decorators.
        bypassing = cut.carried.keys() | (set() if cut.starts_method else cut.declared)
        inner = {name: value for name, value in self._recorded.items() if name in cut.carried}
        args, kwargs = [self.method.module, *self._outer_call[0]], dict(self._outer_call[1])
        for name, value in arguments.items():
            if name in bypassing or name not in named:
                inner[name] = value
            elif name in positional[: len(args)]:
                args[positional.index(name)] = value
            else:
                kwargs[name] = value

        def body(*args: Any, **kwargs: Any) -> Any:
            _, *passed = signature.bind(*args, **kwargs).arguments.items()
            results.append(self._call(function, dict(passed) | inner))
            return self._method_result if ends else results[0]  # decorators expect the whole method's result

        result = _rewrap(self.method, body)(*args, **kwargs)
        return results[0] if ends else result


def _detached(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach() if tensor.grad_fn else tensor, value)


def _producer(name: str, earlier: dict[str, CutBlock]) -> str:
    """Returns the latest block that returns a variable, or else the latest that assigns it."""
    cuts = [block.cut for block in reversed(earlier.values())]
    producers = [cut for cut in cuts if name in cut.adapter.return_values]
    producers += [cut for cut in cuts if name in cut.assigned and not cut.always_returns]
    if not producers:
        offered = [value for cut in reversed(cuts) for value in cut.adapter.return_values]
        raise Error(f"it takes {name!r} from an earlier block, and none returns it. {suggest(name, offered)}")
    return producers[0].name


def _rewrap(method: Method, body: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `body` inside copies of the method's decorators."""
    for wrapped, wrapper in pairwise([method.function, *reversed(method.wrappers)]):
        slots = [name for name, value in closure_of(wrapper).items() if value is wrapped]
        if slots:  # one that reaches the method in another way is skipped, and the equivalence check decides
            closure = tuple(
                CellType(body) if name in slots else cell for name, cell in cells_of(wrapper).items()
            )
            body = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
            body.__kwdefaults__ = wrapper.__kwdefaults__
    return body
