"""Seeing every call of a module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from nbpkg.runtime import private

# Takes the module's path, the call to make, and its arguments.
Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], around: Around) -> Iterator[None]:
    """Has `around` make each call of these modules: with their hooks, and also when `.forward` is called."""
    inside: set[str] = set()

    def wrapped(path: str, call: Callable[..., Any]) -> Any:
        @wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if path in inside:
                return call(*args, **kwargs)
            inside.add(path)
            try:
                return around(path, call, args, kwargs)
            finally:
                inside.discard(path)

        return wrapper

    with ExitStack() as stack:
        stack.callback(inside.update, modules)  # a checkpoint may keep a wrapper, and call it in backward
        for path, module in modules.items():
            own = vars(module)
            for name in (
                () if isinstance(module, torch.jit.ScriptModule) else (private.MODULE_CALL, "forward")
            ):
                stack.callback(
                    partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name, None)
                )
                own[name] = wrapped(path, getattr(module, name))
        yield
