"""A cut, bound to its module and to the places that its arguments come from."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.extraction.blocks import Block
from nbpkg.extraction.cutting.codegen import CARRY, compile_function, defaults_of, write_function
from nbpkg.extraction.cutting.cuts import Cut
from nbpkg.extraction.cutting.observe import Variables, Watch, line_after
from nbpkg.extraction.cutting.source import enclosed_values
from nbpkg.runtime.private import tree_map_only
from nbpkg.step.session import running_on
from nbpkg.step.tensors import device_of, tensors_in


@dataclass(frozen=True)
class Wire:
    """A variable of an earlier block, or with `block=None` an entry of the batch."""

    block: str | None
    name: str


def detached(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach() if tensor.grad_fn else tensor, value)


class CutBlock(Block):
    """A block that was cut from a method. Call it with the method's arguments, and those that its adapter appends.

    An argument that the adapter does not list, and that you leave out, has the value of the proven run.
    """

    def __init__(self, cut: Cut, watch: Watch, model: nn.Module) -> None:
        self.name, self.cut, self.method, self._model = cut.name, cut, watch.method, model
        self.source = write_function(cut)
        self._make = compile_function(self.source, self.method.function)
        bound_method = MethodType(self._make(lambda variables: None), self.method.module)
        self.__signature__ = inspect.signature(bound_method)
        self.wires: dict[str, Wire] = {}
        self.recorded: Variables = {}
        self._outer_call: Any = None
        self._real_result: Any = None

    def connect(self, watch: Watch, batch: Variables, earlier: dict["CutBlock", Watch]) -> None:
        """Settles where each argument comes from: the adapter first, then data flow, then the real call."""
        cut = self.cut
        for given in cut.adapter.input_source:
            name = str(given.source_name)
            self.wires[given.name] = Wire(_producer(name, earlier) if given.from_forward else None, name)
        listed = set(self.wires)
        for name, block in cut.flow.carried.items():
            self.wires[name] = Wire(block, name)
            giver = next(other for other in watch.cuts if other.name == block)
            held = watch.variables.get(line_after(giver), {})
            if name in held and name not in listed:
                self.recorded[name] = detached(held[name])
        entry, defaults = watch.variables.get(0), defaults_of(self.method.function)
        for name in sorted(cut.needs & set(cut.parameters) - self.wires.keys()):
            if entry is None:  # the model never called this function, so only names can guide us
                self.wires[name] = Wire(None, name)
            elif name not in defaults or entry[name] is not defaults[name]:
                self._find_origin(name, entry[name], batch, earlier)
        if self.method.wrappers and watch.outer_call:
            self._outer_call, self._real_result = detached(watch.outer_call), watch.result

    def _find_origin(self, name: str, value: Any, batch: Variables, earlier: dict["CutBlock", Watch]) -> None:
        """Finds where the real call got an argument that the adapter does not list."""
        self.recorded[name] = detached(value)
        places = [(Wire(None, key), held) for key, held in batch.items()]
        for block, watch in reversed(earlier.items()):
            held = {} if block.cut.always_returns else watch.variables.get(line_after(block.cut), {})
            places += [(Wire(block.name, key), held[key]) for key in sorted(block.cut.assigned & held.keys())]
        tensors = tensors_in(value)
        matches = [wire for wire, held in places if held is value and (tensors or wire.name == name)]
        if matches:
            self.wires[name] = matches[0]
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
        """Returns the block's result, and its variables unless it left by one of the method's own `return`s."""
        ends: list[Variables] = []
        function = self._make(lambda variables: ends.append(dict(variables)))
        if self._outer_call:
            result = self._inside_wrappers(function, arguments, ends)
        else:
            result = self._invoke(function, self.recorded | arguments)
        if not ends:
            return result, None
        return result, {name: value for name, value in ends.pop().items() if name != CARRY}

    def _invoke(self, function: FunctionType, arguments: Variables) -> Any:
        bound = inspect.BoundArguments(self.__signature__, arguments)  # type: ignore[arg-type]
        extra = {
            name: value for name, value in arguments.items() if name not in self.__signature__.parameters
        }
        bound.apply_defaults()
        return function(self.method.module, *bound.args, **(bound.kwargs | extra))

    def _inside_wrappers(self, function: FunctionType, arguments: Variables, ends: list[Variables]) -> Any:
        """Runs the cut where the whole method would, so that its wrappers set their state and arguments."""
        cut, results = self.cut, []
        real = inspect.signature(self.method.function, follow_wrapped=False)
        by_name = [name for name, each in real.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        keyword_only = [name for name, each in real.parameters.items() if each.kind is each.KEYWORD_ONLY]
        named = {*by_name, *keyword_only}
        late = set(cut.flow.carried)  # values from the middle of the method, which no wrapper may see
        if not cut.opens_method:
            late |= cut.flow.given
        inner = {name: value for name, value in arguments.items() if name in late or name not in named}
        outer_args, outer_kwargs = self._outer_call
        args, kwargs = [self.method.module, *outer_args], dict(outer_kwargs)
        for name in arguments.keys() - inner.keys():
            if name in by_name[: len(args)]:
                args[by_name.index(name)] = arguments[name]
            else:
                kwargs[name] = arguments[name]

        def body(*args: Any, **kwargs: Any) -> Any:
            _, *passed = real.bind(*args, **kwargs).arguments.items()
            carried = {name: value for name, value in self.recorded.items() if name in cut.flow.carried}
            results.append(self._invoke(function, dict(passed) | carried | inner))
            return self._real_result if ends else results[0]  # wrappers expect the whole method's result

        result = _rewrap([*self.method.wrappers, self.method.function], body)(*args, **kwargs)
        return results[0] if ends else result


def _producer(name: str, earlier: dict[CutBlock, Watch]) -> str:
    blocks = list(reversed(earlier))
    makers = [block for block in blocks if name in block.cut.adapter.return_values]
    makers += [block for block in blocks if name in block.cut.assigned and not block.cut.always_returns]
    if not makers:
        offered = [value for block in earlier for value in block.cut.adapter.return_values]
        raise Error(f"it takes {name!r} from an earlier block, and none returns it. {suggest(name, offered)}")
    return makers[0].name


def _rewrap(chain: list[FunctionType], body: Callable[..., Any]) -> Callable[..., Any]:
    """Returns copies of the wrappers in `chain`, with `body` in place of its last function."""
    for wrapped, wrapper in pairwise(reversed(chain)):
        slots = [name for name, value in enclosed_values(wrapper).items() if value is wrapped]
        if slots:  # one that reaches the method some other way is left out, and the proof decides
            cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
            closure = tuple(CellType(body) if name in slots else cell for name, cell in cells)
            body = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, closure)
            body.__kwdefaults__ = wrapper.__kwdefaults__
    return body
