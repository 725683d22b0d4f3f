"""Watching the uncut model run, to learn what its methods are given and what their variables hold."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from types import FrameType
from typing import Any

from nbpkg.extraction.cutting.cuts import Cut
from nbpkg.extraction.cutting.source import Method
from nbpkg.extraction.cutting.statements import leaves
from nbpkg.step.step import Mark
from nbpkg.step.tensors import frozen

Variables = dict[str, Any]


def first_line(cut: Cut, name: str) -> int:
    """Returns the line before which the real method holds, in `name`, what the block is given for it."""
    if name in cut.parameters and cut.opens_method:
        return 0
    every = leaves(cut.source.node.body)
    after_gaps = [leaf for before, leaf in pairwise(every) if before not in cut.flow.kept]
    return max(leaf.lineno for leaf in cut.kept if leaf in after_gaps or leaf is cut.kept[0])


def line_after(cut: Cut) -> int:
    return (cut.kept[-1].end_lineno or 0) + 1


@dataclass
class Watch:
    """The first call of one method."""

    method: Method
    cuts: list[Cut]
    outer_call: tuple[tuple[Any, ...], Variables] | None = None  # what its wrappers were given
    variables: dict[int, Variables] = field(default_factory=dict)  # on reaching a line; 0 is the entry
    copies: dict[int, Variables] = field(default_factory=dict)  # of those that pass between blocks
    result: Any = None

    def tracer(self, frame: FrameType, mark: Mark) -> Callable[..., Any]:
        passed = {wire.name for cut in self.cuts for wire in cut.adapter.input_source}
        lines = {first_line(cut, name) for cut in self.cuts for name in passed}
        pending = sorted({0, *lines, *map(line_after, self.cuts)})
        passed.update(*(cut.adapter.return_values for cut in self.cuts))
        owners = {
            line: cut.name
            for cut in reversed(self.cuts)
            for leaf in cut.kept
            for line in range(leaf.lineno, (leaf.end_lineno or 0) + 1)
        }

        def reach(line: float) -> None:
            while pending and pending[0] <= line:
                reached, held = pending.pop(0), dict(frame.f_locals)
                self.variables[reached] = held
                self.copies[reached] = frozen({name: held[name] for name in passed & held.keys()})

        def trace(frame: FrameType, event: str, value: Any) -> Callable[..., Any]:
            reach(frame.f_lineno or 0)
            if event == "line" and frame.f_lineno in owners:
                mark(owners[frame.f_lineno])
            elif event == "return":
                self.result = frozen(value)
                reach(float("inf"))
            return trace

        reach(0)
        return trace


@contextmanager
def watching(watches: list[Watch], mark: Mark) -> Iterator[None]:
    """Fills in the watches while the model runs. The code that runs is the model's own, unchanged."""
    codes = {id(watch.method.function.__code__) for watch in watches}
    current = None

    def mark_changes(block: str) -> None:
        nonlocal current
        if block != current:
            current = block
            mark(block)

    def on_call(frame: FrameType, event: str, value: Any) -> Callable[..., Any] | None:
        if id(frame.f_code) in codes:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            for watch in watches:
                method = watch.method
                if (
                    method.function.__code__ is frame.f_code
                    and method.module is owner
                    and not watch.variables
                ):
                    return watch.tracer(frame, mark_changes)
        return None

    with ExitStack() as stack:
        for watch in watches:

            def note_call(_: Any, args: tuple[Any, ...], kwargs: Variables, watch: Watch = watch) -> None:
                watch.outer_call = watch.outer_call or (args, dict(kwargs))

            stack.enter_context(watch.method.module.register_forward_pre_hook(note_call, with_kwargs=True))
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield
