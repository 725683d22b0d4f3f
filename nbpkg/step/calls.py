"""Intercept the calls of modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from nbpkg.runtime import private

# Takes the module's path, the call to make, and its arguments.
Around = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], around: Around) -> Iterator[None]:
    """Routes each call of these modules through `around`, including their hooks and direct `.forward` calls."""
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
            if isinstance(module, torch.jit.ScriptModule):
                continue
            own = vars(module)
            for name in (private.MODULE_CALL, "forward"):
                if name in own:
                    stack.callback(own.update, {name: own[name]})
                else:
                    stack.callback(own.pop, name, None)
                own[name] = wrapped(path, getattr(module, name))
        yield
